"""FlashInfer's functions for one GPU."""

import os
from enum import IntEnum

import torch
from torch import Tensor

from ..._activation import activation
from ..._native import Error
from ..._norm import launch_norm, rms_norm
from ..._operator import Arguments
from ..._quantize import QuantizeOptions, quantize
from ..._quantized import Quantized, Quantizer, ScaleLayout
from .._arguments import as_matrix


class SfLayout(IntEnum):
    """The order of block scales."""

    layout_128x4 = 0
    layout_8x4 = 1
    layout_linear = 2


_LAYOUTS: dict[int, ScaleLayout] = {0: "tiles128x4", 1: "tiles8x4", 2: "linear"}
# The default of `nvfp4_4over6`, under which FlashInfer takes the recipe from the environment.
_UNSET = object()


def layout_of(argument: str, code: int) -> ScaleLayout:
    """The layout that an `SfLayout` or a `QuantizationSFLayout` stands for."""
    if code not in _LAYOUTS:
        raise Error(f"`{argument}` is {code!r}, but must be 0 (128x4), 1 (8x4) or 2 (linear)")
    return _LAYOUTS[code]


def rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """Returns `input / rms(input) * weight`, over the last axis."""
    _refuse_backend(backend)
    # Even a keyword that repeats its default takes time.
    if enable_pdl is None:
        return rms_norm(input, weight, eps, out=out)
    return rms_norm(input, weight, eps, out=out, dependent_launch=bool(enable_pdl))


def gemma_rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    """Returns `input / rms(input) * (weight + 1)`, over the last axis."""
    pdl = _allows(enable_pdl)
    return rms_norm(input, weight, eps, out=out, weight_bias=1.0, dependent_launch=pdl)


def fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Adds `input` to `residual`, and overwrites `input` with the RMSNorm of that sum."""
    # There is nothing to allocate, and the original leaves no time for another call.
    options: Arguments = {"residual": residual, "dependent_launch": _allows(enable_pdl)}
    launch_norm(options, False, (input, input, weight, eps))


def silu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """Returns the SiLU of the first half of each row, times the second half."""
    return activation(input, "swiglu", out=out, dependent_launch=_allows(enable_pdl))


def fp4_quantize(
    input: Tensor,
    global_scale: Tensor | None = None,
    sf_vec_size: int = 16,
    sf_use_ue8m0: bool = False,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
    is_global_scale_inversed: bool = False,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    nvfp4_4over6: object = _UNSET,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the NVFP4 or MXFP4 codes `[..., K / 2]` and the matrix of scales, both as `uint8`.

    MXFP4 has no global scale, so its bytes do not depend on `global_scale`. Results are batch
    invariant whether or not `batch_invariant` asks for that.
    """
    _refuse_backend(backend)
    if (sf_vec_size, bool(sf_use_ue8m0)) not in ((16, False), (32, True)):
        raise Error(
            f"`sf_vec_size` is {sf_vec_size} and `sf_use_ue8m0` is {sf_use_ue8m0}, "
            "but they must be 16 and False for NVFP4, or 32 and True for MXFP4"
        )
    if nvfp4_4over6 is _UNSET:
        if not sf_use_ue8m0 and os.environ.get("FLASHINFER_NVFP4_4OVER6") == "1":
            raise Error("FLASHINFER_NVFP4_4OVER6 asks for a recipe that warpweld lacks; unset it")
    elif nvfp4_4over6 is not None:
        raise Error("`nvfp4_4over6` is given, but warpweld lacks that recipe; pass None")
    if input.dim() < 2:
        raise Error(f"`input` has shape {list(input.shape)}, but needs at least two axes")

    is_column_major = input.stride(-2) == 1
    if is_column_major:
        input = input.mT
    layout: ScaleLayout = "linear"
    if is_sf_swizzled_layout:
        layout = "tiles8x4" if is_sf_8x4_layout else "tiles128x4"
    to = Quantizer("mxfp4" if sf_use_ue8m0 else "nvfp4", layout)
    options: QuantizeOptions = {"dependent_launch": _allows(enable_pdl)}
    if global_scale is not None and not sf_use_ue8m0:
        scale = global_scale.to(input.device, torch.float32).contiguous()
        if is_global_scale_inversed:
            to = Quantizer("nvfp4", layout, decode_scale=scale)
        else:
            to = Quantizer("nvfp4", layout, encode_scale=scale)
    elif input.dtype == torch.float8_e4m3fn:
        # FlashInfer takes an FP8 code for a sixth of its value, times the global scale.
        options["input_decode_scale"] = input.new_full((1,), 6.0, dtype=torch.float32)
    codes, scales = _as_bytes(quantize(_matrix(input, sf_vec_size), to, **options))
    codes = _with_leading_axes(codes, input)
    return (codes.mT, scales.mT) if is_column_major else (codes, scales)


def mxfp8_quantize(
    input: Tensor,
    is_sf_swizzled_layout: bool = True,
    alignment: int = 32,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    sf_swizzle_layout: SfLayout | None = None,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns MXFP8 codes, in rows that are padded to `alignment`, and a vector of `uint8` scales.

    Results are batch invariant whether or not `batch_invariant` asks for that.
    """
    _refuse_backend(backend)
    if alignment < 1:
        raise Error(f"`alignment` is {alignment}, but must be positive")
    layout: ScaleLayout = "tiles128x4" if is_sf_swizzled_layout else "linear"
    if sf_swizzle_layout is not None:
        layout = layout_of("sf_swizzle_layout", int(sf_swizzle_layout))
    matrix = _matrix(input, 32)
    columns = (matrix.shape[1] + alignment - 1) // alignment * alignment
    to = Quantizer("mxfp8", layout, padded_columns=columns)
    quantized = quantize(matrix, to, dependent_launch=_allows(enable_pdl))
    return _with_leading_axes(quantized.codes, input), _as_bytes(quantized)[1].view(-1)


def _allows(enable_pdl: bool | None) -> bool:
    return enable_pdl is None or bool(enable_pdl)


def _refuse_backend(backend: str) -> None:
    if backend != "auto":
        raise Error(f'`backend` is {backend!r}, which names a kernel of FlashInfer\'s; pass "auto"')


def _matrix(input: Tensor, block: int) -> Tensor:
    """All rows as one matrix, because FlashInfer does not pad each entry of a batch on its own."""
    if input.dim() == 0 or input.shape[-1] % block != 0:
        raise Error(f"`input` has shape {list(input.shape)}, but needs rows of whole {block}s")
    return as_matrix(input)


def _with_leading_axes(codes: Tensor, input: Tensor) -> Tensor:
    return codes if input.dim() == 2 else codes.view(*input.shape[:-1], codes.shape[-1])


def _as_bytes(quantized: Quantized) -> tuple[Tensor, Tensor]:
    assert quantized.scales is not None  # Every block format has scales.
    return quantized.codes.view(torch.uint8), quantized.scales.view(torch.uint8)
