"""Registers the extension's operators with PyTorch, and chooses each call's way to one."""

from typing import Protocol

import torch
from torch.compiler import is_dynamo_compiling

from . import _native

Arguments = dict[str, object]


class Launch(Protocol):
    """What `define` returns."""

    def __call__(
        self, arguments: Arguments, out_is_new: bool = False, leading: tuple[object, ...] = ()
    ) -> None:
        """Runs the operator. The optional parameters only make the call faster.

        Args:
            arguments: The arguments by name.
            out_is_new: Whether `out` was allocated for this call, so autograd need not be told.
            leading: The schema's first arguments, which then need no names.
        """


_library = torch.library.Library("warpweld", "FRAGMENT")


def _for_dispatcher(arguments: Arguments) -> Arguments:
    """Puts a call's arguments in the form that PyTorch's tools can take."""
    # Inductor cannot compile a write to E8M0, and `opcheck` cannot compare any float of one byte.
    as_bytes = [torch.float8_e8m0fnu]
    if not is_dynamo_compiling():
        as_bytes += [torch.float8_e4m3fn, torch.float4_e2m1fn_x2]
    adapted = {}
    for name, value in arguments.items():
        if name in ("codes", "scales", "out") and isinstance(value, torch.Tensor):
            value = value.view(torch.uint8) if value.dtype in as_bytes else value
        # Dynamo takes a keyword `out` for that of PyTorch's functions, and refuses a strided one.
        adapted["output" if name == "out" else name] = value
    return adapted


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
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"warpweld::{name}", fake, lib=_library)
    operator = getattr(torch.ops.warpweld, name).default

    def launch(
        arguments: Arguments, out_is_new: bool = False, leading: tuple[object, ...] = ()
    ) -> None:
        # The dispatcher takes longer than most of the kernels, so only a traced call goes there.
        if is_dynamo_compiling() or not try_launch(leading, arguments, out_is_new):
            operator(*leading, **_for_dispatcher(arguments))

    return launch
