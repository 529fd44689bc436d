"""The gated delta rule, for prompts and for decoding."""

from typing import Literal

from torch import Tensor
from typing_extensions import Unpack

from ._keywords import check_keywords
from ._operator import Arguments, define
from ._sequences import ScaledStates, launch_on_sequences

_delta_rule, _delta_rule_step = define("delta_rule"), define("delta_rule_step")

StateLayout = Literal["k_by_v", "v_by_k"]
"""A head's state is `[K, V]` in FLA and transformers, and `[V, K]` in vLLM."""


class DeltaRuleOptions(ScaledStates, total=False):
    """The keywords of `delta_rule` and `delta_rule_step`, beside those of `Sequences`.

    States are `[slots, heads, K, V]` or `[slots, heads, V, K]`, each contiguous. Those of `int8`
    or `float8_e4m3fn` need their scales, which are `[slots, heads, V]` in either layout.
    """

    a_log: Tensor | None
    """`[heads]`. With it, the decay's logarithm is `-exp(a_log) * softplus(g + dt_bias)`."""
    dt_bias: Tensor | None
    """`[heads]`. It needs `a_log`."""
    beta_sigmoid: bool
    """Whether `beta` goes through a sigmoid. The default is false."""
    beta_scale: float | None
    """Multiplies `beta` after that. The default is 1, and OLMo Hybrid's is 2."""
    l2_norm: bool
    """Whether each head of `q` and `k` is first given a length of 1. The default is false."""
    scale: float | None
    """Multiplies the result. The default is `K ** -0.5`."""
    state_ring: Tensor | None
    """Defers the writes to `state_pool`: `[slots, delta_rule_ring_bytes(...)]` of `uint8`."""
    layout: StateLayout | None
    """The order of the states' last two axes. A call with states needs it, as K is often V."""
    split: bool
    """Whether a long prompt of few heads is spread over more of the GPU, as by default."""


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    out: Tensor | None = None,
    **options: Unpack[DeltaRuleOptions],
) -> Tensor:
    """Runs the gated delta rule over prompts, and returns `o`, which has the shape of `v`.

        s = exp(g) s
        s = s + k ⊗ beta (v - sᵀ k)
        o = scale sᵀ q

    Args:
        q: `[tokens, key heads, K]`. Each key head serves an equal run of the value heads.
        k: `[tokens, key heads, K]`.
        v: `[tokens, heads, V]`, which is one sequence unless `options` divide it, or
            `[sequences, tokens, heads, V]`. The other tensors have the same leading axes.
        g: `[tokens, heads]`, of any float type: the decay's logarithm, unless there is `a_log`.
        beta: `[tokens, heads]`, of any float type.
        out: Receives `o`.
        **options: See `DeltaRuleOptions`. To get the last states, pass `last_states` or
            `state_pool`, and their `layout`.
    """
    check_keywords(options, DeltaRuleOptions)
    arguments: Arguments = {**options, "q": q, "k": k, "v": v, "g": g, "beta": beta}
    return launch_on_sequences(_delta_rule, arguments, v, out)


def delta_rule_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    out: Tensor | None = None,
    **options: Unpack[DeltaRuleOptions],
) -> Tensor:
    """Runs the recurrence of `delta_rule` for one token or a few of each sequence.

    Each token of `[tokens, heads, V]` is a sequence of its own, unless `options` say otherwise.
    """
    check_keywords(options, DeltaRuleOptions)
    arguments: Arguments = {**options, "q": q, "k": k, "v": v, "g": g, "beta": beta}
    return launch_on_sequences(_delta_rule_step, arguments, v, out)
