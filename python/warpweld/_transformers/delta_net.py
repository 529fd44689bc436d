"""The gated delta net, on transformers' own cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._delta import DeltaRuleOptions, delta_rule, delta_rule_step
from .._limits import delta_ring_obstacle
from .._native import Error
from ..compat._seq_idx import divide
from .deferred import start_deferring, state_and_ring
from .recurrent import Recurrent

Projection = Callable[[Tensor], Tensor]


def _labels(offsets: Tensor, shape: torch.Size) -> Tensor:
    """Returns the `seq_idx` of the sequences that `offsets` bound."""
    tokens = torch.arange(shape.numel(), dtype=offsets.dtype, device=offsets.device)
    return torch.bucketize(tokens, offsets[1:], right=True).view(shape)


class DeltaNet(Recurrent):
    """The layer of Qwen3.5. Its projections and its norm stay modules."""

    in_proj_qkv: Projection
    in_proj_z: Projection
    in_proj_a: Projection
    in_proj_b: Projection
    out_proj: Projection
    norm: Callable[[Tensor, Tensor], Tensor]
    num_k_heads: int
    num_v_heads: int
    head_k_dim: int
    head_v_dim: int
    key_dim: int
    value_dim: int
    state_axes = "head_v_dim", "head_k_dim"

    def mix(
        self,
        hidden_states: Tensor,
        layer: Any,
        resumes: bool,
        *,
        seq_idx: Tensor | None = None,
        cu_seq_lens_q: Tensor | None = None,
        **_attention_options: object,
    ) -> Tensor:
        qkv, z, a, b = self.project(hidden_states)
        if seq_idx is None and cu_seq_lens_q is not None:
            seq_idx = _labels(cu_seq_lens_q, qkv.shape[:2])
        options: DeltaRuleOptions = {
            "a_log": self.A_log,
            "dt_bias": self.dt_bias,
            "beta_sigmoid": True,
            "beta_scale": self.beta_scale(),
            "l2_norm": True,
            "layout": "k_by_v",
        }
        if resumes and qkv.shape[1] == 1 and seq_idx is None and not layer.record_past:
            qkv = self.convolve_step(qkv, layer)
            options["state_pool"], options["state_ring"] = state_and_ring(layer, qkv.dtype)
            o = delta_rule_step(*self.split(qkv), a, b, **options)
        else:
            qkv = self.convolve(qkv, layer, resumes, seq_idx)
            if resumes:
                options["initial_states"] = layer.recurrent_states[0].float().contiguous()
            states = [] if layer is None else self.new_states(options, qkv, layer)
            if seq_idx is not None:
                if len(states) > 1:
                    raise Error("packed prompts cannot go with a cache that records the past")
                divide(options, seq_idx, cu_seq_lens_q, layer is not None)
            q, k, v = (it.flatten(0, 1) for it in self.split(qkv))
            options["sequences"] = qkv.shape[0] if seq_idx is None else None
            o = delta_rule(q, k, v, a.flatten(0, 1), b.flatten(0, 1), **options)
            if layer is not None:
                layer.update_recurrent_state(states if len(states) > 1 else states[0])
                if delta_ring_obstacle(states[0].shape[2:], qkv.dtype, torch.float32) is None:
                    start_deferring(layer, qkv.dtype, self.num_k_heads, is_delta_rule=True)
        norm, out_proj = self.ending()
        y = norm(o.view(-1, self.head_v_dim), z.reshape(-1, self.head_v_dim))
        return out_proj(y.view(*qkv.shape[:2], self.value_dim))

    def new_states(self, options: DeltaRuleOptions, qkv: Tensor, layer: Any) -> list[Tensor]:
        """Makes a call save its last state, and for assisted decoding those of its last tokens."""
        batch, length, _ = qkv.shape
        kept = getattr(layer, "recurrent_states_to_keep", 0) if layer.record_past else 0
        kept = min(kept, length - 1)
        shape = kept + 1, batch, self.num_v_heads, self.head_k_dim, self.head_v_dim
        states = qkv.new_empty(size=shape, dtype=torch.float32)
        options["last_states"] = states[kept]
        if kept:
            slots = torch.arange(kept * batch, dtype=torch.int32, device=qkv.device)
            slots = slots.view(kept, batch).T.contiguous()
            options["checkpoint_states"] = states[:kept].flatten(0, 1)
            options["checkpoint_slots"] = slots
            options["checkpoint_lengths"] = slots // batch + (length - kept)
        return list(states)

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        batch, length, _ = qkv.shape
        q, k, v = qkv.split_with_sizes((self.key_dim, self.key_dim, self.value_dim), 2)
        keys = batch, length, self.num_k_heads, self.head_k_dim
        return q.view(keys), k.view(keys), v.view(batch, length, self.num_v_heads, self.head_v_dim)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns the convolution's input, the norm's gate, and the inputs of decay and beta."""
        return self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_a(x), self.in_proj_b(x)

    def beta_scale(self) -> float:
        return 1.0

    def ending(self) -> tuple[Callable[[Tensor, Tensor], Tensor], Projection]:
        """The gated norm and the output projection."""
        return self.norm, self.out_proj


class InterleavedDeltaNet(DeltaNet):
    """The layer of Qwen3-Next, whose projections keep each key head's channels together."""

    in_proj_qkvz: Projection
    in_proj_ba: Projection
    fix_query_key_value_ordering: Callable[[Tensor, Tensor], tuple[Tensor, ...]]

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        *qkv, z, b, a = self.fix_query_key_value_ordering(self.in_proj_qkvz(x), self.in_proj_ba(x))
        return torch.cat([it.flatten(2) for it in qkv], 2), z, a, b


class OlmoDeltaNet(DeltaNet):
    """The layer of OLMo Hybrid, which has a projection for each operand, and a beta of up to 2."""

    q_proj: Projection
    k_proj: Projection
    v_proj: Projection
    g_proj: Projection
    a_proj: Projection
    b_proj: Projection
    o_proj: Projection
    o_norm: Callable[[Tensor, Tensor], Tensor]
    allow_neg_eigval: bool

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        qkv = torch.cat([self.q_proj(x), self.k_proj(x), self.v_proj(x)], 2)
        return qkv, self.g_proj(x), self.a_proj(x), self.b_proj(x)

    def beta_scale(self) -> float:
        return 2.0 if self.allow_neg_eigval else 1.0

    def ending(self) -> tuple[Callable[[Tensor, Tensor], Tensor], Projection]:
        return self.o_norm, self.o_proj
