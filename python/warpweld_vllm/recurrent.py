"""What the recurrent layers share: the choice of who runs them, and their pools."""

from abc import abstractmethod
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from . import log, pages


class Recurrent(MambaBase):
    """A mixin that goes before vLLM's class of a Mamba-2 mixer or of a gated delta net."""

    part: str
    """The layer's name in the log."""
    is_delta_rule = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        obstacle, self.engine_config = self._obstacle(), get_current_vllm_config()
        self.runs_on_warpweld = obstacle is None
        if obstacle is not None:
            log.leaves(self.part, obstacle)
            return
        log.takes(self.part)
        plain = super().get_state_shape()
        self.state_size = plain[1][-1]
        if reason := pages.ring_obstacle(self.engine_config, plain, self.is_delta_rule):
            log.writes_states(self.part, reason)

    @abstractmethod
    def _obstacle(self) -> str | None:
        """Why vLLM's own code must run this layer, or `None` if ours can."""

    def get_state_shape(self) -> pages.Shapes:
        shapes: pages.Shapes = super().get_state_shape()
        if not self.runs_on_warpweld:
            return shapes
        return pages.with_ring(self.engine_config, shapes, self.is_delta_rule)

    def _pools(self, drafts: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """The convolution's pool with a column for each draft, the recurrence's, and any rings."""
        conv_pool, states = self.kv_cache
        conv_pool = conv_pool if is_conv_state_dim_first() else conv_pool.mT
        columns = self.conv_kernel_size - 1 + drafts
        return conv_pool[..., :columns], *pages.divide(states, self.state_size)
