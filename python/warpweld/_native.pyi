from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import final

import torch

from ._bootstrap import Bootstrap
from ._group import Sharing

__version__: str

class Error(RuntimeError): ...

@final
class Operator:
    @property
    def schema(self) -> str: ...
    def try_launch(self, named: dict[str, object]) -> bool: ...
    def launch(self, positional: tuple[object, ...], named: dict[str, object]) -> None: ...
    def trace(self, positional: tuple[object, ...], named: dict[str, object]) -> None: ...

OPERATORS: dict[str, Operator]

def enter_simulator() -> None: ...
def leave_simulator() -> None: ...
def check(ordinal: int | None) -> None: ...
def clear_error(ordinal: int | None) -> None: ...

@final
class Group:
    name: str
    sharing: Sharing | None
    why_no_multicast: str | None
    def __new__(
        cls,
        ranks: Bootstrap,
        ordinal: int | None,
        switch_stream: Callable[[], None],
        options: Mapping[str, object],
    ) -> Group: ...
    def symmetric_zeros(self, ranks: Bootstrap, bytes: int) -> object: ...
    def executor(
        self, ranks: Bootstrap, plans: Sequence[Plan], sizes: tuple[int, int | None], trace: bool, /
    ) -> Executor: ...
    def prepare(self, dtype: torch.dtype) -> None: ...
    def retry(self) -> None: ...
    def close(self) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, error: object, value: object, traceback: object, /) -> None: ...

@final
class Executor:
    number: int
    lengths: tuple[int, int]
    def chrome_trace(self, ranks: Bootstrap) -> str: ...

@final
class Plan:
    name: str
    collective: str
    ranks: int
    is_in_place: bool
    is_result_checked: bool
    message_sizes: tuple[int, int]
    @staticmethod
    def from_file(path: str | PathLike[str]) -> Plan: ...
    @staticmethod
    def from_json(json: bytes) -> Plan: ...
    @staticmethod
    def built_in(name: str, numbers: tuple[int, int, int], options: object, /) -> Plan: ...
