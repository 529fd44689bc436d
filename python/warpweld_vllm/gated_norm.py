"""vLLM's `Mixer2RMSNormGated`, on warpweld's gated norm."""

from typing import Any

from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.mamba.mamba_mixer2 import Mixer2RMSNormGated

import warpweld
from warpweld._limits import MAX_GATED_NORM_WIDTH, PACK, gated_norm_takes

from . import log


class WarpweldGatedNorm(Mixer2RMSNormGated):
    """Replaces `forward` itself, because vLLM does not call `forward_cuda` under Inductor."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        obstacle = self._obstacle() if self.use_rms_norm else None
        self.runs_on_warpweld = obstacle is None
        if obstacle is None:
            log.takes("the gated norm")
        else:
            log.leaves("the gated norm", obstacle)

    def _obstacle(self) -> str | None:
        width = min(self.group_size, self.per_rank_hidden_size)
        if self.n_groups > 1 and self.n_groups % self.tp_size:
            return f"its {self.n_groups} groups do not divide among {self.tp_size} ranks"
        if not gated_norm_takes(width):
            return (
                f"a group has {width} channels on each rank, and warpweld's have a multiple of "
                f"{PACK} up to {MAX_GATED_NORM_WIDTH}"
            )
        return None

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        if not self.runs_on_warpweld:
            y: Tensor = super().forward(x, gate)
            return y
        if not self.use_rms_norm:
            return warpweld.activation(gate, "swiglu", up=x)
        gamma, eps = self.weight.data, self.variance_epsilon
        if self.n_groups >= self.tp_size:
            return warpweld.gated_norm(x, gate, gamma, eps, groups=self.n_groups // self.tp_size)
        sums = tensor_model_parallel_all_reduce(warpweld.gated_norm_sums(x, gate))
        channels = self.full_hidden_size
        return warpweld.gated_norm(x, gate, gamma, eps, take_sums=sums, summed_channels=channels)


CustomOp.register_oot(WarpweldGatedNorm, name="Mixer2RMSNormGated")
