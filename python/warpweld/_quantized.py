"""Quantized tensors, the options of the quantizer, and the allocation of its results."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._native import Error
from ._operator import Arguments

Format = Literal[
    "int8",
    "int8_per_token",
    "fp8",
    "fp8_per_token",
    "fp8_per_group",
    "fp8_per_block",
    "nvfp4",
    "mxfp4",
    "mxfp8",
]
ScaleLayout = Literal[
    "linear", "tiles128x4", "tiles8x4", "packed", "column_major", "column_major_unpadded"
]


class Quantized(NamedTuple):
    """Codes with their scales, as a quantizer returns them and as `dequantize` takes them."""

    format: Format
    codes: Tensor
    """`int8`, `float8_e4m3fn`, or `float4_e2m1fn_x2` with half as many columns as the values."""
    scales: Tensor | None = None
    """The computed scales, contiguous and in the order of `layout`. "int8" and "fp8" have none."""
    layout: ScaleLayout = "linear"
    encode_scale: Tensor | None = None
    """The static scale, or NVFP4's global scale, if it multiplies the values."""
    decode_scale: Tensor | None = None
    """The static scale, or NVFP4's global scale, if it multiplies the codes."""
    row_sums: Tensor | None = None
    columns: int | None = None
    """The length of a row of values. The default is all that a row of `codes` holds."""


class Quantizer(NamedTuple):
    """A format with its options. Where one is expected, a format's name alone will do too."""

    format: Format
    layout: ScaleLayout = "linear"
    """The order of the scales, for a format with groups or blocks."""
    encode_scale: Tensor | None = None
    """The `float32` scale of "int8" or "fp8", or NVFP4's global one. It multiplies values."""
    decode_scale: Tensor | None = None
    """The reciprocal of `encode_scale`, to be given in its place."""
    compute_global_scale: Literal["tensor", "entry", "row"] | Tensor | None = None
    """What each computed NVFP4 global scale serves, or the tensor that receives those scales."""
    rule: Literal["up", "floor", "even", "ceil"] | None = None
    """How an MX format rounds its scales. The default is "up"."""
    eps: float | None = None
    """The least amax that the scale of an FP8 group or block is made from. The default is 1e-4."""
    power_of_two_scales: bool = False
    """Whether the scales of FP8 groups or blocks are rounded up to powers of two."""
    min_scale: bool = False
    """Whether per-token FP8 scales are kept from going below 1/229376."""
    clamp: Tensor | None = None
    """The `float32` bounds `[low, high]` on the values of a per-token format."""
    row_sums: bool | Tensor = False
    """Whether a per-token format also sums each row, or the tensor that receives the sums."""
    padded_columns: int | None = None
    """The length, in whole blocks, to which the rows of the codes are padded with zeros."""
    codes: Tensor | None = None
    """The tensor that receives the codes. FP8 and FP4 codes may also be held as `uint8`."""
    scales: Tensor | None = None
    """A contiguous tensor, perhaps flat, that receives the scales. Bytes may be held as `uint8`."""


_E2M1, _E4M3, _E8M0 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.float8_e8m0fnu

# Shapes are symbolic under `torch.compile`, so Python works them out, and the library checks them.
# Each row has the types of the codes and the scales, and the rows and columns that share a scale.
_FORMATS: dict[Format, tuple[torch.dtype, torch.dtype | None, int, int | None]] = {
    "int8": (torch.int8, None, 1, None),
    "int8_per_token": (torch.int8, torch.float32, 1, None),
    "fp8": (_E4M3, None, 1, None),
    "fp8_per_token": (_E4M3, torch.float32, 1, None),
    "fp8_per_group": (_E4M3, torch.float32, 1, 128),
    "fp8_per_block": (_E4M3, torch.float32, 128, 128),
    "nvfp4": (_E2M1, _E4M3, 1, 16),
    "mxfp4": (_E2M1, _E8M0, 1, 32),
    "mxfp8": (_E4M3, _E8M0, 1, 32),
}
_PLAIN = {name: Quantizer(name) for name in _FORMATS}
_new_tuple = tuple.__new__


def _round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


def stored_shape(layout: ScaleLayout, rows: int, columns: int) -> tuple[int, ...]:
    """The shape of the contiguous tensor that holds `rows` by `columns` scales in `layout`."""
    if layout == "linear":
        return rows, columns
    if layout in ("tiles128x4", "tiles8x4"):
        return _round_up(rows, 128 if layout == "tiles128x4" else 8), _round_up(columns, 4)
    if layout == "packed":
        return (columns + 3) // 4, _round_up(rows, 4), 4
    return columns, _round_up(rows, 4) if layout == "column_major" else rows


def columns_of(quantized: Quantized) -> int:
    """The length of a row of the values."""
    if quantized.columns is not None:
        return quantized.columns
    return quantized.codes.shape[-1] * (2 if quantized.format in ("nvfp4", "mxfp4") else 1)


def _scales_shape(
    format: Format, layout: ScaleLayout, shape: Sequence[int], columns: int
) -> tuple[int, ...]:
    _, _, height, width = _FORMATS[format]
    *leading, _ = shape
    rows = (leading[-1] + height - 1) // height if leading else 1
    columns = 1 if width is None else (columns + width - 1) // width
    return *leading[:-1], *stored_shape(layout, rows, columns)


def _new_scales(to: Quantizer, like: Tensor, shape: Sequence[int], columns: int) -> Tensor:
    dtype = _FORMATS[to.format][1]
    if dtype is torch.float32 and to.layout in ("tiles128x4", "tiles8x4", "packed"):
        dtype = _E8M0
    return like.new_empty(size=_scales_shape(to.format, to.layout, shape, columns), dtype=dtype)


def refuse_transposed(
    scales: Tensor, format: Format, layout: ScaleLayout, shape: Sequence[int], columns: int
) -> None:
    """The library takes scales as a flat buffer, so it cannot see that their axes are swapped."""
    if scales.dim() < 2 or not shape or format not in _FORMATS:
        return
    *_, down, across = _scales_shape(format, layout, shape, columns)
    if down != across and min(down, across) > 1 and tuple(scales.shape[-2:]) == (across, down):
        raise Error(
            f"`scales` has shape {list(scales.shape)}, but the layout {layout!r} stores {down} by "
            f"{across}; give the layout that they are in"
        )


def count_global_scales(serves: str, shape: Sequence[int]) -> int:
    """The number of NVFP4 global scales for values of `shape`."""
    served = {"tensor": (), "entry": shape[:-2], "row": shape[:-1]}
    if serves not in served:
        raise Error(f"`compute_global_scale` is {serves!r}, but must be one of {', '.join(served)}")
    return math.prod(served[serves])


def add_quantizer(
    arguments: Arguments, to: Format | Quantizer, like: Tensor, shape: Sequence[int]
) -> Quantized:
    """Adds to an operator's arguments a quantizer for values of `shape`, like those of `like`."""
    if not isinstance(to, Quantizer):
        to = _PLAIN[to] if to in _PLAIN else Quantizer(to)
    # Unpacking a plain tuple is several times as fast as reading each field by its name.
    (
        format, layout, encode_scale, decode_scale, computed, rule, eps,
        power_of_two_scales, min_scale, clamp, row_sums, padded_columns, codes, scales,
    ) = to[:]  # fmt: skip
    if (types := _FORMATS.get(format)) is None:
        raise Error(f"the format is {format!r}, but must be one of {', '.join(_FORMATS)}")
    if not shape:
        raise Error("`input` has no axes, but needs at least one")
    columns = shape[-1]
    stored = columns if padded_columns is None else padded_columns
    if codes is None:
        dtype, codes_shape = types[0], list(shape)
        codes_shape[-1] = (stored + 1) // 2 if dtype is _E2M1 else stored
        codes = like.new_empty(size=codes_shape, dtype=dtype)
    if scales is not None:
        refuse_transposed(scales, format, layout, shape, stored)
    elif types[1] is not None:
        scales = _new_scales(to, like, shape, stored)
    arguments["format"] = format
    arguments["codes"] = codes

    # Each argument takes time to bind, so the others are passed only if they are set.
    if scales is not None:
        arguments["scales"] = scales
    if layout != "linear":
        arguments["layout"] = layout
    if encode_scale is not None:
        arguments["encode_scale"] = encode_scale
    if decode_scale is not None:
        arguments["decode_scale"] = decode_scale
    sums = None
    if row_sums is not False:
        arguments["row_sums"] = sums = (
            like.new_empty(size=shape[:-1], dtype=torch.float32) if row_sums is True else row_sums
        )
    if computed is not None:
        if isinstance(computed, str):
            computed = like.new_empty(count_global_scales(computed, shape), dtype=torch.float32)
        arguments["compute_global_scale"] = encode_scale = computed
    if rule is not None or eps is not None or clamp is not None:
        arguments["rule"], arguments["scale_eps"], arguments["clamp"] = rule, eps, clamp
    if power_of_two_scales or min_scale:
        arguments["power_of_two_scales"], arguments["min_scale"] = power_of_two_scales, min_scale
    fields = format, codes, scales, layout, encode_scale, decode_scale, sums, columns
    # The class's own constructor is a Python function, but Dynamo can follow only that one.
    return Quantized(*fields) if is_dynamo_compiling() else _new_tuple(Quantized, fields)
