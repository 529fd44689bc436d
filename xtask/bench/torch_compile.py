"""Times torch.compile on the benchmark's quantizers. Not part of the library.

Each argument is FORMAT:LAYOUT:ROWS:COLUMNS:BUFFERS:CALLS. It prints a line with the version, and
then a line with the microseconds of each case. The method is that of src/timing.rs.
"""

import os
import subprocess
import sys
from functools import partial

import torch
from torch._inductor import config as inductor
from torch_quantize import check, given_scale, quantize
from torch_timing import microseconds

MOST_WORKERS = 10


def run(case: str, timed: bool) -> None:
    name, layout, *numbers = case.split(":")
    rows, columns, buffers, calls = map(int, numbers)
    shape, count = (rows, columns), buffers if timed else 1
    inputs = [16 * torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in range(count)]
    given = given_scale(name)
    torch.compiler.reset()
    compiled = torch.compile(partial(quantize, name, layout), fullgraph=True, dynamic=False)
    check(name, inputs[0], given, compiled(inputs[0], given)[0])
    if timed:
        print(microseconds(lambda index: compiled(inputs[index % count], given), calls), flush=True)


def compile_in_parallel(cases: list[str]) -> None:
    """Fills the compiler's cache, so that the timed run need not compile."""
    workers = min(len(cases), MOST_WORKERS, len(os.sched_getaffinity(0)))
    command = [sys.executable, __file__, "--compile"]
    children = [subprocess.Popen(command + cases[first::workers]) for first in range(workers)]
    for child in children:
        child.wait()


def main(arguments: list[str]) -> None:
    # Tuning that the workers did on a shared GPU must not be kept for the timed run.
    inductor.autotune_local_cache = False
    inductor.compile_threads = 1
    timed = arguments[:1] != ["--compile"]
    cases = arguments if timed else arguments[1:]
    if timed:
        compile_in_parallel(cases)
        print(torch.__version__.split("+")[0], flush=True)
    for case in cases:
        run(case, timed)


if __name__ == "__main__":
    main(sys.argv[1:])
