"""The keywords and the results that the fused operations share."""

from collections.abc import Sequence
from typing import TypedDict

import torch
from torch import Tensor

from ._operator import Arguments, Launch
from ._quantized import Format, Quantized, Quantizer, add_quantizer


class LaunchOptions(TypedDict, total=False):
    """The keywords of every operation."""

    dependent_launch: bool
    """Whether to use programmatic dependent launch (PDL) where the GPU has it, as by default."""


class EpilogueSteps(LaunchOptions, total=False):
    """The keywords of the epilogue, but for those of its norm. `Epilogue` has the arithmetic."""

    bias: Tensor | None
    sandwich_gamma: Tensor | None
    sandwich_eps: float | None
    branch: Tensor | None
    own_factor: float | None
    branch_factor: float | None
    scale: float | None
    residual: Tensor | None
    """Is added, and then overwritten with `z`."""
    residual_from: Tensor | None
    """Is added, and left as it is."""
    residual_out: Tensor | None
    """Receives `z`, with `residual_from` or with no residual."""
    weight_bias: float | None
    """Is added to `gamma` and `sandwich_gamma` in `float32`. Gemma's is 1."""
    beta: Tensor | None


class Epilogue(EpilogueSteps, total=False):
    """What a fused operation does to its values `s`. Every step is optional.

        s = s + bias
        s = rms_norm(s, sandwich_gamma, sandwich_eps)
        s = s * own_factor + branch * branch_factor
        z = s * scale + residual
        y = norm(z, gamma, eps) + beta

    Tensors have the type of `s`, except that the vectors and the residuals may be `float32`.
    """

    gamma: Tensor | None
    eps: float | None
    layer_norm: bool
    """Whether the norm is LayerNorm. The default is RMSNorm."""


def launch_fused(
    launch: Launch,
    arguments: Arguments,
    like: Tensor,
    shape: Sequence[int] | None,
    out: Tensor | None,
    quantize: Format | Quantizer | None,
) -> Tensor | Quantized:
    """Allocates an operation's result, launches it, and returns the result.

    The values have the type and device of `like`, and also its shape if `shape` is `None`. With
    `quantize` the result is quantized, and the values themselves are stored only if `out` is given.
    """
    if quantize is not None:
        result = add_quantizer(arguments, quantize, like, like.shape if shape is None else shape)
        if out is not None:
            arguments["out"] = out
        launch(arguments)
        return result
    is_new = out is None
    if out is None:
        # PyTorch parses a shape faster as a keyword.
        out = torch.empty_like(like) if shape is None else like.new_empty(size=shape)
    arguments["out"] = out
    launch(arguments, is_new)
    return out
