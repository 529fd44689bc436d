"""Times torch.compile on the benchmark's quantizers. Not part of the library.

Each argument is FORMAT:LAYOUT:ROWS:COLUMNS:BUFFERS:CALLS. It prints a line with the version, and
then a line with the microseconds of each case. The method is that of src/timing.rs.
"""

import os
import subprocess
import sys
from functools import partial

import torch
from torch import Tensor
from torch._inductor import config as inductor
from torch_timing import microseconds

MOST_WORKERS = 10
MULTIPLIER = 2.0
GLOBAL_SCALE = 16.0
FP8 = torch.float8_e4m3fn
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
BLOCKS = {
    "fp8-group": (1, 128),
    "fp8-block": (128, 128),
    "nvfp4": (1, 16),
    "mxfp4": (1, 32),
    "mxfp8": (1, 32),
}


def largest(name: str) -> float:
    return 127.0 if "int8" in name else 6.0 if "fp4" in name else 448.0


def encode(name: str, scaled: Tensor) -> Tensor:
    if "int8" in name:
        return scaled.round().clamp(-128, 127).to(torch.int8)
    if "fp4" not in name:
        return scaled.clamp(-448, 448).to(FP8)
    size = scaled.abs().clamp(max=6)
    steps = torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4).round()
    codes = steps.to(torch.uint8) | (scaled < 0).to(torch.uint8) << 3
    return codes[..., 0::2] | codes[..., 1::2] << 4


def decode(name: str, codes: Tensor) -> Tensor:
    if "fp4" not in name:
        return codes.float()
    table = torch.tensor([*E2M1_VALUES, *(-value for value in E2M1_VALUES)], device=codes.device)
    return table[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]


def blocked(name: str, x: Tensor) -> Tensor:
    """Reshapes `x` so that axes 1 and 3 span the elements that share a scale."""
    rows, columns = x.shape
    height, width = BLOCKS.get(name, (1, columns))
    return x.view(rows // height, height, columns // width, width)


def scales(name: str, x: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the stored scales and the multipliers of blocked values."""
    if name in ("int8", "fp8"):
        return given, given
    amax = x.abs().amax((1, 3), keepdim=True)
    if name == "nvfp4":
        stored = (given * (amax / 6)).clamp(max=448).to(FP8)
        return stored, torch.where(stored.float() == 0, 0.0, given / stored.float())
    if name.startswith("mx"):
        exponent = ((amax / largest(name)).view(torch.int32) + 0x7FFFFF) >> 23
        return exponent.to(torch.uint8), ((254 - exponent) << 23).view(torch.float32)
    scale = amax.clamp(min=1e-6 if name.endswith("token") else 1e-4) / largest(name)
    return scale, 1 / scale


def quantize(name: str, layout: str, x: Tensor, given: Tensor) -> tuple[Tensor, Tensor | None]:
    values = blocked(name, x).float()
    stored, multiplier = scales(name, values, given)
    codes = encode(name, values * multiplier)
    if stored is given:
        return codes, None
    stored = stored.view(values.shape[0], -1)
    if layout == "128x4":
        stored = stored.view(-1, 4, 32, stored.shape[1] // 4, 4).transpose(1, 3)
    elif layout == "column-major":
        stored = stored.t()
    return codes, stored.contiguous()


def check(name: str, x: Tensor, given: Tensor, codes: Tensor) -> None:
    """The first rows must decode to within the format's own error."""
    values = blocked(name, x[:128]).float()
    decoded = decode(name, codes[: len(values)]) / scales(name, values, given)[1]
    error = float((decoded - values).norm() / values.norm())
    if not error < (0.15 if "fp4" in name else 0.04):
        raise SystemExit(f"{name} decodes with a relative error of {error}")


def run(case: str, timed: bool) -> None:
    name, layout, *numbers = case.split(":")
    rows, columns, buffers, calls = map(int, numbers)
    shape, count = (rows, columns), buffers if timed else 1
    inputs = [16 * torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in range(count)]
    given = torch.tensor([GLOBAL_SCALE if name == "nvfp4" else MULTIPLIER], device="cuda")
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
