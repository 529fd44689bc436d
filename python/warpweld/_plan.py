"""Execution plans, which describe a collective as data."""

import os
from typing import Literal, TypedDict

from typing_extensions import Unpack

from . import _native


class PlanOptions(TypedDict, total=False):
    """The keywords of the built-in plans."""

    in_place: bool
    """Whether the plan works on one buffer. Calling a plan the other way costs a copy."""
    reduction: Literal["sum", "min", "max"]
    """The operator of a plan that reduces. The default is the sum."""
    message_sizes: tuple[int, int]
    """The least and the greatest message that the plan is for, in bytes. The default is all."""


class Plan:
    """What every thread block of every rank does in one collective. `Group.executor` runs plans.

    A checker has proved that the plan can neither hang nor race. The constructors raise `Error`
    for a plan that could, or that does not compute its collective. They need no device.
    """

    def __init__(self, native: "_native.Plan") -> None:
        self._native = native

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "Plan":
        """Loads a file in either of MSCCL++'s JSON formats."""
        return cls(_native.Plan.from_file(path))

    @classmethod
    def from_json(cls, json: str | bytes) -> "Plan":
        """Loads the text of such a file."""
        return cls(_native.Plan.from_json(json.encode() if isinstance(json, str) else json))

    @classmethod
    def all_reduce(cls, ranks: int, blocks: int, **options: Unpack[PlanOptions]) -> "Plan":
        """A two-shot all-reduce: each rank reduces its part of every input into every output."""
        return cls(_native.Plan.built_in("all_reduce", (ranks, blocks, 0), options))

    @classmethod
    def all_reduce_packets(cls, ranks: int, blocks: int, **options: Unpack[PlanOptions]) -> "Plan":
        """A one-shot all-reduce for small messages: each rank sends its input as packets."""
        return cls(_native.Plan.built_in("all_reduce_packets", (ranks, blocks, 0), options))

    @classmethod
    def all_gather(cls, ranks: int, blocks: int, **options: Unpack[PlanOptions]) -> "Plan":
        """An all-gather: each rank stores its input in every output."""
        return cls(_native.Plan.built_in("all_gather", (ranks, blocks, 0), options))

    @classmethod
    def reduce_scatter(cls, ranks: int, blocks: int, **options: Unpack[PlanOptions]) -> "Plan":
        """A reduce-scatter: each rank reduces its part of every input."""
        return cls(_native.Plan.built_in("reduce_scatter", (ranks, blocks, 0), options))

    @classmethod
    def all_to_all(cls, ranks: int, blocks: int, **options: Unpack[PlanOptions]) -> "Plan":
        """An all-to-all: each rank stores each part of its input on the rank that it is for."""
        return cls(_native.Plan.built_in("all_to_all", (ranks, blocks, 0), options))

    @classmethod
    def broadcast(
        cls, ranks: int, blocks: int, root: int, **options: Unpack[PlanOptions]
    ) -> "Plan":
        """A broadcast: each rank forwards its part of the input of `root` to all ranks."""
        return cls(_native.Plan.built_in("broadcast", (ranks, blocks, root), options))

    @property
    def name(self) -> str:
        """The plan's name, which need not be unique."""
        return self._native.name

    @property
    def collective(self) -> str:
        """The collective that the plan computes."""
        return self._native.collective

    @property
    def ranks(self) -> int:
        """The number of ranks that the plan is for."""
        return self._native.ranks

    @property
    def is_in_place(self) -> bool:
        """Whether the plan works on one buffer."""
        return self._native.is_in_place

    @property
    def is_result_checked(self) -> bool:
        """Whether the checker knew the collective, and so could compare the outputs with its."""
        return self._native.is_result_checked

    @property
    def message_sizes(self) -> tuple[int, int]:
        """The least and the greatest message in bytes, as far as the checker could prove the plan.

        The message is the output of an all-gather, and the input of any other collective.
        """
        return self._native.message_sizes

    def __repr__(self) -> str:
        return f"Plan({self.name!r}: {self.collective} on {self.ranks} ranks)"
