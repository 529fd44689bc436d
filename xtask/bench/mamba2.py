"""Times mamba_ssm's Triton kernels.

Each argument is a case, `work:H:P:G:N:Q:calls:copies:lengths`. It prints the version, and then for
each case the microseconds of a call and the bytes that the call allocates beyond its results.
"""

import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass

import mamba_ssm
import torch
from mamba_ssm.ops.triton import ssd_combined
from mamba_ssm.ops.triton.selective_state_update import selective_state_update
from torch import Tensor
from torch_timing import microseconds

CHECKED_TOKENS = 300

Call = Callable[[int], tuple[Tensor, ...]]


@dataclass
class Layer:
    """One layer's inputs. The first two axes of an activation are the batch and the token."""

    x: Tensor
    dt: Tensor
    a: Tensor
    b: Tensor
    c: Tensor
    d: Tensor
    bias: Tensor

    def check(self, y: Tensor, tokens: int) -> None:
        """Compares the first head's first outputs with the recurrence in f64."""
        x, dt, b, c = (it[0, :tokens, 0].double().cpu() for it in (self.x, self.dt, self.b, self.c))
        a, d, bias = (float(it[0]) for it in (self.a, self.d, self.bias))
        steps = torch.nn.functional.softplus(dt + bias)
        state, expected = torch.zeros(x.shape[1], b.shape[1], dtype=torch.float64), d * x
        for token, step in enumerate(steps):
            state = (a * step).exp() * state + step * x[token].outer(b[token])
            expected[token] += state @ c[token]
        error = float((y[0, :tokens, 0].double().cpu() - expected).norm() / expected.norm())
        if not error < 0.02:
            raise SystemExit(f"mamba_ssm has a relative error of {error}")


def sample(batch: int, tokens: int, sizes: list[int]) -> Layer:
    heads, channels, groups, state_size = sizes

    def half(*shape: int) -> Tensor:
        return 2 * torch.rand(batch, tokens, *shape, dtype=torch.bfloat16, device="cuda") - 1

    a, d, bias = (torch.rand(heads, device="cuda") for _ in range(3))
    b, c = half(groups, state_size), half(groups, state_size)
    return Layer(half(heads, channels), half(heads), -a, b, c, d, bias - 3)


def sequence_ids(lengths: list[int]) -> Tensor | None:
    """Returns `seq_idx` for a packed batch, or None if all sequences have the same length."""
    if len(set(lengths)) == 1:
        return None
    return torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).int()[None].cuda()


def scan(it: Layer, chunk: int, lengths: list[int]) -> Call:
    options: dict[str, object] = {"return_final_states": True}
    if (seq_idx := sequence_ids(lengths)) is not None:
        options = {
            "seq_idx": seq_idx,
            "cu_seqlens": torch.tensor([0, *itertools.accumulate(lengths)]).int().cuda(),
            "return_varlen_states": True,
        }
    operands = (it.x, it.dt, it.a, it.b, it.c, chunk)
    return lambda _: ssd_combined.mamba_chunk_scan_combined(
        *operands, D=it.d, dt_bias=it.bias, dt_softplus=True, **options
    )


def stage(it: Layer, chunk: int, lengths: list[int]) -> Call:
    packed = {"seq_idx": sequence_ids(lengths)}
    _, _, dc, da, states, _ = ssd_combined._mamba_chunk_scan_combined_fwd(
        it.x, it.dt, it.a, it.b, it.c, chunk, dt_bias=it.bias, dt_softplus=True, **packed
    )
    cb = ssd_combined._bmm_chunk_fwd(it.c, it.b, chunk, output_dtype=torch.float32, **packed)
    operands = (cb, it.x, dc, da, it.c, states)
    return lambda _: ssd_combined._chunk_scan_fwd(*operands, D=it.d, **packed)[:1]


def decode(it: Layer, dtype: torch.dtype, copies: int) -> Call:
    x, b, c = it.x[:, 0], it.b[:, 0], it.c[:, 0]
    shape = (*x.shape, b.shape[-1])
    states = [torch.zeros(shape, dtype=dtype, device="cuda") for _ in range(copies)]
    dt, a = it.dt[:, 0, :, None].expand(x.shape), it.a[:, None, None].expand(shape[1:])
    d, bias = (vector[:, None].expand(x.shape[1:]) for vector in (it.d, it.bias))

    def call(index: int) -> tuple[Tensor]:
        state = states[index % copies]
        y = selective_state_update(state, x, dt, a, b, c, d, dt_bias=bias, dt_softplus=True)
        return (y[:, None],)

    return call


def run(case: str) -> None:
    work, *numbers, listed = case.split(":")
    *sizes, chunk, calls, copies = map(int, numbers)
    lengths = list(map(int, listed.split(",")))
    batch = len(lengths) if len(set(lengths)) == 1 else 1
    layer = sample(batch, sum(lengths) // batch, sizes)
    if work == "scan":
        call = scan(layer, chunk, lengths)
    elif work == "stage":
        call = stage(layer, chunk, lengths)
    else:
        call = decode(layer, torch.float32 if work == "decode-f32" else torch.bfloat16, copies)
    layer.check(call(0)[0], min(lengths[0], CHECKED_TOKENS))

    torch.cuda.reset_peak_memory_stats()
    results = call(0)
    intermediates = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del results
    print(microseconds(call, calls), intermediates, flush=True)


if __name__ == "__main__":
    print(mamba_ssm.__version__, flush=True)
    with torch.no_grad():
        for argument in sys.argv[1:]:
            run(argument)
