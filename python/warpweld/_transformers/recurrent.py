"""What the recurrent layers share: a convolution whose inputs lie in transformers' own cache."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers.integrations.accelerate import force_accelerate_hooks

from .._limits import mixer_obstacle
from .._mixer import conv1d
from ..compat.causal_conv1d import causal_conv1d_fn
from .replacement import Replacement


def masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask[..., None].to(x.dtype)


class Recurrent(Replacement):
    """A Mamba-2 mixer or a gated delta net."""

    mix: Callable[..., Tensor]
    """Runs our kernels on the masked input, the cache's layer, and whether that has a state."""
    state_axes: tuple[str, str]
    """The attributes that hold the sizes of a head's values and of its keys."""
    conv1d: nn.Conv1d
    conv_kernel_size: int
    A_log: Tensor
    dt_bias: Tensor
    layer_idx: int

    @classmethod
    def supports(cls, module: Any) -> bool:
        values, keys = (getattr(module, name) for name in cls.state_axes)
        return mixer_obstacle(values, keys, module.conv_kernel_size, module.activation) is None

    # The convolution's weights are used without a call of its module, and may have been offloaded.
    @force_accelerate_hooks("conv1d")  # type: ignore[untyped-decorator]
    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.needs_gradient(hidden_states):
            return super().forward(hidden_states, *args, **kwargs)
        return self.infer(hidden_states, *args, **kwargs)

    def infer(
        self,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        *,
        cache_params: Any = None,
        **options: object,
    ) -> Tensor:
        """Takes the original's arguments. `cache_params` is the older name of `cache`."""
        cache = cache_params if cache is None else cache
        layer: Any = None if cache is None else cache.layers[self.layer_idx]
        resumes = layer is not None and layer.has_previous_state[0]
        x = masked(hidden_states, attention_mask)
        return self.mix(x, layer, resumes, attention_mask=attention_mask, **options)

    def convolve_step(self, x: Tensor, layer: Any) -> Tensor:
        conv = self.conv1d
        return conv1d(x, conv.weight.squeeze(1), conv.bias, state_pool=self.count_step(layer))

    def convolve(self, x: Tensor, layer: Any, resumes: bool, seq_idx: Tensor | None) -> Tensor:
        weight, earlier = self.conv1d.weight.squeeze(1), self.cache_inputs(x, layer, resumes)
        out = causal_conv1d_fn(x.mT, weight, self.conv1d.bias, seq_idx, earlier, activation="silu")
        assert isinstance(out, Tensor)
        return out.mT

    def count_step(self, layer: Any) -> Tensor:
        """Tells the cache of one more token, and returns the convolution's states to update."""
        # Only later releases count the tokens in this cache.
        if hasattr(layer, "increase_count"):
            layer.increase_count(0)
        # The cache keeps one input more than the filter reaches, and nothing reads that one.
        states: Tensor = layer.conv_states[0][..., 1:]
        return states

    def cache_inputs(self, x: Tensor, layer: Any, resumes: bool) -> Tensor | None:
        """Gives the cache a prompt's inputs, and returns the W - 1 that came before them."""
        if layer is None:
            return None
        width = self.conv_kernel_size
        inputs = layer.update_conv_state(x.mT, conv_kernel_size=width)
        # A cache that records the past holds any number of inputs.
        count = inputs.shape[2] - x.shape[1]
        return nn.functional.pad(inputs[..., :count], (width - 1 - count, 0)) if resumes else None
