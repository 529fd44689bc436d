"""The forward functions of the package causal_conv1d 1.7."""

import torch
from torch import Tensor

from .._mixer import conv1d
from .._native import Error
from ._arguments import as_table, require_axes, require_shape, with_dense_rows
from ._seq_idx import find_runs

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns the causal, depthwise convolution of `x`, and the final states if they are asked for.

    Args:
        x: `[batch, channels, length]`, with any strides.
        weight: `[channels, W]`, with W from 1 to 8.
        bias: `[channels]`.
        seq_idx: `[batch, length]`. A sequence starts wherever the label changes, and tokens with a
            negative label give zeros. Outside a graph, the host waits for this tensor.
        initial_states: The inputs before each row's first sequence, `[batch, channels, W - 1]`.
        return_final_states: Whether to also return the last W - 1 inputs. Not with `seq_idx`.
        final_states_out: Receives those.
        activation: `None`, or "silu", which is also called "swish".
    """
    require_axes("x", x, "batch", "channels", "length")
    weight, bias, silu = _filters(weight, bias, activation)
    (batch, channels, length), kept = x.shape, weight.shape[1] - 1
    for name, states in ("initial_states", initial_states), ("final_states_out", final_states_out):
        if states is not None:
            require_shape(name, states, (batch, channels, kept))
    if final_states_out is not None and not return_final_states:
        raise Error("`final_states_out` would not be written; pass `return_final_states=True`")

    if seq_idx is not None:
        if return_final_states:
            raise Error("`return_final_states` cannot go with `seq_idx`; leave one of them out")
        require_shape("seq_idx", seq_idx, (batch, length))
        runs, resumes = find_runs(seq_idx), initial_states is not None
        out = conv1d(
            x.mT.flatten(0, 1),
            weight,
            bias,
            silu=silu,
            offsets=runs.offsets,
            initial_states=initial_states,
            slots=runs.rows if resumes else None,
            resumed=runs.starts_row if resumes else None,
        )
        return out.reshape(batch, length, channels).masked_fill(seq_idx[..., None] < 0, 0).mT

    if return_final_states and final_states_out is None:
        final_states_out = x.new_empty(batch, kept, channels).mT
    out = conv1d(
        x.mT, weight, bias, silu=silu, initial_states=initial_states, last_states=final_states_out
    ).mT
    return out if final_states_out is None else (out, final_states_out)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Continues the convolution from `conv_state`, which it updates, and returns the outputs.

    It is one kernel if the state has W - 1 columns and is not circular.

    Args:
        x: `[batch, channels]` or `[batch, channels, length]`.
        conv_state: At least the last W - 1 inputs, oldest first: `[slots, channels, columns]`.
        weight: `[channels, W]`, with W from 1 to 8.
        bias: `[channels]`.
        activation: `None`, or "silu", which is also called "swish".
        cache_seqlens: `[batch]`. The state is then circular, and `x` goes to the columns from
            `cache_seqlens % columns` on.
        conv_state_indices: The slot of each row, `[batch]`. A row with a negative one gives zeros.
    """
    is_one_token = x.dim() == 2
    if not is_one_token:
        require_axes("x", x, "batch", "channels", "length")
    require_axes("conv_state", conv_state, "slots", "channels", "columns")
    weight, bias, silu = _filters(weight, bias, activation)
    (batch, channels, *_), kept = x.shape, weight.shape[1] - 1
    slots = None if conv_state_indices is None else as_table(conv_state_indices)
    columns = max(conv_state.shape[2], kept)
    slot_count = batch if slots is None else len(conv_state)
    require_shape("conv_state", conv_state, (slot_count, channels, columns))
    for name, table in ("cache_seqlens", cache_seqlens), ("conv_state_indices", slots):
        if table is not None:
            require_shape(name, table, (batch,))

    if cache_seqlens is None and columns == kept:
        tokens = x if is_one_token else x.mT
        out = conv1d(
            tokens, weight, bias, silu=silu, sequences=batch, state_pool=conv_state, slots=slots
        )
        return out if is_one_token else out.mT
    tokens = x.unsqueeze(-1) if is_one_token else x
    out = _update_window(tokens, conv_state, weight, bias, silu, cache_seqlens, slots)
    return out.squeeze(1) if is_one_token else out.mT


def _filters(
    weight: Tensor, bias: Tensor | None, activation: str | None
) -> tuple[Tensor, Tensor | None, bool]:
    require_axes("weight", weight, "channels", "width")
    if activation not in (None, "silu", "swish"):
        raise Error(f'`activation` is {activation!r}, but must be None, "silu" or "swish"')
    bias = None if bias is None else bias.contiguous()
    return with_dense_rows(weight), bias, activation is not None


def _update_window(
    x: Tensor,
    pool: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    positions: Tensor | None,
    slots: Tensor | None,
) -> Tensor:
    """Updates states that keep more inputs than the kernel does, or keep them in a circle."""
    columns, kept = pool.shape[2], weight.shape[1] - 1
    if slots is None or len(pool) == 0:
        states, table = pool, slots
    else:
        # The kernel reads the gathered rows. It still zeroes padding, and reports a bad slot.
        rows = torch.arange(len(slots), device=slots.device, dtype=slots.dtype)
        indices = slots.clamp(0, len(pool) - 1)
        states, table = pool[indices], rows.where(slots == indices, slots.sign() * len(slots))
    if positions is not None:
        states = _rotate(states, positions)
    history = states[..., columns - kept :]
    out = conv1d(x.mT, weight, bias, silu=silu, initial_states=history, slots=table)

    updated = torch.cat([states, x.to(pool.dtype)], dim=2)[..., x.shape[2] :]
    if positions is not None:
        updated = _rotate(updated, -(positions + x.shape[2]))
    if slots is None:
        pool.copy_(updated)
    elif len(slots) > 0 and len(pool) > 0:
        # Only the device knows which rows have no slot, so those repeat a good row's store.
        is_good = slots == indices
        source = rows.where(is_good, is_good.int().argmax())
        targets = indices[source]
        pool[targets] = updated[source].where(is_good.any(), pool[targets])
    return out


def _rotate(states: Tensor, first: Tensor) -> Tensor:
    """Returns each row's columns from its column `first` on, around the circle."""
    columns = states.shape[2]
    order = (first[:, None, None] + torch.arange(columns, device=states.device)) % columns
    return states.gather(2, order.expand_as(states))
