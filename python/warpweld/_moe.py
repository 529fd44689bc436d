"""The weighted sum that ends a mixture-of-experts layer."""

from typing import overload

from torch import Tensor
from typing_extensions import Unpack

from ._epilogue import Epilogue, launch_fused
from ._keywords import check_keywords
from ._operator import Arguments, define
from ._quantized import Format, Quantized, Quantizer

_launch = define("moe_finalize")


class MoeOptions(Epilogue, total=False):
    """The keywords of a MoE finalize, beside those of the `Epilogue`."""

    weights: Tensor | None
    """The weight of each choice, `[tokens, top_k]` of any float type. The default is 1."""
    factor: float | None
    """The factor of the routed experts' sum."""
    shared: Tensor | None
    """The shared expert's output, `[tokens, hidden]`."""
    shared_gate: Tensor | None
    """What multiplies each row of `shared`: `[tokens]`."""
    shared_gate_logits: Tensor | None
    """The logits whose sigmoid is `shared_gate`."""


def finalized_shape(outputs: Tensor, indices: Tensor | None) -> tuple[int, ...]:
    """The shape `[tokens, hidden]` of the sum."""
    return *(outputs if indices is None else indices).shape[:1], *outputs.shape[-1:]


@overload
def moe_finalize(
    outputs: Tensor,
    indices: Tensor | None = None,
    *,
    out: Tensor | None = None,
    quantize: None = None,
    **options: Unpack[MoeOptions],
) -> Tensor: ...
@overload
def moe_finalize(
    outputs: Tensor,
    indices: Tensor | None = None,
    *,
    out: Tensor | None = None,
    quantize: Format | Quantizer,
    **options: Unpack[MoeOptions],
) -> Quantized: ...
def moe_finalize(
    outputs: Tensor,
    indices: Tensor | None = None,
    *,
    out: Tensor | None = None,
    quantize: Format | Quantizer | None = None,
    **options: Unpack[MoeOptions],
) -> Tensor | Quantized:
    """Sums each token's rows of the experts' `outputs`, runs the `Epilogue`, and returns `y`.

    Args:
        outputs: `[rows, hidden]` with `indices`, and otherwise `[tokens, top_k, hidden]`.
        indices: The row of `outputs` for each choice, or -1 for none: `[tokens, top_k]` of `int32`.
        out: Receives `y`.
        quantize: Returns `y` quantized. `out` still receives it unquantized.
        **options: See `MoeOptions`.
    """
    check_keywords(options, MoeOptions)
    arguments: Arguments = {**options, "outputs": outputs, "indices": indices}
    shape = finalized_shape(outputs, indices)
    return launch_fused(_launch, arguments, outputs, shape, out, quantize)
