"""The provider `warpweld` of vLLM's `rms_norm` and `fused_add_rms_norm`.

vLLM requires each function to have the parameters of its own, down to their names.
"""

import torch
from torch import Tensor
from vllm import ir

import warpweld
from warpweld._limits import FLOATS, MAX_NORM_WIDTH

from . import log


def _obstacle(x: Tensor, weight: Tensor | None, variance_size: int | None) -> str | None:
    if variance_size is not None:
        return "only a part of each row enters its variance"
    if x.dtype not in FLOATS:
        return f"its input is {x.dtype}"
    if x.stride(-1) != 1 or (x.dim() > 3 and not x.is_contiguous()):
        return "the rows of its input are not dense, or lie along more than two strided axes"
    if x.shape[-1] > MAX_NORM_WIDTH:
        return f"its rows have more than {MAX_NORM_WIDTH} elements"
    if weight is not None and weight.dtype not in (x.dtype, torch.float32):
        return f"its weight is {weight.dtype} and its input {x.dtype}"
    if weight is not None and (weight.shape != x.shape[-1:] or weight.stride(0) != 1):
        return "its weight is not one dense vector for all rows"
    return None


def _residual_obstacle(x: Tensor, residual: Tensor) -> str | None:
    if residual.dtype != x.dtype or residual.shape != x.shape:
        return "its residual differs from its input in type or shape"
    if residual.stride(-1) != 1 or (residual.dim() > 2 and not residual.is_contiguous()):
        return "the rows of its residual are not dense, or not equally far apart"
    return None


def _is_served(obstacle: str | None) -> bool:
    if obstacle is not None:
        log.leaves("an RMSNorm", obstacle)
    return obstacle is None


def _supports(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    return _is_served(_obstacle(x, weight, variance_size))


def _supports_add(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> bool:
    return _is_served(_obstacle(x, weight, variance_size) or _residual_obstacle(x, x_residual))


def _gamma(x: Tensor, weight: Tensor | None) -> Tensor:
    return x.new_ones(x.shape[-1]) if weight is None else weight


def _rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    return warpweld.rms_norm(x, _gamma(x, weight), epsilon)


def _add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    total = x.new_empty(x.shape)
    gamma = _gamma(x, weight)
    return warpweld.rms_norm(x, gamma, epsilon, residual_from=x_residual, residual_out=total), total


def _add_rms_norm_in_place(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    return warpweld.rms_norm(x, _gamma(x, weight), epsilon, residual=x_residual, out=x), x_residual


ir.ops.rms_norm.register_impl("warpweld", supports_args=_supports)(_rms_norm)
ir.ops.fused_add_rms_norm.register_impl(
    "warpweld", supports_args=_supports_add, inplace=True, functional_impl=_add_rms_norm
)(_add_rms_norm_in_place)
