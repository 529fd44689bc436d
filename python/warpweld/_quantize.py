"""Quantizing, dequantizing, and moving scales between layouts."""

from collections.abc import Sequence

import torch
from torch import Tensor
from typing_extensions import Unpack

from ._epilogue import LaunchOptions
from ._keywords import check_keywords
from ._native import Error
from ._operator import Arguments, define
from ._quantized import (
    Format,
    Quantized,
    Quantizer,
    ScaleLayout,
    add_quantizer,
    columns_of,
    count_global_scales,
    refuse_transposed,
    stored_shape,
)

_quantize, _dequantize = define("quantize"), define("dequantize")
_interleave, _deinterleave = define("interleave_scales"), define("deinterleave_scales")


class DequantizeOptions(LaunchOptions, total=False):
    """The keywords of `dequantize`."""

    row_counts: Tensor | None
    """The number of valid rows in each entry of `[entries, rows, columns]`, in `int32`. The other
    rows are neither read nor written."""


class QuantizeOptions(DequantizeOptions, total=False):
    """The keywords of `quantize`."""

    input_encode_scale: Tensor | None
    """The scale that the values of a `float8_e4m3fn` input were multiplied by."""
    input_decode_scale: Tensor | None
    """The reciprocal of `input_encode_scale`, to be given in its place."""


def quantize(
    input: Tensor,
    to: Format | Quantizer,
    *,
    out: Quantized | None = None,
    **options: Unpack[QuantizeOptions],
) -> Quantized:
    """Returns the codes and scales of `input`. To add a residual or a norm first, call `norm`.

    Args:
        input: `[..., columns]` with a dense last axis. Axes before the last two are a batch, whose
            entries are padded separately in the layouts that pad. FP8 can become NVFP4 or MX.
        to: The format's name, or a `Quantizer` with its options.
        out: Its tensors receive all that is computed, in place of those of `to`.
        **options: See `QuantizeOptions`.
    """
    check_keywords(options, QuantizeOptions)
    if out is not None:
        to = _writing_to(out, Quantizer(to) if isinstance(to, str) else to, input.shape)
    arguments: Arguments = {**options, "input": input}
    result = add_quantizer(arguments, to, input, input.shape)
    _quantize(arguments)
    return result


def _writing_to(out: Quantized, to: Quantizer, shape: Sequence[int]) -> Quantizer:
    """Returns a quantizer after which all of `out` describes the new values."""
    if (out.format, out.layout) != (to.format, to.layout):
        raise Error(f"`out` is {out.format} in {out.layout}, not {to.format} in {to.layout}")
    computed, sums = to.compute_global_scale, to.row_sums
    if isinstance(computed, str) and out.encode_scale is not None:
        if out.encode_scale.numel() == count_global_scales(computed, shape):
            computed = out.encode_scale
    if sums is True and out.row_sums is not None:
        sums = out.row_sums
    for name, own, used in (
        ("encode_scale", out.encode_scale, to.encode_scale if computed is None else computed),
        ("decode_scale", out.decode_scale, to.decode_scale),
        ("row_sums", out.row_sums, sums),
    ):
        if own is not None and own is not used:
            raise Error(
                f"the `{name}` of `out` is not the one of `to`, and would be stale; give `out` the "
                "same tensor, or None"
            )
    return to._replace(
        codes=out.codes, scales=out.scales, compute_global_scale=computed, row_sums=sums
    )


def dequantize(
    quantized: Quantized,
    dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    **options: Unpack[DequantizeOptions],
) -> Tensor:
    """Returns each code times its scale, rounded once.

    Args:
        quantized: A quantizer's result, or a `Quantized` made from a checkpoint's tensors.
        dtype: `float16`, `bfloat16` or `float32`. The default is that of `out`, or else `float32`.
        out: Receives the values.
        **options: See `DequantizeOptions`.
    """
    check_keywords(options, DequantizeOptions)
    codes = quantized.codes
    if quantized.scales is not None and codes.dim():
        stored = columns_of(quantized._replace(columns=None))
        refuse_transposed(quantized.scales, quantized.format, quantized.layout, codes.shape, stored)
    if out is None:
        shape = (*codes.shape[:-1], columns_of(quantized))
        out = codes.new_empty(size=shape, dtype=torch.float32 if dtype is None else dtype)
    elif dtype is not None and dtype != out.dtype:
        raise Error(f"`out` has type {out.dtype}, but `dtype` is {dtype}")
    _dequantize(
        {
            **options,
            "format": quantized.format,
            "codes": codes,
            "out": out,
            "scales": quantized.scales,
            "layout": quantized.layout,
            "encode_scale": quantized.encode_scale,
            "decode_scale": quantized.decode_scale,
        }
    )
    return out


def interleave_scales(
    scales: Tensor,
    layout: ScaleLayout,
    *,
    out: Tensor | None = None,
    **options: Unpack[LaunchOptions],
) -> Tensor:
    """Returns contiguous `[..., rows, columns]` scales in `layout`, with zeros for its padding."""
    check_keywords(options, LaunchOptions)
    if scales.dim() < 2:
        raise Error(f"`scales` has shape {list(scales.shape)}, but needs at least two axes")
    if out is None:
        out = scales.new_empty((*scales.shape[:-2], *stored_shape(layout, *scales.shape[-2:])))
    _interleave({**options, "scales": scales, "out": out, "layout": layout})
    return out


def deinterleave_scales(
    scales: Tensor,
    layout: ScaleLayout,
    shape: Sequence[int],
    *,
    out: Tensor | None = None,
    **options: Unpack[LaunchOptions],
) -> Tensor:
    """Returns scales in `layout` as a linear tensor of `shape`, which is `[..., rows, columns]`."""
    check_keywords(options, LaunchOptions)
    if out is None:
        out = scales.new_empty(shape)
    elif out.shape != tuple(shape):
        raise Error(f"`out` has shape {list(out.shape)}, but `shape` is {list(shape)}")
    _deinterleave({**options, "scales": scales, "out": out, "layout": layout})
    return out
