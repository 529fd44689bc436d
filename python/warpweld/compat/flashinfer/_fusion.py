"""FlashInfer's `allreduce_fusion`, whose patterns are settings of one all-reduce here."""

import math
from typing import TypeVar

import torch
from torch import Tensor

from ..._epilogue import Epilogue
from ..._group import AllReduceMoeOptions, AllReduceOptions
from ..._native import Error
from ..._norm import norm
from ..._quantized import Format, Quantized, Quantizer, ScaleLayout, stored_shape
from ._kernels import layout_of
from ._workspace import AllReduceFusionWorkspace

T = TypeVar("T")


class AllReduceFusionPattern:
    """What follows the sum. A pattern with `Out` also stores the norm unquantized."""

    kAllReduce = 0
    kARResidualRMSNorm = 1
    kARResidualRMSNormFP8Quant = 2
    kARResidualRMSNormFP4Quant = 3
    kARResidualRMSNormOutFP8Quant = 4
    kARResidualRMSNormOutFP4Quant = 5
    kMoEReductionARResidualRMSNorm = 6
    kMoEFinalizeARResidualRMSNorm = 7
    kARResidualRMSNormPerTokenGroupFP8PackedQuant = 8
    kARResidualRMSNormOutPerTokenGroupFP8PackedQuant = 9
    kARResidualRMSNormDynamicFP8Quant = 10
    kARResidualRMSNormOutDynamicFP8Quant = 11
    kMoEFinalizeARResidualRMSNormFP8Quant = 12
    kARResidualRMSNormMXFP8Quant = 13
    kARResidualRMSNormOutMXFP8Quant = 14


class QuantizationSFLayout:
    """The order of block scales."""

    SWIZZLED_128x4 = 0
    SWIZZLED_8x4 = 1
    LINEAR = 2


_P = AllReduceFusionPattern
# The format of each pattern that has a norm, and whether it stores that norm unquantized.
_PATTERNS: dict[int, tuple[Format | None, bool]] = {
    _P.kARResidualRMSNorm: (None, True),
    _P.kARResidualRMSNormFP8Quant: ("fp8", False),
    _P.kARResidualRMSNormFP4Quant: ("nvfp4", False),
    _P.kARResidualRMSNormOutFP8Quant: ("fp8", True),
    _P.kARResidualRMSNormOutFP4Quant: ("nvfp4", True),
    _P.kMoEReductionARResidualRMSNorm: (None, True),
    _P.kMoEFinalizeARResidualRMSNorm: (None, True),
    _P.kARResidualRMSNormPerTokenGroupFP8PackedQuant: ("fp8_per_group", False),
    _P.kARResidualRMSNormOutPerTokenGroupFP8PackedQuant: ("fp8_per_group", True),
    _P.kARResidualRMSNormDynamicFP8Quant: ("fp8_per_token", False),
    _P.kARResidualRMSNormOutDynamicFP8Quant: ("fp8_per_token", True),
    _P.kMoEFinalizeARResidualRMSNormFP8Quant: ("fp8", False),
    _P.kARResidualRMSNormMXFP8Quant: ("mxfp8", False),
    _P.kARResidualRMSNormOutMXFP8Quant: ("mxfp8", True),
}
# FlashInfer keeps a group's scale from going below 1e-10, and E4M3's largest code is 448.
_LEAST_GROUP_AMAX = 448e-10


def allreduce_fusion(
    input: Tensor,
    workspace: AllReduceFusionWorkspace,
    pattern: int,
    launch_with_pdl: bool = False,
    trigger_completion_at_end: bool = True,
    output: Tensor | None = None,
    residual_out: Tensor | None = None,
    norm_out: Tensor | None = None,
    quant_out: Tensor | None = None,
    scale_out: Tensor | None = None,
    residual_in: Tensor | None = None,
    rms_gamma: Tensor | None = None,
    rms_eps: float = 1e-6,
    scale_factor: Tensor | float | None = None,
    layout_code: int | None = None,
    use_oneshot: bool | None = None,
    fp32_acc: bool = False,
    moe_reduction_device_num_experts: int | None = None,
    moe_reduction_scale_input: Tensor | None = None,
    moe_reduction_active_experts_token_input: Tensor | None = None,
    moe_reduction_token_input: Tensor | None = None,
    expanded_idx_to_permuted_idx: Tensor | None = None,
    expert_scale_factor: Tensor | None = None,
    shared_expert_output: Tensor | None = None,
    block_quant_group_size: int | None = None,
    weight_bias: float = 0.0,
    *,
    moe_finalize_backend: str = "trtllm",
) -> Tensor:
    """Sums all ranks' inputs, and then does what `pattern` says.

    Returns `quant_out` for a pattern that quantizes, `output` for `kAllReduce`, and otherwise
    `norm_out`. As in FlashInfer, the pattern says which operands are read and written. Sums are
    always in `float32`, and a dependent kernel's wait always lasts until the outputs are complete,
    so every value of `fp32_acc` and of `trigger_completion_at_end` is met.
    """
    if not isinstance(workspace, AllReduceFusionWorkspace):
        raise Error("`workspace` must come from this module's `create_allreduce_fusion_workspace`")
    group = workspace.group
    with group._rank.call():
        if moe_finalize_backend != "trtllm":
            raise Error(f'`moe_finalize_backend` is {moe_finalize_backend!r}; pass "trtllm"')
        exchange: AllReduceOptions = {"dependent_launch": bool(launch_with_pdl)}
        if use_oneshot is not None:
            exchange["algorithm"] = "lamport_one_shot" if use_oneshot else "two_shot"
        if pattern == _P.kAllReduce:
            return group.all_reduce(input, out=output, **exchange)
        if pattern not in _PATTERNS:
            raise Error(f"`pattern` is {pattern!r}, which is no `AllReduceFusionPattern`")

        residual_in = _needed("residual_in", residual_in)
        steps: Epilogue = {
            "residual_from": residual_in,
            "residual_out": residual_out,
            "gamma": _needed("rms_gamma", rms_gamma),
            "eps": rms_eps,
            "weight_bias": weight_bias,
        }
        format, stores_norm = _PATTERNS[pattern]
        is_reduction = pattern == _P.kMoEReductionARResidualRMSNorm
        is_finalize = pattern in (
            _P.kMoEFinalizeARResidualRMSNorm,
            _P.kMoEFinalizeARResidualRMSNormFP8Quant,
        )
        returns_codes = format is not None
        if format is None and (is_reduction or is_finalize) and quant_out is not None:
            format, returns_codes = "nvfp4", is_reduction and norm_out is None
        y = None
        if stores_norm:
            y = torch.empty_like(residual_in) if norm_out is None else norm_out
        to = None
        if format == "fp8_per_group":
            to = _packed_groups(residual_in, quant_out, scale_out, block_quant_group_size)
        elif format is not None:
            to = _quantizer(format, residual_in, quant_out, scale_out, scale_factor, layout_code)

        fused: AllReduceOptions = {**exchange, **steps}
        experts: AllReduceMoeOptions
        result: Tensor | Quantized
        if is_reduction:
            outputs, indices, experts = _reduced_experts(
                _needed("moe_reduction_device_num_experts", moe_reduction_device_num_experts),
                _needed("moe_reduction_scale_input", moe_reduction_scale_input),
                _needed(
                    "moe_reduction_active_experts_token_input",
                    moe_reduction_active_experts_token_input,
                ),
                _needed("moe_reduction_token_input", moe_reduction_token_input),
            )
            if output is None:
                experts = {**experts, **fused}
                result = group.all_reduce_moe(outputs, indices, out=y, quantize=to, **experts)
            else:
                # No kernel stores the bare sum beside the epilogue's results.
                experts = {**experts, **exchange}
                group.all_reduce_moe(outputs, indices, out=output, **experts)
                result = norm(output, out=y, quantize=to, **steps)
        elif is_finalize:
            indices = _needed("expanded_idx_to_permuted_idx", expanded_idx_to_permuted_idx)
            experts = {"weights": expert_scale_factor, "shared": shared_expert_output}
            experts = {**experts, **fused}
            result = group.all_reduce_moe(input, indices, out=y, quantize=to, **experts)
        else:
            result = group.all_reduce(input, out=y, quantize=to, **fused)

    if isinstance(result, Tensor):
        return result
    if format == "fp8_per_group":
        _copy_packed_scales(_needed("scales", result.scales), _needed("scale_out", scale_out))
    if y is not None and not returns_codes:
        return y
    return (
        result.codes.view(torch.uint8) if quant_out is None and format == "nvfp4" else result.codes
    )


def _needed(name: str, value: T | None) -> T:
    if value is None:
        raise Error(f"`{name}` is missing, but this pattern needs it")
    return value


def _quantizer(
    format: Format,
    like: Tensor,
    quant_out: Tensor | None,
    scale_out: Tensor | None,
    scale_factor: Tensor | float | None,
    layout_code: int | None,
) -> Quantizer:
    """The quantizer of a pattern, for values of the shape of `like`."""
    if format == "fp8":
        return Quantizer(format, decode_scale=_scale(scale_factor, like), codes=quant_out)
    scales = _needed("scale_out", scale_out)
    if format == "fp8_per_token":
        return Quantizer(format, min_scale=True, codes=quant_out, scales=scales)
    layout = layout_of("layout_code", layout_code or QuantizationSFLayout.SWIZZLED_128x4)
    scales = _block_scales(scales, layout, like, 16 if format == "nvfp4" else 32)
    scale = _scale(scale_factor, like) if format == "nvfp4" else None
    return Quantizer(format, layout, encode_scale=scale, codes=quant_out, scales=scales)


def _scale(scale_factor: Tensor | float | None, like: Tensor) -> Tensor:
    if isinstance(scale_factor, Tensor):
        return scale_factor.to(like.device, torch.float32).reshape(-1)
    return like.new_full((1,), 1.0 if scale_factor is None else scale_factor, dtype=torch.float32)


def _block_scales(scale_out: Tensor, layout: ScaleLayout, like: Tensor, block: int) -> Tensor:
    """The bytes that the scales take at the start of `scale_out`, which may have any type."""
    if not scale_out.is_contiguous():
        raise Error(f"`scale_out` has strides {list(scale_out.stride())}, but must be contiguous")
    rows, columns = math.prod(like.shape[:-1]), (like.shape[-1] + block - 1) // block
    return scale_out.view(-1).view(torch.uint8)[: math.prod(stored_shape(layout, rows, columns))]


def _packed_groups(
    like: Tensor, quant_out: Tensor | None, scale_out: Tensor | None, group_size: int | None
) -> Quantizer:
    """The quantizer whose scales are exponents, four to an `int32`, in column-major order."""
    if group_size != 128:
        raise Error(f"`block_quant_group_size` is {group_size}, but warpweld's groups have 128")
    scale_out = _needed("scale_out", scale_out)
    tokens = math.prod(like.shape[:-1])
    words, padded, _ = stored_shape("packed", tokens, (like.shape[-1] + 127) // 128)
    found = (scale_out.dtype, tuple(scale_out.shape), scale_out.stride())
    if found != (torch.int32, (tokens, words), (1, padded)):
        raise Error(f"`scale_out` must be `int32` of {[tokens, words]}, with strides {[1, padded]}")
    # The kernel also zeroes the last column's padding, which `scale_out` has no room for.
    scales = scale_out.mT.view(-1).view(torch.uint8) if padded == tokens else None
    return Quantizer(
        "fp8_per_group", "packed", eps=_LEAST_GROUP_AMAX, codes=quant_out, scales=scales
    )


def _copy_packed_scales(scales: Tensor, scale_out: Tensor) -> None:
    """Copies scales that `_packed_groups` could not have written to `scale_out` directly."""
    tokens = scale_out.shape[0]
    if tokens % 4 != 0:
        scale_out.copy_(scales.view(torch.int32)[:, :tokens, 0].mT)


def _reduced_experts(
    count: int, scales: Tensor, rows: Tensor, shared: Tensor
) -> tuple[Tensor, Tensor, AllReduceMoeOptions]:
    """Describes a sum over all experts. FlashInfer's kernel reads both tensors expert by expert."""
    tokens, hidden = shared.shape
    for name, tensor, length in (
        ("moe_reduction_scale_input", scales, count * tokens),
        ("moe_reduction_active_experts_token_input", rows, count * tokens * hidden),
    ):
        if tensor.numel() != length or not tensor.is_contiguous():
            raise Error(f"`{name}` must be contiguous, with {length} elements for {count} experts")
    indices = torch.arange(count * tokens, dtype=torch.int32, device=rows.device)
    options: AllReduceMoeOptions = {"weights": scales.view(count, tokens).mT, "shared": shared}
    return rows.view(count * tokens, hidden), indices.view(count, tokens).mT, options
