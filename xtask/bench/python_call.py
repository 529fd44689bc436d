"""The `python-call` family: the host's time for one eager call, beside the peers' own Python calls.

Each sample is a short burst of calls that starts on an idle GPU and is not waited for, so no launch
ever blocks on a full queue. The sides of a row take turns, and each reports its median sample.
"""

import argparse
import gc
import json
import multiprocessing
import pkgutil
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from python_call_cases import CASES, TRITON, Case, Operands, Side
from torch import Tensor

FAMILY = "python-call"
DEVICE = "cuda"
# The longest call has about ten kernels, and the driver queues about a thousand.
CALLS, SAMPLES = 32, 101
# The Triton peers should take this many times as long as we do, and the others no less.
TRITON_TARGET = 3.0
TOLERANCE = 0.05

Call = Callable[[], Tensor]


def bind(side: Side) -> Call:
    # A package may have a module of the function's name too, which the whole name would find.
    owner, _, name = side.function.rpartition(".")
    return partial(side.call, getattr(pkgutil.resolve_name(owner), name), Operands(DEVICE))


def label(peer: Side) -> str:
    library = peer.function.partition(".")[0]
    return f"{library} {sys.modules[library].__version__}"


def first_result(call: Call) -> Tensor:
    result = call()
    return (result.view(torch.uint8) if result.dtype == torch.float4_e2m1fn_x2 else result).double()


def microseconds(calls: list[Call]) -> list[float]:
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(SAMPLES):
        for call, own in zip(calls, samples, strict=True):
            torch.get_device_module(DEVICE).synchronize()
            start = time.perf_counter_ns()
            for _ in range(CALLS):
                call()
            own.append((time.perf_counter_ns() - start) / CALLS / 1e3)
    return [statistics.median(own) for own in samples]


@torch.inference_mode()
def measure(case: Case) -> dict[str, Any]:
    ours = bind(case.ours)
    result, peers, notes = first_result(ours), {}, []
    for peer in case.peers:
        try:
            call = bind(peer)
            expected = first_result(call)
        except (ImportError, AttributeError, RuntimeError) as error:
            notes.append(f"{peer.function} is left out: {str(error).strip().splitlines()[0]}")
            continue
        if not (result - expected).norm() < TOLERANCE * expected.norm():
            raise ArithmeticError(f"the result is not that of {peer.function}")
        peers[peer] = call

    ours_us, *others = microseconds([ours, *peers.values()])
    times = dict(zip(peers, others, strict=True))
    for peer, us in times.items():
        target = TRITON_TARGET if peer.function.startswith(TRITON) else 1.0
        verdict = "meets" if us >= target * ours_us else "MISSES"
        notes.append(f"{label(peer)} takes {us:.2f} us: {verdict} the target of {target:g}x")
    fastest = min(times, key=times.__getitem__, default=None)
    return {
        "family": FAMILY,
        "case": case.name,
        "ours_us": round(ours_us, 3),
        "peer": None if fastest is None else label(fastest),
        "peer_us": None if fastest is None else round(times[fastest], 3),
        "floor_us": None,
        "note": "; ".join(notes) or None,
    }


@torch.inference_mode()
def call_once(function: str) -> None:
    bind(next(peer for case in CASES for peer in case.peers if peer.function == function))()


def compile_peers(cases: list[Case]) -> None:
    """Fills the peers' JIT caches side by side. A peer that fails here fails again in its row."""
    functions = {peer.function for case in cases for peer in case.peers}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for function in sorted(functions):
            if function.startswith(("flashinfer", TRITON)):
                pool.submit(call_once, function)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", help="the folder of the peers that are not installed")
    parser.add_argument("filters", nargs="*", help="runs only rows that contain one of these")
    parser.add_argument("--json", type=Path, help="also writes the rows to this file")
    parser.add_argument("--only", choices=("compile", "measure"), help="runs one of the two steps")
    arguments = parser.parse_intermixed_args()
    sys.path.append(arguments.peers)
    filters = arguments.filters or [FAMILY]
    cases = [case for case in CASES if any(text in f"{FAMILY} {case.name}" for text in filters)]
    if arguments.only != "measure":
        compile_peers(cases)

    rows, failures = [], 0
    for case in cases if arguments.only != "compile" else ():
        # A collection would charge one side for the garbage of all.
        gc.collect()
        gc.disable()
        try:
            rows.append(row := measure(case))
        except Exception as error:
            print(f"{FAMILY} {case.name} FAILED: {error!r}", flush=True)
            failures += 1
            continue
        ratio = f"{row['peer_us'] / row['ours_us']:7.2f}x" if row["peer"] else ""
        print(
            f"{FAMILY} {case.name:46}{row['ours_us']:8.2f} us{ratio:8}  {row['note'] or ''}",
            flush=True,
        )
        if arguments.json is not None:
            report = {"gpu": torch.cuda.get_device_name(), "rows": rows}
            arguments.json.write_text(json.dumps(report, indent=1))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    if failures:
        raise SystemExit(f"{failures} cases failed")


if __name__ == "__main__":
    main()
