"""vLLM's gated delta net, with warpweld's convolution, delta rule and gated norm."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.mamba.gdn.olmo_gdn_linear_attn import (
    OlmoHybridGatedDeltaNetAttention,
)
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import (
    QwenGatedDeltaNetAttention,
    _resolve_gdn_prefill_backend,
)
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

import warpweld
from warpweld._limits import mixer_obstacle

from .recurrent import Recurrent


def _prompts(batch: GDNAttentionMetadata) -> warpweld.Sequences:
    slots = batch.prefill_state_indices
    tables: warpweld.Sequences = {
        "offsets": batch.prefill_query_start_loc,
        "slots": slots,
        "resumed": batch.prefill_has_initial_state,
    }
    if batch.checkpoint is not None:
        # These tables also have rows for the requests that decode, which come first.
        tables["checkpoint_lengths"] = batch.checkpoint.checkpoint_offsets[-len(slots) :, None]
        tables["checkpoint_slots"] = batch.checkpoint.state_indices[-len(slots) :, None]
    return tables


def _drafts(batch: GDNAttentionMetadata) -> warpweld.Sequences:
    return {
        "offsets": batch.spec_query_start_loc,
        "slots": batch.spec_state_indices_tensor,
        "num_accepted_tokens": batch.num_accepted_tokens,
    }


class WarpweldDeltaNet(Recurrent, QwenGatedDeltaNetAttention):
    """Keeps vLLM's weights and pools, and replaces what lies between its projections."""

    part, is_delta_rule = "the gated delta net", True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.runs_on_warpweld:
            # With this, vLLM's own fused kernel would take the speculative steps.
            self.enable_fused_gdn_spec_decode = False

    def _obstacle(self) -> str | None:
        backend, _ = _resolve_gdn_prefill_backend(self.vllm_config)
        if self.use_replayssm:
            return "ReplaySSM keeps its states in another form"
        # vLLM's own log suggests "triton" as the way to avoid FlashInfer's compilation.
        if backend not in ("auto", "triton"):
            return f"the configuration asks for the backend {backend}"
        if envs.VLLM_BATCH_INVARIANT:
            return "VLLM_BATCH_INVARIANT also asks for the same bits wherever a prompt is cut"
        sizes = self.head_v_dim, self.head_k_dim, self.conv_kernel_size
        return mixer_obstacle(*sizes, self.activation)

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        if not self.runs_on_warpweld:
            super()._forward_core(mixed_qkv, b, a, core_attn_out)
            return
        batch = (get_forward_context().attn_metadata or {}).get(self.prefix)
        tensors = mixed_qkv, a, b, core_attn_out
        prefill, step = warpweld.delta_rule, warpweld.delta_rule_step
        if batch is None:
            # vLLM is measuring its peak memory, and has no pools yet. This also loads the kernels.
            self._mix(prefill, {}, *tensors)
        elif batch.num_spec_decodes and batch.num_prefills:
            # The two kinds of request lie in any order, so each kind's rows are gathered.
            for call, rows, tables in (
                (prefill, batch.non_spec_token_indx, _prompts(batch)),
                (step, batch.spec_token_indx, _drafts(batch)),
            ):
                out = core_attn_out.new_empty((len(rows), *core_attn_out.shape[1:]))
                self._mix(call, tables, *(it.index_select(0, rows) for it in tensors[:3]), out)
                core_attn_out.index_copy_(0, rows, out)
        elif batch.num_spec_decodes:
            self._mix(step, _drafts(batch), *(it[: batch.num_actual_tokens] for it in tensors))
        else:
            if batch.num_prefills:
                first = batch.num_decode_tokens
                rows = slice(first, first + batch.num_prefill_tokens)
                self._mix(prefill, _prompts(batch), *(it[rows] for it in tensors))
            # A graph's padding adds requests that have no token, or tokens that have no request.
            if count := min(batch.num_decodes, batch.num_decode_tokens):
                slots = batch.non_spec_state_indices_tensor[:count]
                self._mix(
                    step, {"sequences": count, "slots": slots}, *(it[:count] for it in tensors)
                )

    def _mix(
        self, call: Callable[..., Tensor], tables: warpweld.Sequences, *tensors: Tensor
    ) -> None:
        """Runs the convolution and then `call`, on some rows of the tensors of `_forward_core`."""
        qkv, a, b, out = tensors
        drafts = self.num_spec if "num_accepted_tokens" in tables else 0
        conv_pool, pool, rings = self._pools(drafts) if tables else (None, None, None)
        tables["null_slot"], tables["state_pool"] = NULL_BLOCK_ID, conv_pool
        qkv = warpweld.conv1d(qkv, self.conv1d.weight.squeeze(1), self.conv1d.bias, **tables)
        keys = self.key_dim // self.tp_size
        q, k, v = qkv.split_with_sizes((keys, keys, self.value_dim // self.tp_size), 1)
        tables["state_pool"] = pool
        call(
            q.unflatten(1, (-1, self.head_k_dim)),
            k.unflatten(1, (-1, self.head_k_dim)),
            v.unflatten(1, (-1, self.head_v_dim)),
            a,
            b,
            out=out,
            a_log=self.A_log,
            dt_bias=self.dt_bias,
            beta_sigmoid=True,
            beta_scale=self.beta_scale,
            l2_norm=True,
            layout="v_by_k",
            state_ring=rings,
            **tables,
        )

    def _output_projection(self, core_attn_out: Tensor, z: Tensor) -> Any:
        if not self.runs_on_warpweld or self.norm.activation != "silu":
            return super()._output_projection(core_attn_out, z)
        gamma, eps = self.norm.weight.data, self.norm.eps
        y = warpweld.gated_norm(core_attn_out, z, gamma, eps, per_head=True, gate_last=True)
        output, _ = self.out_proj(y.flatten(-2))
        return output


class WarpweldOlmoDeltaNet(WarpweldDeltaNet, OlmoHybridGatedDeltaNetAttention):
    """vLLM replaces a layer by the name of its very class, so its subclass needs one of ours."""


PluggableLayer.register_oot(WarpweldDeltaNet, name="QwenGatedDeltaNetAttention")
PluggableLayer.register_oot(WarpweldOlmoDeltaNet, name="OlmoHybridGatedDeltaNetAttention")
