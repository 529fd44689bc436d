"""Groups and symmetric tensors that each rank lets go of at a time of its own."""

import gc
import os
import time

import pytest
import torch
import torch.distributed as dist

import warpweld
from ranks.job import assert_equal


def check_a_tensor_outlives_its_group_and_its_peers_copies(job):
    (x, total), group = job.addends(4, 64), job.new_group()
    whole = group.empty(4, 64).copy_(x)
    view = group.all_reduce(whole, out=whole, algorithm="two_shot")[1:]
    group.close()
    del whole, group
    if job.rank == 1:
        del view
    gc.collect()
    job.group.empty(4, 64).fill_(7)
    if job.rank == 0:
        assert_equal(view, total[1:])


def check_no_rank_waits_for_another_to_let_go(job):
    # Under legacy IPC, the library's own drop would wait for the peers up to the timeout.
    kept = [job.new_group(sharing="legacy_ipc") for _ in range(2)]
    kept += [kept[0].empty(8), kept[1].executor(warpweld.Plan.all_gather(job.size, 1), 64)]
    start = time.monotonic()
    if job.rank == 0:
        kept[0].close()
        kept.clear()
        gc.collect()
    x, total = job.addends(2, 16)
    assert_equal(job.group.all_reduce(x), total)
    assert time.monotonic() - start < 15


def check_dropped_memory_is_freed(job):
    if job.device == "cuda":
        # Other processes change the free memory. So the ranks take more than the GPU has, in turns.
        size, ranks_on_gpu = 1 << 30, max(job.size // torch.cuda.device_count(), 1)
        _, total = torch.cuda.mem_get_info()
        for _ in range(total // (size * ranks_on_gpu) + 1):
            job.group.empty(size, dtype=torch.uint8)
        assert job.group.empty(size, dtype=torch.uint8)[-8:].fill_(1).sum() == 8
        return

    def held():
        return int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")

    size = 1 << 24
    job.group.empty(8)
    before = held()
    for _ in range(8):
        job.group.empty(size, dtype=torch.uint8)
    job.group.empty(8)
    dist.barrier()
    assert held() - before < 8 * size


def check_an_executor_keeps_its_group_until_that_is_closed(job):
    plan, (x, total) = warpweld.Plan.all_reduce(job.size, 1), job.addends(16)
    executor = job.new_group().executor(plan, 64)
    gc.collect()
    with job.new_group() as group:
        closed = group.executor(plan, 64)
    assert_equal(executor(x), total)
    for call in (closed, group.all_reduce):
        with pytest.raises(warpweld.Error, match="`group` has been closed"):
            call(x)
    group.close()
