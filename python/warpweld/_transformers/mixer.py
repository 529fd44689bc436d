"""The Mamba-2 mixer, on transformers' own cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._activation import activation
from .._mamba2 import decode_step
from .._mamba2_mixer import Mamba2MixerOptions, mamba2_mixer, mamba2_mixer_step
from .._native import Error
from ..compat.mamba_ssm import mamba_chunk_scan_combined
from .deferred import start_deferring, state_and_ring
from .norms import GatedNorm
from .recurrent import Recurrent, masked


class Mixer(Recurrent):
    """The mixer of Mamba2, Nemotron-H and Granite 4 H. Its projections stay modules."""

    in_proj: Callable[[Tensor], Tensor]
    out_proj: Callable[[Tensor], Tensor]
    norm: Callable[[Tensor, Tensor], Tensor]
    D: Tensor
    time_step_limit: tuple[float, float]
    intermediate_size: int
    conv_dim: int
    chunk_size: int
    num_heads: int
    head_dim: int
    n_groups: int
    ssm_state_size: int
    state_axes = "head_dim", "ssm_state_size"

    def mix(
        self,
        hidden_states: Tensor,
        layer: Any,
        resumes: bool,
        *,
        attention_mask: Tensor | None,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        **_attention_options: object,
    ) -> Tensor:
        if cu_seqlens is not None and seq_idx is None:
            raise Error("`cu_seqlens` alone does not keep sequences apart; pass `seq_idx` too")
        z, xbc, dt = self.project(hidden_states).split_with_sizes(
            (self.intermediate_size, self.conv_dim, self.num_heads), 2
        )
        records = layer is not None and layer.record_past
        steps = resumes and seq_idx is None and z.shape[1] == 1 and not records
        if attention_mask is None and seq_idx is None and not records:
            y = self.mix_in_one_call(z, xbc, dt, layer, resumes)
        elif steps:
            # transformers masks the convolution's output, so that must be a call of its own.
            x, b, c = self.split(masked(self.convolve_step(xbc, layer), attention_mask))
            y = self.gate(self.step(x, dt, b, c, *state_and_ring(layer, x.dtype)).flatten(2), z)
        else:
            xbc = self.convolve(xbc, layer, resumes, seq_idx)
            x, b, c = self.split(masked(xbc, attention_mask))
            y = self.gate(self.scan(x, dt, b, c, layer, resumes, seq_idx).flatten(2), z)
        if layer is not None and not steps:
            start_deferring(layer, z.dtype, self.n_groups)
        return self.out_proj(y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype))

    def mix_in_one_call(
        self, z: Tensor, xbc: Tensor, dt: Tensor, layer: Any, resumes: bool
    ) -> Tensor:
        conv, ending = self.conv1d, self.fused_gate(z)
        operands = xbc, dt, conv.weight.squeeze(1), self.decay_rates()
        options: Mamba2MixerOptions = {
            "groups": self.n_groups,
            "conv_bias": conv.bias,
            "dt_bias": self.dt_bias,
            "d": self.D,
        }
        options.update(ending)
        y = z.new_empty(size=z.shape)
        if resumes and z.shape[1] == 1:
            options["conv_state_pool"] = self.count_step(layer)
            options["state_pool"], options["state_ring"] = state_and_ring(layer, z.dtype)
            mamba2_mixer_step(*operands, out=y, **options)
        else:
            lowest, highest = self.time_step_limit
            options["dt_limits"] = max(lowest, 0.0), highest
            options["conv_initial_states"] = self.cache_inputs(xbc, layer, resumes)
            if resumes:
                options["initial_states"] = layer.recurrent_states[0].float().contiguous()
            if layer is not None:
                shape = len(z), self.num_heads, self.head_dim, self.ssm_state_size
                options["last_states"] = z.new_empty(shape, dtype=torch.float32)
            mamba2_mixer(*operands, out=y, **options)
            if layer is not None:
                layer.update_recurrent_state(options["last_states"])
        return y if ending else self.gate(y, z)

    def fused_gate(self, z: Tensor) -> Mamba2MixerOptions:
        """The options that make the mixer's call do the work of `gate`, or none if it must not."""
        norm = self.norm
        if not isinstance(norm, GatedNorm) or norm.is_watched():
            return {}
        (groups, gate_last), gamma, eps = norm.grouping(), norm.weight, norm.variance_epsilon
        return {"z": z, "gamma": gamma, "eps": eps, "norm_groups": groups, "gate_last": gate_last}

    def project(self, hidden_states: Tensor) -> Tensor:
        return self.in_proj(hidden_states)

    def gate(self, y: Tensor, z: Tensor) -> Tensor:
        return self.norm(y, z)

    def split(self, xbc: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        batch, length, _ = xbc.shape
        groups, size = self.n_groups, self.ssm_state_size
        x, b, c = xbc.split_with_sizes((self.intermediate_size, groups * size, groups * size), 2)
        return (
            x.view(batch, length, self.num_heads, self.head_dim),
            b.view(batch, length, groups, size),
            c.view(batch, length, groups, size),
        )

    def decay_rates(self) -> Tensor:
        # This is not kept between calls, because a write to `A_log.data` would leave it stale.
        return -self.A_log.float().exp()

    def step(
        self, x: Tensor, dt: Tensor, b: Tensor, c: Tensor, state: Tensor, ring: Tensor | None = None
    ) -> Tensor:
        """Like transformers' step, this does not apply `time_step_limit`."""
        a, d, bias = self.decay_rates(), self.D, self.dt_bias
        return decode_step(
            x, dt, a, b, c, d=d, dt_bias=bias, dt_softplus=True, state_pool=state, state_ring=ring
        )

    def scan(
        self,
        x: Tensor,
        dt: Tensor,
        b: Tensor,
        c: Tensor,
        layer: Any,
        resumes: bool,
        seq_idx: Tensor | None,
    ) -> Tensor:
        """Scans a prompt. For assisted decoding, it also saves the states after its last tokens."""
        length, stepped = x.shape[1], 0
        if layer is not None and layer.record_past:
            kept = getattr(layer, "recurrent_states_to_keep", 0)
            stepped = 1 if resumes and length == 1 else min(kept, length)
        if stepped and seq_idx is not None:
            raise Error("`seq_idx` cannot go with a cache that records the past; leave one out")
        scanned = length - stepped
        y, state = mamba_chunk_scan_combined(
            x[:, :scanned],
            dt[:, :scanned],
            self.decay_rates(),
            b[:, :scanned],
            c[:, :scanned],
            self.chunk_size,
            D=self.D,
            dt_bias=self.dt_bias,
            initial_states=layer.recurrent_states[0] if resumes else None,
            seq_idx=seq_idx,
            dt_softplus=True,
            dt_limit=self.time_step_limit,
            return_final_states=True,
        )
        outputs, states = [y], [state] if scanned else []
        for token in range(scanned, length):
            one, state = slice(token, token + 1), state.clone()
            outputs.append(self.step(x[:, one], dt[:, one], b[:, one], c[:, one], state))
            states.append(state)
        if layer is not None:
            layer.update_recurrent_state(states if len(states) > 1 else state)
        return torch.cat(outputs, 1) if stepped else y


class FalconMixer(Mixer):
    """Falcon-H1's mixer, which scales its projection and may have no norm."""

    ssm_in_multiplier: float
    mup_vector: Tensor
    mamba_rms_norm: bool

    def project(self, hidden_states: Tensor) -> Tensor:
        projected = self.in_proj(hidden_states * self.ssm_in_multiplier)
        return (projected * self.mup_vector).to(projected.dtype)

    def gate(self, y: Tensor, z: Tensor) -> Tensor:
        return self.norm(y, z) if self.mamba_rms_norm else activation(z, "swiglu", up=y)

    def fused_gate(self, z: Tensor) -> Mamba2MixerOptions:
        return super().fused_gate(z) if self.mamba_rms_norm else {"z": z}
