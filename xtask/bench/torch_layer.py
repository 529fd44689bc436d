"""Times torch.compile on the benchmark's norms and activations. Not part of the library.

Usage: torch_layer.py SECONDS CASE...

A case is OPERATION:FORMAT:LAYOUT:ROWS:HEADS:COLUMNS:STRIDE:BUFFERS:CALLS. It prints a line with the
version, and then a line for each case: its microseconds, or why it has none.

Compiling takes far longer than timing, so a worker on each core compiles its share of the cases. A
lock gives the GPU to one worker at a time, from a kernel's tuning to the end of its timing.
"""

import contextlib
import fcntl
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import torch
from torch import Tensor
from torch._inductor import config as inductor
from torch.nn import functional
from torch_quantize import check, given_scale, quantize
from torch_timing import microseconds

MOST_WORKERS = 15
CHECKED_ROWS = 4
EPS = 1e-6


@dataclass
class Case:
    operation: str
    format: str
    layout: str
    rows: int
    heads: int
    columns: int
    stride: int
    buffers: int
    calls: int

    @staticmethod
    def parse(text: str) -> "Case":
        operation, name, layout, *numbers = text.split(":")
        return Case(operation, name, layout, *map(int, numbers))


def rms_norm(x: Tensor, weight: Tensor, weight_bias: float = 0.0) -> Tensor:
    wide = x.float()
    inverse = torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)
    return (wide * inverse * (weight_bias + weight.float())).to(x.dtype)


def clamped_swiglu(x: Tensor) -> Tensor:
    gate, up = x[:, 0::2].clamp(max=7), x[:, 1::2].clamp(-7, 7)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def plain(case: Case, x: Tensor, residual: Tensor, gamma: Tensor, beta: Tensor) -> list[Tensor]:
    """Returns the result in bf16, and then the new residual if there is one."""
    width = case.columns
    match case.operation:
        case "rms":
            return [rms_norm(x, gamma)]
        case "add-rms":
            total = x + residual
            return [rms_norm(total, gamma), total]
        case "gemma":
            return [rms_norm(x, gamma, 1.0)]
        case "sandwich":
            total = rms_norm(x, beta, 1.0) + residual
            return [rms_norm(total, gamma, 1.0), total]
        case "layer-norm":
            return [functional.layer_norm(x, (width,), gamma, beta, EPS)]
        case "head-norm":
            heads = x[:, : case.heads * width].unflatten(1, (case.heads, width))
            return [rms_norm(heads, gamma).flatten(0, 1)]
        case "swiglu":
            return [functional.silu(x[:, :width]) * x[:, width:]]
        case "clamped-swiglu":
            return [clamped_swiglu(x)]
        case "gelu-tanh":
            return [functional.gelu(x, approximate="tanh")]
        case "gelu-erf":
            return [functional.gelu(x)]
        case "geglu":
            return [functional.gelu(x[:, :width], approximate="tanh") * x[:, width:]]
        case "relu2":
            return [functional.relu(x).square()]
        case "sigmoid-gate":
            return [torch.sigmoid(x[:, :width]) * x[:, width:]]
    raise ValueError(f"there is no operation {case.operation}")


def whole(case: Case, given: Tensor, *operands: Tensor) -> list[Tensor | None]:
    y, *residual = plain(case, *operands)
    outputs = [y] if case.format == "bf16" else quantize(case.format, case.layout, y, given)
    return [*outputs, *residual]


class Worker:
    def __init__(self, lock: IO[str], cases: list[Case]) -> None:
        self.lock = lock
        # Creating the context takes seconds, and runs nothing that could disturb a timing.
        torch.empty(1, device="cuda")
        self.take_gpu()
        most = max(case.rows * case.stride for case in cases)
        random = partial(torch.randn, most, dtype=torch.bfloat16, device="cuda")
        self.sets = [(random(), random()) for _ in range(max(case.buffers for case in cases))]
        self.gamma, self.beta = (random()[: 1 << 16].clone() for _ in range(2))
        self.given = given_scale("nvfp4")
        torch.cuda.synchronize()

    def take_gpu(self) -> None:
        fcntl.flock(self.lock, fcntl.LOCK_EX)

    def backend(self, graph: torch.fx.GraphModule, examples: list[Tensor]) -> Callable[..., object]:
        """torch.compile's default backend, whose result waits for the GPU before it runs."""
        compiled = torch._inductor.compile(graph, [*examples])

        def run(*tensors: Tensor) -> object:
            self.take_gpu()
            return compiled(*tensors)

        return run

    def operands(self, case: Case, index: int) -> list[Tensor]:
        size, shape = case.rows * case.stride, (case.rows, case.stride)
        matrices = [pool[:size].view(shape) for pool in self.sets[index]]
        vectors = [pool[: case.columns] for pool in (self.gamma, self.beta)]
        return [tensor.detach() for tensor in matrices + vectors]

    def measure(self, case: Case) -> float:
        fcntl.flock(self.lock, fcntl.LOCK_UN)
        sets = [self.operands(case, index) for index in range(case.buffers)]
        torch.compiler.reset()
        compiled = torch.compile(
            partial(whole, case), backend=self.backend, fullgraph=True, dynamic=False
        )
        x, residual, *weights = sets[0]
        found = compiled(self.given, *sets[0])[0]
        assert found is not None
        expected = plain(case, x[:CHECKED_ROWS], residual[:CHECKED_ROWS], *weights)[0]
        if case.format == "bf16":
            torch.testing.assert_close(found[: len(expected)], expected, rtol=0.05, atol=0.1)
        else:
            check(case.format, expected, self.given, found)
        return microseconds(lambda at: compiled(self.given, *sets[at % len(sets)]), case.calls)


def work(lock: str, texts: list[str]) -> None:
    inductor.compile_threads = 1
    cases = [Case.parse(text) for text in texts]
    with open(lock, "w") as file, torch.no_grad():
        worker = Worker(file, cases)
        for text, case in zip(texts, cases, strict=True):
            try:
                outcome = str(worker.measure(case))
            except Exception as error:
                outcome = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            print(text, outcome, flush=True)


def main(seconds: float, cases: list[str]) -> None:
    deadline = time.monotonic() + seconds
    # One core is left for the worker that is timing.
    count = min(len(cases), MOST_WORKERS, max(1, len(os.sched_getaffinity(0)) - 1))
    # If time runs out, it is the large cases that can do without: their floor says more.
    in_order = sorted(cases, key=lambda case: Case.parse(case).rows)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--work", f"{folder}/lock"]
        results = Path(folder, "results")
        with results.open("a") as file:
            shares = (in_order[first::count] for first in range(count))
            workers = [subprocess.Popen(command + share, stdout=file) for share in shares]
        for worker in workers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.wait(max(0.0, deadline - time.monotonic()))
            worker.kill()
            worker.wait()
        outcomes = dict(line.partition(" ")[::2] for line in results.read_text().splitlines())
    print(torch.__version__.split("+")[0])
    for case in cases:
        print(outcomes.get(case, "its worker died or ran out of time"))


if __name__ == "__main__":
    if sys.argv[1] == "--work":
        work(sys.argv[2], sys.argv[3:])
    else:
        main(float(sys.argv[1]), sys.argv[2:])
