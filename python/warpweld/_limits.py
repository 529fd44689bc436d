"""The library's limits, for callers that must choose other code before they make a call."""

from collections.abc import Sequence

import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
PACK = 8
"""The head dimension, the state size and a gated norm's groups are multiples of this."""
MAX_STATE_SIZE = 256
MAX_CONV_WIDTH = 8
MAX_DRAFT_TOKENS = 15
"""The most draft tokens in a step that has a `state_ring`."""
MAX_GATED_NORM_WIDTH = 16384
MAX_NORM_WIDTH = 1 << 20


def gated_norm_takes(group_size: int) -> bool:
    return group_size % PACK == 0 and group_size <= MAX_GATED_NORM_WIDTH


def state_obstacle(head_dim: int, state_size: int) -> str | None:
    """Why the kernels cannot take a mixer's states, or `None` if they can."""
    if head_dim % PACK or state_size % PACK or state_size > MAX_STATE_SIZE:
        return (
            f"its states are {head_dim} by {state_size}, and warpweld's have multiples of {PACK} "
            f"and at most {MAX_STATE_SIZE} columns"
        )
    return None


def mixer_obstacle(head_dim: int, state_size: int, taps: int, activation: str) -> str | None:
    """Why the kernels cannot run a Mamba-2 mixer or a gated delta net, or `None` if they can.

    The delta rule's V has the limits of the head dimension, and its K those of the state size.
    """
    if obstacle := state_obstacle(head_dim, state_size):
        return obstacle
    if taps > MAX_CONV_WIDTH:
        return f"its convolution has more than {MAX_CONV_WIDTH} taps"
    if activation not in ("silu", "swish"):
        return f"its activation is {activation}"
    return None


def delta_ring_obstacle(
    sizes: Sequence[int], activations: torch.dtype, states: torch.dtype, drafts: int = 0
) -> str | None:
    """Why the delta rule's step gains nothing from a `state_ring`, or `None` if it can.

    `sizes` are K and V in any order. A ring changes the outputs' last bit, so the batch has no say.
    """
    if states != torch.float32:
        return "the fast kernel for deferred states takes no states of 16 bits"
    # A plain step writes a state for each draft, so there even the general kernel gains.
    if not drafts and (activations, *sizes) != (torch.bfloat16, 128, 128):
        return "the fast kernel for deferred states takes only bfloat16 and heads of 128 by 128"
    return None
