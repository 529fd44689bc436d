"""On inputs that are hard for a chunked kernel, the prefill is within 1e-2, and as near as FLA."""

import itertools
import math

import pytest
import torch
from delta_formulas import recur, unit

from warpweld.compat.fla import chunk_gated_delta_rule

HEADS, K, V = 2, 128, 128
BOUND = 1e-2


def ordinary(tokens=200):
    q, k, v = torch.randn(tokens, HEADS, 2 * K + V).split([K, K, V], 2)
    g, beta = torch.rand(2, tokens, HEADS)
    return {"q": q, "k": k, "v": v, "g": -g / 8, "beta": beta}


def parallel_keys(noise, beta):
    it = ordinary()
    it["k"] = it["k"][:1] + noise * it["k"]
    it["q"] = it["q"] + it["k"]
    it["g"].zero_(), it["beta"].fill_(beta)
    return it


def with_every(tokens, name, value):
    it = ordinary()
    it[name][::tokens] = value
    return it


def traps():
    """One sequence for each trap, by name."""
    keys = [(0.0, 1.0), (0.05, 0.99), (0.0, 2.0), (0.05, 1.98)]
    entries = [(1, "g", 0), (9, "g", -200), (23, "g", -math.inf), (3, "k", 0), (2, "beta", 0)]
    return (
        {f"parallel keys, noise {it[0]}, beta {it[1]}": parallel_keys(*it) for it in keys}
        | {f"{it[1]} of {it[2]}": with_every(*it) for it in entries}
        | {f"{tokens} tokens": ordinary(tokens) for tokens in (1, 63, 65)}
    )


def errors(functions, device, dtype, sequences):
    """For each trap, each function's relative errors in `o` and in the last state."""
    packed = {name: torch.cat([it[name] for it in sequences.values()]) for name in ordinary()}
    packed = {name: it if name == "g" else it.to(dtype) for name, it in packed.items()}
    offsets = [0, *itertools.accumulate(len(it["g"]) for it in sequences.values())]
    initial = torch.randn(len(sequences), HEADS, K, V) / 8
    # One call has them all, so that FLA tunes its kernels only once.
    results = [
        function(
            **{name: it[None].to(device) for name, it in packed.items()},
            initial_state=initial.to(device),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=torch.tensor(offsets, device=device),
        )
        for function in functions
    ]
    for index, name in enumerate(sequences):
        rows = slice(*offsets[index : index + 2])
        q, k, v, g, beta = (it[rows].double() for it in packed.values())
        exact = recur(unit(q), unit(k), v, g, beta, initial[index])
        pairs = [zip((o[0, rows], last[index]), exact, strict=True) for o, last in results]
        yield name, [[float((a.cpu() - b).norm() / b.norm()) for a, b in it] for it in pairs]


def test_reflections_stay_within_the_bound(device):
    sequences = {beta: parallel_keys(noise, beta) for noise, beta in [(0.0, 2.0), (0.05, 1.98)]}
    for beta, (ours,) in errors([chunk_gated_delta_rule], device, torch.bfloat16, sequences):
        assert all(error < BOUND for error in ours), (beta, ours)


def test_no_further_off_than_fla(gpu):
    original = pytest.importorskip("fla.ops.gated_delta_rule.chunk").chunk_gated_delta_rule
    functions, worse = [chunk_gated_delta_rule, original], {}
    for name, (ours, theirs) in errors(functions, gpu, torch.bfloat16, traps()):
        print(f"{name}: ours {ours}, FLA {theirs}")
        assert all(error < BOUND for error in ours), name
        # FLA subtracts sums of `g`, so -inf may give it NaN.
        assert all(map(math.isfinite, theirs)) or "inf" in name, name
        if any(own > other for own, other in zip(ours, theirs, strict=True)):
            worse[name] = ours, theirs
    assert not worse
