"""The rows of the `python-call` family: each operation of ours, and the peers' calls for its work.

The shapes are those of a decode step of Nemotron-H 8B, where the host's time matters most. Each
side allocates its result, unless the peer's function only works in place.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import warpweld

TOKENS, HIDDEN, PROMPT, TOP_K = 8, 4096, 256, 4
HEADS, P, GROUPS, N = 128, 64, 8, 128
EPS = 1e-5


class Operands:
    """Seeded tensors. Each side of a row gets its own, because some calls work in place."""

    def __init__(self, device: str) -> None:
        torch.manual_seed(0)
        self.device = device

        def draw(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
            return torch.randn(shape, dtype=dtype, device=device)

        self.x, self.residual = draw(TOKENS, HIDDEN), draw(TOKENS, HIDDEN)
        self.gamma, self.beta = draw(HIDDEN), draw(HIDDEN)
        self.gamma_f32, self.beta_f32 = self.gamma.float(), self.beta.float()
        self.scale = torch.ones(1, device=device)
        self.codes = self.x.to(torch.float8_e4m3fn)
        self.fp8 = warpweld.Quantizer("fp8", decode_scale=self.scale, codes=self.codes)
        self.quantized = warpweld.Quantized("fp8", self.codes, decode_scale=self.scale)
        self.experts = draw(TOKENS, TOP_K, HIDDEN)

        channels = HEADS * P
        self.y, self.z, self.weight = draw(TOKENS, channels), draw(TOKENS, channels), draw(channels)
        self.filters, self.window = draw(channels, 4), draw(TOKENS, channels, 3)
        self.prompt = draw(1, PROMPT, channels).transpose(1, 2)

        # The operands of a scan are x, dt, A, B and C. A step takes the same for its last tokens.
        a = -draw(HEADS, dtype=torch.float32).exp()
        x, dt = draw(1, PROMPT, HEADS, P), draw(1, PROMPT, HEADS)
        b, c = draw(1, PROMPT, GROUPS, N), draw(1, PROMPT, GROUPS, N)
        self.scan, self.d, self.dt_bias = (x, dt, a, b, c), draw(HEADS), draw(HEADS)
        x, dt, b, c = (tensor[0, -TOKENS:] for tensor in (x, dt, b, c))
        self.step = (x, dt[..., None].expand_as(x), a[:, None, None].expand(-1, P, N), b, c)
        self.step_d, self.step_bias = (it[:, None].expand(-1, P) for it in (self.d, self.dt_bias))
        self.state = draw(TOKENS, HEADS, P, N, dtype=torch.float32)

    @cached_property
    def process_group(self) -> Any:
        """One rank is enough, because the host does the same work for any number."""
        if not dist.is_initialized():
            backend = "cpu:gloo,cuda:nccl" if self.device == "cuda" else "gloo"
            store = dist.HashStore()  # type: ignore[attr-defined]
            dist.init_process_group(backend, store=store, rank=0, world_size=1)
        return dist.group.WORLD

    @cached_property
    def group(self) -> Any:
        return warpweld.Group(self.process_group, TOKENS, HIDDEN, device=self.device)


Call = Callable[[Any, Operands], Any]


class Side(NamedTuple):
    """A function's full name, and how to call it so that the call returns the result to compare."""

    function: str
    call: Call


class Case(NamedTuple):
    name: str
    ours: Side
    peers: tuple[Side, ...] = ()


def case(name: str, function: str, call: Call, *peers: Side) -> Case:
    return Case(name, Side(f"warpweld.{function}", call), peers)


def drop_in(peer: Side) -> Case:
    """The peer's own call, made with the function of that name in `warpweld.compat`."""
    library, *_, name = peer.function.split(".")
    return case(f"compat.{library}.{name}", f"compat.{library}.{name}", peer.call, peer)


TRITON = "mamba_ssm.ops.triton"
RMS_NORM = Side("flashinfer.rmsnorm", lambda f, t: f(t.x, t.gamma, EPS))
ADD_RMS_NORM = Side(
    "flashinfer.fused_add_rmsnorm", lambda f, t: f(t.x, t.residual, t.gamma, EPS) or t.x
)
SWIGLU = Side("flashinfer.silu_and_mul", lambda f, t: f(t.y))
NVFP4 = Side("flashinfer.fp4_quantize", lambda f, t: f(t.x, t.scale)[0])
MXFP8 = Side("flashinfer.mxfp8_quantize", lambda f, t: f(t.x)[0])
STEP = Side(
    f"{TRITON}.selective_state_update.selective_state_update",
    lambda f, t: f(t.state, *t.step, t.step_d, dt_bias=t.step_bias, dt_softplus=True),
)
SCAN = Side(
    f"{TRITON}.ssd_combined.mamba_chunk_scan_combined",
    lambda f, t: f(*t.scan, 128, D=t.d, dt_bias=t.dt_bias, dt_softplus=True),
)
GATED_NORM = Side(
    f"{TRITON}.layernorm_gated.rmsnorm_fn",
    lambda f, t: f(t.y, t.weight, None, t.z, EPS, HEADS * P // GROUPS, False),
)
CONV_STEP = Side(
    "causal_conv1d.causal_conv1d_update", lambda f, t: f(t.y, t.window, t.filters, t.weight, "silu")
)
CONV = Side(
    "causal_conv1d.causal_conv1d_fn",
    lambda f, t: f(t.prompt, t.filters, t.weight, activation="silu"),
)
SWIZZLED = {name: warpweld.Quantizer(name, "tiles128x4") for name in ("nvfp4", "mxfp8")}

CASES = (
    case(
        "rms_norm",
        "rms_norm",
        RMS_NORM.call,
        RMS_NORM,
        Side("torch.nn.functional.rms_norm", lambda f, t: f(t.x, (HIDDEN,), t.gamma, EPS)),
    ),
    case(
        "rms_norm with a residual, in place",
        "rms_norm",
        lambda f, t: f(t.x, t.gamma, EPS, residual=t.residual, out=t.x),
        ADD_RMS_NORM,
    ),
    case(
        "rms_norm to fp8, into given codes",
        "rms_norm",
        lambda f, t: f(t.x, t.gamma, EPS, quantize=t.fp8).codes,
        Side(
            "flashinfer.norm.rmsnorm_quant",
            lambda f, t: f(t.codes, t.x, t.gamma, t.scale, EPS) or t.codes,
        ),
    ),
    case(
        "layer_norm",
        "layer_norm",
        lambda f, t: f(t.x, t.gamma, EPS, beta=t.beta),
        Side(
            "torch.nn.functional.layer_norm", lambda f, t: f(t.x, (HIDDEN,), t.gamma, t.beta, EPS)
        ),
        Side("flashinfer.norm.layernorm", lambda f, t: f(t.x, t.gamma_f32, t.beta_f32, EPS)),
    ),
    case("activation, swiglu", "activation", lambda f, t: f(t.y, "swiglu"), SWIGLU),
    case("quantize to fp8 per token", "quantize", lambda f, t: f(t.x, "fp8_per_token").codes),
    case("quantize to nvfp4", "quantize", lambda f, t: f(t.x, SWIZZLED["nvfp4"]).codes, NVFP4),
    case("quantize to mxfp8", "quantize", lambda f, t: f(t.x, SWIZZLED["mxfp8"]).codes, MXFP8),
    case("dequantize from fp8", "dequantize", lambda f, t: f(t.quantized, torch.bfloat16)),
    case("moe_finalize", "moe_finalize", lambda f, t: f(t.experts)),
    case(
        "conv1d, a step",
        "conv1d",
        lambda f, t: f(t.y, t.filters, t.weight, sequences=TOKENS, state_pool=t.window),
        CONV_STEP,
    ),
    case(
        "gated_norm",
        "gated_norm",
        lambda f, t: f(t.y, t.z, t.weight, EPS, groups=GROUPS),
        GATED_NORM,
    ),
    case(
        "decode_step",
        "decode_step",
        lambda f, t: f(*t.step, d=t.d, dt_bias=t.dt_bias, dt_softplus=True, state_pool=t.state),
        STEP,
        Side("flashinfer.mamba.selective_state_update", STEP.call),
    ),
    case("scan", "scan", lambda f, t: f(*t.scan, d=t.d, dt_bias=t.dt_bias, dt_softplus=True), SCAN),
    *map(drop_in, (RMS_NORM, ADD_RMS_NORM, SWIGLU, NVFP4, MXFP8)),
    *map(drop_in, (CONV_STEP, CONV, GATED_NORM, STEP, SCAN)),
    case(
        "all_reduce, in place",
        "Group.all_reduce",
        lambda f, t: f(t.group, t.x, out=t.x),
        Side("torch.distributed.all_reduce", lambda f, t: f(t.x, group=t.process_group) or t.x),
    ),
    case(
        "all_reduce with a residual and rms_norm",
        "Group.all_reduce",
        lambda f, t: f(t.group, t.x, residual=t.residual, gamma=t.gamma, eps=EPS),
    ),
)
