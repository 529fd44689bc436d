"""Times the all-reduces of PyTorch's symmetric memory, as one rank of a job that mpirun started.

Usage: symmetric_memory.py STORE SIZE...

STORE is a file that does not exist yet, for the ranks' rendezvous. Sizes are bytes of bf16.
Rank 0 prints a line for each algorithm and size: its name, the size and the microseconds of a call.
The two-shot comes last, because with many ranks on one GPU its large grids never finish.
"""

import os
import statistics
import sys
import threading
from collections.abc import Callable
from functools import partial

os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric

SAMPLES = 15
TIMEOUT_SECONDS = 8.0


def calls_per_graph(size: int) -> int:
    return max(4, min(200, (64 << 20) // size))


def microseconds(call: Callable[[], object], calls: int) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    times = torch.zeros(SAMPLES)
    for sample in range(SAMPLES):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        dist.barrier()
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times[sample] = start.elapsed_time(end) * 1e3 / calls
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return float(statistics.median(times.tolist()))


def main() -> None:
    rank, world = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    sizes = [int(size) for size in sys.argv[2:]]
    dist.init_process_group(
        "gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=world
    )
    assert dist.group.WORLD is not None
    group = dist.group.WORLD.group_name
    memory = symmetric.empty(max(sizes) // 2, dtype=torch.bfloat16, device=torch.device("cuda"))
    symmetric.rendezvous(memory, group)
    # Small integers, whose sums are exact in any order.
    values = torch.randint(-8, 8, memory.shape, generator=torch.manual_seed(0)).to(memory)
    output = torch.empty_like(values)
    operations = torch.ops.symm_mem
    algorithms: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "one-shot": lambda x: operations.one_shot_all_reduce_out(x, "sum", group, output[: len(x)]),
        "two-shot": lambda x: operations.two_shot_all_reduce_(x, "sum", group),
    }
    for name, algorithm in algorithms.items():
        for size in sizes:
            watchdog = threading.Timer(TIMEOUT_SECONDS, os._exit, [0])
            watchdog.start()
            x = memory[: size // 2].copy_(values[: size // 2] + rank)
            expected = values[: len(x)] * world + sum(range(world))
            if not torch.equal(algorithm(x), expected):
                sys.exit(f"the {name} of {size} bytes is wrong")
            time = microseconds(partial(algorithm, x), calls_per_graph(size))
            watchdog.cancel()
            if rank == 0:
                print(name, size, time, flush=True)


if __name__ == "__main__":
    main()
