"""`warpweld.compat.mamba_ssm` against plain PyTorch."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from mixer_formulas import assert_near, recur
from torch.nn import functional

import warpweld
from warpweld.compat.mamba_ssm import (
    mamba_chunk_scan_combined,
    rmsnorm_fn,
    selective_state_update,
)

HEADS, P, GROUPS, N = 4, 8, 2, 16


def layer(device, batch, length, dtype=torch.bfloat16):
    """A layer's inputs. Its activations are parts of one projection, and of longer prompts."""
    sizes = (HEADS * P, HEADS * P, GROUPS * N, GROUPS * N, HEADS)
    projection = torch.randn(batch, length + 1, sum(sizes), device=device).to(dtype)
    z, x, B, C, dt = projection[:, 1:].split(sizes, 2)
    rate, D, bias = torch.rand(3, HEADS, device=device)
    return SimpleNamespace(
        x=x.unflatten(2, (HEADS, P)),
        z=z.unflatten(2, (HEADS, P)),
        B=B.unflatten(2, (GROUPS, N)),
        C=C.unflatten(2, (GROUPS, N)),
        dt=dt,
        A=-rate,
        D=D,
        bias=bias - 2,
        steps=functional.softplus(dt.double() + bias - 2),
        state=torch.randn(batch, HEADS, P, N, device=device),
    )


def run_scan(it, **options):
    options = {"dt_bias": it.bias, "dt_softplus": True} | options
    return mamba_chunk_scan_combined(it.x, it.dt, it.A, it.B, it.C, 256, **options)


def recur_runs(it, row, bounds, resumes):
    """Returns a row's outputs, and the last state of each of its sequences."""
    results = []
    for start, end in pairwise(bounds):
        x, steps, B, C = (tensor[row, None, start:end] for tensor in (it.x, it.steps, it.B, it.C))
        results.append(recur(x, steps, it.A, B, C, it.state[row, None] * (resumes and start == 0)))
    return torch.cat([y for y, _ in results], 1), torch.cat([state for _, state in results])


def labels(device, *rows):
    lengths = [torch.tensor(bounds).diff() for bounds in rows]
    return torch.stack([torch.repeat_interleave(it) for it in lengths]).int().to(device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_scan(device, dtype):
    it = layer(device, 2, 70, dtype)
    y = run_scan(it, dt_limit=(-1.0, float("inf")))
    assert (y.dtype, y.is_contiguous()) == (dtype, True)
    assert_near(y, recur(it.x, it.steps, it.A, it.B, it.C, 0 * it.state)[0])

    D, state = torch.randn(HEADS, P, device=device), it.state.to(dtype)
    options = {"D": D, "z": it.z, "initial_states": state, "dt_limit": (0.1, 0.3)}
    y, final = run_scan(it, **options, return_final_states=True)
    expected = recur(it.x, it.steps.clamp(0.1, 0.3), it.A, it.B, it.C, state, D, it.z)
    assert_near(y, expected[0])
    assert_near(final, expected[1])
    assert final.dtype == torch.float32


@pytest.mark.parametrize("resumes", [False, True])
def test_scan_with_seq_idx(device, resumes):
    it, rows = layer(device, 2, 9), [(0, 4, 5, 9), (0, 9)]
    options = {"seq_idx": labels(device, *rows), "initial_states": it.state if resumes else None}
    y, final = run_scan(it, **options, return_final_states=True)
    for row, bounds in enumerate(rows):
        expected, states = recur_runs(it, row, bounds, resumes)
        assert_near(y[row, None], expected)
        assert_near(final[row], states[-1])
    assert torch.equal(run_scan(it, **options), y)


def test_seq_idx_in_a_compiled_graph(device):
    it = layer(device, 1, 3)
    options = {"seq_idx": labels(device, (0, 1, 3)), "return_final_states": True}
    traced = torch.compile(run_scan, backend="aot_eager", fullgraph=True)
    assert all(map(torch.equal, traced(it, **options), run_scan(it, **options)))


def test_seq_idx_in_a_cuda_graph(gpu):
    it, seq_idx, graph = layer(gpu, 1, 40), labels(gpu, (0, 40)), torch.cuda.CUDAGraph()
    run_scan(it, seq_idx=seq_idx)
    with torch.cuda.graph(graph):
        y = run_scan(it, seq_idx=seq_idx)
    seq_idx.copy_(labels(gpu, (0, 7, 8, 40)))
    graph.replay()
    assert_near(y, recur_runs(it, 0, (0, 7, 8, 40), False)[0])


@pytest.mark.parametrize(("resumes", "index_type"), [(False, torch.int32), (True, torch.int64)])
def test_scan_with_cu_seqlens(device, resumes, index_type):
    it, bounds = layer(device, 1, 20), (0, 3, 3, 20, 20)
    options = {
        "seq_idx": labels(device, bounds),
        "cu_seqlens": torch.tensor(bounds, dtype=index_type, device=device),
        "initial_states": it.state if resumes else None,
    }
    y, final, states = run_scan(it, **options, return_final_states=True, return_varlen_states=True)
    expected, expected_states = recur_runs(it, 0, bounds, resumes)
    assert_near(y, expected)
    assert_near(states, expected_states)
    assert_near(final[0], expected_states[2])
    assert (final.dtype, states.dtype) == (torch.float32, it.C.dtype)
    assert torch.equal(run_scan(it, **options, return_varlen_states=True)[1], states)
    assert torch.equal(run_scan(it, **options, return_final_states=True)[1], final)


@pytest.mark.parametrize("bounds", [(0, 5, 9), (0, 9), (0, 4, 8), (0, 2, 4, 9), (0, 4, 12)])
def test_cu_seqlens_that_disagree_with_seq_idx_are_reported(device, bounds):
    offsets, seq_idx = torch.tensor(bounds, device=device), labels(device, (0, 4, 9))
    with pytest.raises(warpweld.Error, match="offset"):
        run_scan(layer(device, 1, 9), seq_idx=seq_idx, cu_seqlens=offsets)
        warpweld.synchronize(device)
    warpweld.clear_error(device)


def test_scan_refusals(device):
    one, two = layer(device, 1, 9), layer(device, 2, 9)
    offsets = torch.tensor([0, 4, 9], device=device)
    for name, it, options in [
        ("cu_seqlens", one, {"return_varlen_states": True}),
        ("seq_idx", one, {"cu_seqlens": offsets}),
        ("batch of 1", two, {"cu_seqlens": offsets}),
        ("initial_states", one, {"initial_states": two.state}),
        ("dt_limit", one, {"dt_softplus": False, "dt_limit": (-1.0, 1.0)}),
        ("gradient", one, {"D": one.D.clone().requires_grad_()}),
    ]:
        with pytest.raises(warpweld.Error, match=name):
            run_scan(it, **options)


def step_operands(it):
    """The operands after the state, expanded as mamba_ssm's and transformers' layers do."""
    return {
        "x": it.x[:, 0],
        "dt": it.dt[:, 0, :, None].expand(-1, -1, P),
        "A": it.A[:, None, None].expand(-1, P, N),
        "B": it.B[:, 0],
        "C": it.C[:, 0],
        "D": it.D[:, None].expand(-1, P),
        "z": it.z[:, 0],
        "dt_bias": it.bias[:, None].expand(-1, P),
    }


@pytest.mark.parametrize("state_type", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("softplus", [False, True])
def test_step(device, state_type, dense, softplus):
    it = layer(device, 3, 1)
    state = it.state.to(state_type)
    # Without softplus most of these steps are negative, which the original allows.
    steps = it.steps if softplus else it.dt.double() + it.bias
    expected, expected_state = recur(it.x, steps, it.A, it.B, it.C, state, it.D, it.z)
    operands = {name: t.contiguous() if dense else t for name, t in step_operands(it).items()}
    assert_near(selective_state_update(state, **operands, dt_softplus=softplus), expected[:, 0])
    assert_near(state, expected_state)


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_step_on_a_pool(device, index_type):
    it, pool = layer(device, 3, 1), torch.randn(5, HEADS, P, N, device=device)
    slots, expected_pool = torch.tensor([4, -1, 0], dtype=index_type, device=device), pool.double()
    expected, states = recur(it.x, it.steps, it.A, it.B, it.C, pool[slots], it.D, it.z)
    expected[1], expected_pool[[4, 0]] = 0, states[[0, 2]]
    operands = step_operands(it)
    y = selective_state_update(pool, **operands, dt_softplus=True, state_batch_indices=slots)
    assert_near(y, expected[:, 0])
    assert_near(pool, expected_pool, 1e-5)


@pytest.mark.parametrize("wide", ["B", "C", "z"])
def test_operands_of_several_types(device, wide):
    it = layer(device, 2, 1)
    setattr(it, wide, getattr(it, wide).float())
    expected, expected_state = recur(it.x, it.steps, it.A, it.B, it.C, it.state, it.D, it.z)
    scanned = run_scan(it, D=it.D, z=it.z, initial_states=it.state)
    stepped = selective_state_update(it.state, **step_operands(it), dt_softplus=True)
    for y in scanned, stepped[:, None]:
        assert y.dtype == torch.bfloat16
        assert_near(y, expected)
    assert_near(it.state, expected_state, 1e-5)


def test_step_without_an_axis_of_heads(device):
    it = layer(device, 3, 1)
    expected, expected_state = recur(it.x, it.steps, it.A, it.B, it.C, it.state, it.D, it.z)
    operands = step_operands(it)
    first = {
        name: t[0] if name in ("A", "D", "dt_bias") else t[:, 0] for name, t in operands.items()
    }
    y = selective_state_update(it.state[:, 0], **first, dt_softplus=True)
    assert_near(y, expected[:, 0, 0])
    assert_near(it.state[:, 0], expected_state[:, 0], 1e-5)


@pytest.mark.parametrize("name", ["A", "dt", "dt_bias"])
def test_step_refuses_mamba_1(device, name):
    it = layer(device, 2, 1)
    operands, before = step_operands(it), it.state.clone()
    operands[name] = torch.rand_like(operands[name].contiguous())
    with pytest.raises(warpweld.Error, match=f"`{name}`.*Mamba-1"):
        selective_state_update(it.state, **operands)
    assert torch.equal(it.state, before)


@pytest.mark.parametrize("gate", [None, "first", "last"])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("size", [None, 16, 12])
def test_rmsnorm(device, gate, has_bias, size):
    x, z = torch.randn(2, 3, 96, device=device).bfloat16()[:, 1:].chunk(2, 2)
    weight, bias = torch.randn(2, 48, device=device).half()
    factor = functional.silu(z.double())
    expected = x.double() * (factor if gate == "first" else 1)
    expected = expected.unflatten(2, (-1, size or 48))
    expected = functional.rms_norm(expected, expected.shape[-1:], eps=0.1).flatten(2) * weight
    expected = (expected + has_bias * bias) * (factor if gate == "last" else 1)
    y = rmsnorm_fn(x, weight, bias if has_bias else None, gate and z, 0.1, size, gate == "last")
    torch.testing.assert_close(y, expected.bfloat16())


def test_rmsnorm_refuses_groups_that_do_not_divide_a_row(device):
    x = torch.ones(2, 48, device=device)
    with pytest.raises(warpweld.Error, match="group_size"):
        rmsnorm_fn(x, x[0], None, x, group_size=32)
