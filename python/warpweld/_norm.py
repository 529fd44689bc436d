"""The norms, and the whole epilogue on one GPU."""

from typing import Any, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from ._epilogue import Epilogue, EpilogueSteps, launch_fused
from ._keywords import check_keywords
from ._operator import Arguments, define
from ._quantized import Format, Quantized, Quantizer, add_quantizer

launch_norm = define("norm")
_STEPS = EpilogueSteps.__optional_keys__


def _short_norm(
    input: Tensor,
    gamma: Tensor,
    eps: float,
    out: Tensor | None,
    quantize: Format | Quantizer | None,
    options: Any,
    is_layer_norm: bool | None = None,
) -> Tensor | Quantized:
    """Runs a short form of `norm`, and may add to `options`.

    The host's time matters most in these calls, so they pass what they can by position.
    """
    for name in options or ():
        if name not in _STEPS:
            check_keywords(options, EpilogueSteps)
    if quantize is not None:
        result = add_quantizer(options, quantize, input, input.shape)
        launch_norm(options, False, (input, out, gamma, eps, is_layer_norm))
        return result
    y = torch.empty_like(input) if out is None else out
    launch_norm(options, out is None, (input, y, gamma, eps, is_layer_norm))
    return y


@overload
def norm(
    input: Tensor,
    *,
    row_counts: Tensor | None = None,
    out: Tensor | None = None,
    quantize: None = None,
    **options: Unpack[Epilogue],
) -> Tensor: ...
@overload
def norm(
    input: Tensor,
    *,
    row_counts: Tensor | None = None,
    out: Tensor | None = None,
    quantize: Format | Quantizer,
    **options: Unpack[Epilogue],
) -> Quantized: ...
def norm(
    input: Tensor,
    *,
    row_counts: Tensor | None = None,
    out: Tensor | None = None,
    quantize: Format | Quantizer | None = None,
    **options: Unpack[Epilogue],
) -> Tensor | Quantized:
    """Runs the `Epilogue` on each row of `input`, in one kernel, and returns `y`.

    Args:
        input: `[..., hidden]` of `float16`, `bfloat16` or `float32`, with a dense last axis.
        row_counts: The number of valid rows in each entry of `[entries, rows, hidden]`, in `int32`.
            The other rows are neither read nor written.
        out: Receives `y`. It may be `input` itself.
        quantize: Returns `y` quantized. `out` still receives it unquantized.
        **options: The steps, such as `bias`, `residual`, `gamma` and `eps`.
    """
    check_keywords(options, Epilogue)
    arguments: Arguments = {**options, "input": input, "row_counts": row_counts}
    return launch_fused(launch_norm, arguments, input, None, out, quantize)


@overload
def rms_norm(
    input: Tensor,
    gamma: Tensor,
    eps: float,
    *,
    out: Tensor | None = None,
    quantize: None = None,
    **options: Unpack[EpilogueSteps],
) -> Tensor: ...
@overload
def rms_norm(
    input: Tensor,
    gamma: Tensor,
    eps: float,
    *,
    out: Tensor | None = None,
    quantize: Format | Quantizer,
    **options: Unpack[EpilogueSteps],
) -> Quantized: ...
def rms_norm(
    input: Tensor,
    gamma: Tensor,
    eps: float,
    *,
    out: Tensor | None = None,
    quantize: Format | Quantizer | None = None,
    **options: Unpack[EpilogueSteps],
) -> Tensor | Quantized:
    """Returns `z / sqrt(mean(z²) + eps) * gamma`, where `z` is `input` after the other steps.

    It is a short form of `norm`. A `residual` is added, and overwritten with the sum.
    """
    return _short_norm(input, gamma, eps, out, quantize, options)


@overload
def layer_norm(
    input: Tensor,
    gamma: Tensor,
    eps: float,
    *,
    out: Tensor | None = None,
    quantize: None = None,
    **options: Unpack[EpilogueSteps],
) -> Tensor: ...
@overload
def layer_norm(
    input: Tensor,
    gamma: Tensor,
    eps: float,
    *,
    out: Tensor | None = None,
    quantize: Format | Quantizer,
    **options: Unpack[EpilogueSteps],
) -> Quantized: ...
def layer_norm(
    input: Tensor,
    gamma: Tensor,
    eps: float,
    *,
    out: Tensor | None = None,
    quantize: Format | Quantizer | None = None,
    **options: Unpack[EpilogueSteps],
) -> Tensor | Quantized:
    """Returns `(z - mean(z)) / sqrt(var(z) + eps) * gamma + beta`. It is a short form of `norm`."""
    return _short_norm(input, gamma, eps, out, quantize, options, True)
