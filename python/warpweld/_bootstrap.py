"""The all-gather of a few bytes by which a group's ranks exchange their settings and handles."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ._native import Error

_POLL_SECONDS = 0.001


class Bootstrap(NamedTuple):
    """One rank's end of a channel between all ranks."""

    rank: int
    size: int
    all_gather: Callable[[bytes], list[bytes]]
    """Returns every rank's bytes in rank order. All ranks pass the same number of bytes."""


def bootstrap_of(process_group: dist.ProcessGroup | Bootstrap | None) -> Bootstrap:
    """The bootstrap over a process group, which is the default group if it is `None`."""
    if isinstance(process_group, Bootstrap):
        return process_group
    if process_group is None and not dist.is_initialized():
        raise Error("there is no process group; call `torch.distributed.init_process_group` first")
    ranks = dist.group.WORLD if process_group is None else process_group
    if not isinstance(ranks, dist.ProcessGroup):
        raise Error(
            f"`process_group` is {ranks!r}, but must be a process group with this rank in it"
        )
    # PyTorch gives every process group a store, except those of its MPI backend.
    all_gather = through_backend if ranks.name() == "mpi" else through_store
    return Bootstrap(ranks.rank(), ranks.size(), lambda mine: all_gather(ranks, mine))


def through_store(ranks: dist.ProcessGroup, mine: bytes) -> list[bytes]:
    """All-gathers through the process group's store, and waits up to that store's timeout.

    A collective would do as well, but none can be cancelled: after Ctrl-C it would stay queued, and
    NCCL's first one cannot even be interrupted. The store also needs no GPU.
    """
    # PyTorch's stubs lack the export of this class, and its `timeout`.
    store: Any = dist.PrefixStore(_prefix(ranks), ranks.get_group_store())  # type: ignore[attr-defined]
    deadline = time.monotonic() + store.timeout.total_seconds()
    # The ranks share the exchange's number, so one that gave up is in step at its next try.
    number = store.compare_set("exchange", "", "0").decode()
    keys, left = [f"{number}/{rank}" for rank in range(ranks.size())], f"{number}/left"

    def pause(awaited: Callable[[], str]) -> None:
        if time.monotonic() > deadline:
            raise Error(f"rank {ranks.rank()} waited more than {store.timeout} for {awaited()}")
        time.sleep(_POLL_SECONDS)

    def missing() -> str:
        absent = [rank for rank, key in enumerate(keys) if not store.check([key])]
        return f"ranks {absent}; every rank of the group must make this call"

    try:
        store.set(keys[ranks.rank()], mine)
        while True:
            is_over = store.get("exchange").decode() != number
            if store.check(keys):
                break
            if is_over:
                raise Error("another rank has given up on this call; all ranks must make it again")
            pause(missing)
        gathered: list[bytes] = store.multi_get(keys)
    finally:
        store.compare_set("exchange", number, str(int(number) + 1))
        store.add(left, 1)
    if ranks.rank() == 0:
        # Rank 0 may be serving the store, so it must not exit while others have yet to read.
        while store.add(left, 0) < ranks.size():
            pause(lambda: "the other ranks to read its message")
        for key in (*keys, left):
            store.delete_key(key)
    return gathered


def _prefix(ranks: dist.ProcessGroup) -> str:
    """Tells apart disjoint groups that have one name, and so one store."""
    try:
        return f"warpweld/{dist.get_global_rank(ranks, 0)}"
    except ValueError:  # A group that PyTorch has not registered was made with a store of its own.
        return "warpweld"


def through_backend(ranks: dist.ProcessGroup, mine: bytes) -> list[bytes]:
    """All-gathers CPU tensors with the process group's own collective."""
    sent = torch.frombuffer(bytearray(mine), dtype=torch.uint8)
    received = [torch.empty_like(sent) for _ in range(ranks.size())]
    work = ranks.allgather([received], [sent])
    while not work.is_completed():
        time.sleep(_POLL_SECONDS)
    work.wait()
    return [bytes(part.tolist()) for part in received]
