"""The activations of vLLM's compiled extension, on warpweld's kernels.

The plugin leaves activations to vLLM, so these exist only for vLLM's tests.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import warpweld

from .environment import extension

FUNCTIONS: dict[str, warpweld.Activation] = {
    "silu_and_mul": "swiglu",
    "gelu_and_mul": "geglu_erf",
    "gelu_tanh_and_mul": "geglu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu_squared": "relu_squared",
}
MASKED_FUNCTIONS: dict[str, warpweld.Activation] = {
    "silu": "swiglu",
    "gelu": "geglu_erf",
    "gelu_tanh": "geglu_tanh",
    "swigluoai": "clamped_swiglu",
    "gelu_no_mul": "gelu_erf",
    "gelu_tanh_no_mul": "gelu_tanh",
    "relu2_no_mul": "relu_squared",
}


def _plain(function: warpweld.Activation, out: Tensor, input: Tensor) -> None:
    warpweld.activation(input, function, out=out)


def _mul_and_silu(out: Tensor, input: Tensor) -> None:
    up, gate = input.chunk(2, -1)
    warpweld.activation(gate, "swiglu", up=up, out=out)


def _swigluoai(out: Tensor, input: Tensor, alpha: float = 1.702, limit: float = 7.0) -> None:
    warpweld.activation(input, "clamped_swiglu", alpha=alpha, limit=limit, out=out)


def _masked(
    out: Tensor, input: Tensor, counts: Tensor, name: str, limit: float = 0.0, alpha: float = 1.0
) -> None:
    options: warpweld.ActivationOptions = {"row_counts": counts}
    if name == "swigluoai":
        options["alpha"], options["limit"] = alpha, limit
    if input.dim() == 2:
        input, out = input[None], out[None]
    warpweld.activation(input, MASKED_FUNCTIONS[name], out=out, **options)


def register() -> None:
    """Gives the operators their kernels. PyTorch omits the last arguments at their defaults."""
    kernels: dict[str, Callable[..., None]] = {
        **{name: partial(_plain, function) for name, function in FUNCTIONS.items()},
        "mul_and_silu": _mul_and_silu,
        "swigluoai_and_mul": _swigluoai,
        "masked_moe_activation": _masked,
    }
    for name, kernel in kernels.items():
        extension.impl(name, kernel, "CUDA" if torch.cuda.is_available() else "CPU")
