"""vLLM's `MambaMixer2`, with warpweld's mixer up to the gated norm."""

import torch
from torch import Tensor
from vllm.config.mamba import MambaBackendEnum
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.v1.attention.backends.mamba2_attn import Mamba2AttentionMetadata
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

import warpweld
from warpweld._limits import mixer_obstacle

from .recurrent import Recurrent


class WarpweldMixer(Recurrent, MambaMixer2):
    """Keeps vLLM's weights and pools, and replaces what lies between its projections."""

    part = "the Mamba-2 mixer"

    def _obstacle(self) -> str | None:
        backends = (self.mamba_config.backend, self.mamba_config.prefill_backend)
        if self.use_replayssm or self.ssm_state_quantized:
            return "ReplaySSM keeps its states in another form"
        if MambaBackendEnum.FLASHINFER in backends:
            return "the configuration asks for FlashInfer's kernels"
        sizes = self.head_dim, self.ssm_state_size, self.conv_kernel_size
        return mixer_obstacle(*sizes, self.activation)

    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> None:
        if not self.runs_on_warpweld:
            super().conv_ssm_forward(projected_states, output)
            return
        # The gate comes first in each row, unless it has a projection of its own.
        sizes = (self.tped_conv_size, self.tped_dt_size)
        xbc, dt = projected_states[:, -sum(sizes) :].split(sizes, 1)
        batch = (get_forward_context().attn_metadata or {}).get(self.prefix)
        if batch is None:
            # vLLM is measuring its peak memory, of which the convolution's output is a part.
            torch.empty_like(xbc)
            return
        decodes = slice(batch.num_decode_tokens)
        prompts = slice(decodes.stop, decodes.stop + batch.num_prefill_tokens)
        for rows, call, tables in (
            (prompts, warpweld.mamba2_mixer, self._prompts(batch)),
            (decodes, warpweld.mamba2_mixer_step, self._decodes(batch)),
        ):
            if tables is not None:
                call(xbc[rows], dt[rows], self.conv_weights, self.A, out=output[rows], **tables)

    def _prompts(self, batch: Mamba2AttentionMetadata) -> warpweld.Mamba2MixerOptions | None:
        if not batch.num_prefills:
            return None
        options = self._options(drafts=0)
        options["offsets"], options["resumed"] = batch.query_start_loc_p, batch.has_initial_states_p
        options["slots"] = batch.state_indices_tensor_p[: batch.num_prefills]
        if batch.checkpoint_meta is not None:
            options["checkpoint_lengths"] = batch.checkpoint_meta.checkpoint_offsets[:, None]
            options["checkpoint_slots"] = batch.checkpoint_meta.state_indices[:, None]
        return options

    def _decodes(self, batch: Mamba2AttentionMetadata) -> warpweld.Mamba2MixerOptions | None:
        if not batch.num_decodes:
            return None
        slots, offsets = batch.state_indices_tensor_d, batch.query_start_loc_d
        accepted = batch.num_accepted_tokens
        options = self._options(drafts=0 if accepted is None else slots.shape[-1] - 1)
        options["offsets"], options["num_accepted_tokens"] = offsets, accepted
        # vLLM's table may have more rows than the batch.
        options["slots"] = slots[: batch.num_decode_tokens if offsets is None else len(offsets) - 1]
        return options

    def _options(self, drafts: int) -> warpweld.Mamba2MixerOptions:
        """The layer's weights and pools."""
        conv_pool, pool, rings = self._pools(drafts)
        return {
            "groups": self.n_groups // self.tp_size,
            "conv_bias": self.conv1d.bias,
            "dt_bias": self.dt_bias,
            "d": self.D,
            "conv_state_pool": conv_pool,
            "state_pool": pool,
            "state_ring": rings,
            "null_slot": NULL_BLOCK_ID,
        }


PluggableLayer.register_oot(WarpweldMixer, name="MambaMixer2")
