"""Times a PyTorch peer as warpweld is timed: by replays of a CUDA graph."""

import statistics
from collections.abc import Callable

import torch

SAMPLES = 15


def microseconds(call: Callable[[int], object], calls: int) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index in range(calls):
            call(index)
    samples = []
    for _ in range(SAMPLES):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for event in (start, end):
            graph.replay()
            event.record()
        end.synchronize()
        samples.append(1e3 * float(start.elapsed_time(end)) / calls)
    return statistics.median(samples)
