"""vLLM's `MambaMixer2`, with warpweld's convolution, scan and decode step."""

from typing import Any

import torch
from torch import Tensor
from vllm.config.mamba import MambaBackendEnum
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backends.mamba2_attn import Mamba2AttentionMetadata
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

import warpweld
from warpweld._limits import mixer_obstacle

from . import kernels, log


class WarpweldMixer(MambaMixer2):
    """Keeps vLLM's weights and pools, and replaces what lies between its projections."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        obstacle = self._obstacle()
        self.runs_on_warpweld = obstacle is None
        if obstacle is None:
            log.takes("the Mamba-2 mixer")
        else:
            log.leaves("the Mamba-2 mixer", obstacle)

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
        y = output.unflatten(1, (-1, self.head_dim))
        decodes = slice(batch.num_decode_tokens)
        prompts = slice(decodes.stop, decodes.stop + batch.num_prefill_tokens)
        if batch.num_prefills:
            self._prefill(batch, xbc[prompts], dt[prompts], y[prompts])
        if batch.num_decodes:
            self._decode(batch, xbc[decodes], dt[decodes], y[decodes])

    def _prefill(self, batch: Mamba2AttentionMetadata, xbc: Tensor, dt: Tensor, y: Tensor) -> None:
        conv_pool, ssm_pool = self._pools()
        tables: warpweld.Sequences = {}
        if batch.checkpoint_meta is not None:
            tables["checkpoint_lengths"] = batch.checkpoint_meta.checkpoint_offsets[:, None]
            tables["checkpoint_slots"] = batch.checkpoint_meta.state_indices[:, None]
        xbc = kernels.causal_conv1d_fn(
            xbc.T,
            self.conv_weights,
            self.conv1d.bias,
            conv_pool,
            batch.query_start_loc_p,
            batch.state_indices_tensor_p,
            batch.has_initial_states_p,
            self.activation,
            **tables,
        ).T
        x, b, c = self._split(xbc)
        tables["state_pool"], tables["resumed"] = ssm_pool, batch.has_initial_states_p
        tables["slots"], tables["null_slot"] = batch.state_indices_tensor_p, NULL_BLOCK_ID
        kernels.mamba_chunk_scan_combined_varlen(
            x,
            dt,
            self.A,
            b,
            c,
            cu_seqlens=batch.query_start_loc_p,
            out=y,
            D=self.D,
            dt_bias=self.dt_bias,
            dt_softplus=True,
            **tables,
        )

    def _decode(self, batch: Mamba2AttentionMetadata, xbc: Tensor, dt: Tensor, y: Tensor) -> None:
        conv_pool, ssm_pool = self._pools()
        slots = batch.state_indices_tensor_d
        kernels.causal_conv1d_update(
            xbc,
            conv_pool,
            self.conv_weights,
            self.conv1d.bias,
            self.activation,
            slots,
            batch.num_accepted_tokens,
            batch.query_start_loc_d,
            max_query_len=slots.shape[-1],
        )
        x, b, c = self._split(xbc)
        kernels.selective_state_update(
            ssm_pool,
            x,
            dt,
            self.A,
            b,
            c,
            self.D,
            self.dt_bias,
            out=y,
            state_batch_indices=slots,
            dt_softplus=True,
            num_accepted_tokens=batch.num_accepted_tokens,
            cu_seqlens=batch.query_start_loc_d,
        )

    def _pools(self) -> tuple[Tensor, Tensor]:
        conv_pool, ssm_pool = self.kv_cache
        return conv_pool if is_conv_state_dim_first() else conv_pool.mT, ssm_pool

    def _split(self, xbc: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, b, c = self.split_hidden_states_B_C_fn(xbc)
        heads, groups = (-1, self.head_dim), (-1, self.ssm_state_size)
        return x.unflatten(1, heads), b.unflatten(1, groups), c.unflatten(1, groups)


PluggableLayer.register_oot(WarpweldMixer, name="MambaMixer2")
