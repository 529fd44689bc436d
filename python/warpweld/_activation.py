"""The activations and the gates."""

from typing import Literal, overload

from torch import Tensor
from typing_extensions import Unpack

from ._epilogue import LaunchOptions, launch_fused
from ._keywords import check_keywords
from ._native import Error
from ._operator import Arguments, define
from ._quantized import Format, Quantized, Quantizer

Activation = Literal[
    "swiglu",
    "clamped_swiglu",
    "geglu_tanh",
    "geglu_erf",
    "sigmoid_gate",
    "gelu_tanh",
    "gelu_erf",
    "relu_squared",
]

_launch = define("activation")


class ActivationOptions(LaunchOptions, total=False):
    """The keywords of `activation`."""

    up: Tensor | None
    """The up projection as a tensor of its own. The input is then only the gate."""
    gate_factor: float | None
    """First multiplies the gate."""
    bias: Tensor | None
    """Is first added to each row, by a function that has no gate."""
    alpha: float | None
    """The slope of the sigmoid, which "clamped_swiglu" needs. It is 1.702 in gpt-oss."""
    limit: float | None
    """The bound, which "clamped_swiglu" needs. It is 7 in gpt-oss."""
    row_counts: Tensor | None
    """The number of valid rows in each entry of a batch, in `int32`."""


@overload
def activation(
    input: Tensor,
    function: Activation,
    *,
    join_heads: bool = False,
    out: Tensor | None = None,
    quantize: None = None,
    **options: Unpack[ActivationOptions],
) -> Tensor: ...
@overload
def activation(
    input: Tensor,
    function: Activation,
    *,
    join_heads: bool = False,
    out: Tensor | None = None,
    quantize: Format | Quantizer,
    **options: Unpack[ActivationOptions],
) -> Quantized: ...
def activation(
    input: Tensor,
    function: Activation,
    *,
    join_heads: bool = False,
    out: Tensor | None = None,
    quantize: Format | Quantizer | None = None,
    **options: Unpack[ActivationOptions],
) -> Tensor | Quantized:
    """Returns `function` of `input`, in one kernel.

    Args:
        input: `[..., columns]` with a dense last axis. For a gated function each row holds the gate
            and then the up projection, unless `up` is given. For "clamped_swiglu" they alternate.
        function: "gelu_tanh", "gelu_erf" and "relu_squared" have no gate, and the others have one.
        join_heads: Whether the result for `[tokens, heads, d]` is `[tokens, heads * d]`.
        out: Receives the result.
        quantize: Returns the result quantized. `out` still receives it unquantized.
        **options: See `ActivationOptions`.
    """
    check_keywords(options, ActivationOptions)
    if join_heads and (input.dim() < 3 or (out is not None and out.dim() != input.dim() - 1)):
        raise Error(
            "`join_heads` needs an `input` of `[..., heads, d]`, and one axis less in `out`"
        )
    shape = None
    if out is None or quantize is not None:
        shape = list(input.shape)
        has_gate = function not in ("gelu_tanh", "gelu_erf", "relu_squared")
        if shape and has_gate and options.get("up") is None:
            shape[-1] //= 2
        if join_heads:
            shape[-2:] = [shape[-2] * shape[-1]]
    arguments: Arguments = {**options, "input": input, "function": function}
    return launch_fused(_launch, arguments, input, shape, out, quantize)
