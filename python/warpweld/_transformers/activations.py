"""The activations. A gated one is fused with its product, so it replaces the MLP around it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.activations import ACT2CLS

from .._activation import Activation, activation
from .replacement import Replacement

# The classes' names change between releases, but those in configurations do not.
_GATED: dict[str, Activation] = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu": "geglu_erf",
    "gelu_pytorch_tanh": "geglu_tanh",
    "gelu_new": "geglu_tanh",
}
GATED = {ACT2CLS[name]: function for name, function in _GATED.items()}


class Pointwise(Replacement):
    """An activation that no product follows."""

    function: Activation

    def forward(self, input: Tensor) -> Any:
        if self.needs_gradient(input):
            return super().forward(input)
        return activation(input, self.function)


class GeluErf(Pointwise):
    function = "gelu_erf"


class GeluTanh(Pointwise):
    function = "gelu_tanh"


class ReluSquared(Pointwise):
    function = "relu_squared"


class Gated(Replacement):
    """A module that multiplies an activation of one projection by another."""

    activation_name = "act_fn"

    @classmethod
    def supports(cls, module: Any) -> bool:
        return type(getattr(module, cls.activation_name)) in GATED

    def fused_function(self, x: Tensor) -> Activation | None:
        """The kernel's function, or `None` if a hook or autograd must see the activation alone."""
        module = getattr(self, self.activation_name)
        if module._forward_hooks or module._forward_pre_hooks or self.needs_gradient(x):
            return None
        return GATED.get(type(module))


class Mlp(Gated):
    """Llama's MLP, which has a projection for the gate and one for its factor."""

    gate_proj: Callable[[Tensor], Tensor]
    up_proj: Callable[[Tensor], Tensor]
    down_proj: Callable[[Tensor], Tensor]

    def forward(self, x: Tensor) -> Any:
        function = self.fused_function(x)
        return super().forward(x) if function is None else self.project(x, function)

    def project(self, x: Tensor, function: Activation) -> Tensor:
        return self.down_proj(activation(self.gate_proj(x), function, up=self.up_proj(x)))


class FalconMlp(Mlp):
    gate_multiplier: float
    down_multiplier: float

    def project(self, x: Tensor, function: Activation) -> Tensor:
        up = self.up_proj(x)
        y = activation(self.gate_proj(x), function, up=up, gate_factor=self.gate_multiplier)
        return self.down_proj(y) * self.down_multiplier


class GraniteMlp(Gated):
    """Granite's shared MLP, whose one projection gives both halves."""

    activation_name = "activation"
    input_linear: Callable[[Tensor], Tensor]
    output_linear: Callable[[Tensor], Tensor]

    def forward(self, hidden_states: Tensor) -> Any:
        function = self.fused_function(hidden_states)
        if function is None:
            return super().forward(hidden_states)
        return self.output_linear(activation(self.input_linear(hidden_states), function))


class Experts(Gated):
    """Gated experts. transformers' grouped and batched products call this between them."""

    def _apply_gate(self, gate_up: Tensor) -> Any:
        function = self.fused_function(gate_up)
        if function is None:
            return super()._apply_gate(gate_up)  # type: ignore[misc]
        return activation(gate_up, function)
