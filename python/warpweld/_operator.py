"""Registers the extension's operators with PyTorch, and chooses the way by which a call reaches one."""

from collections.abc import Callable

import torch
from torch.compiler import is_dynamo_compiling

from . import _native

Arguments = dict[str, object]
Launch = Callable[[Arguments], None]

_library = torch.library.Library("warpweld", "FRAGMENT")


def define(name: str) -> Launch:
    """Defines `torch.ops.warpweld.<name>`, and returns a function that runs it on named arguments.

    The operator returns nothing, and writes to the tensors that its schema marks.
    """
    native = _native.OPERATORS[name]
    try_launch = native.try_launch

    def kernel(*positional: object, **named: object) -> None:
        native.launch(positional, named)

    def fake(*positional: object, **named: object) -> None:
        native.trace(positional, named)

    _library.define(name + native.schema, tags=torch.Tag.pt2_compliant_tag)
    _library.impl(name, kernel, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"warpweld::{name}", fake, lib=_library)
    operator = getattr(torch.ops.warpweld, name).default

    def launch(arguments: Arguments) -> None:
        # The dispatcher takes longer than most of the kernels, so only a call that is traced goes there.
        if is_dynamo_compiling() or not try_launch(arguments):
            operator(**arguments)

    return launch
