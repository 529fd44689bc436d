"""Gives one module a subclass of its own class, with another `forward`.

The module stays the same object, so its parameters, hooks and place in the model stay too.
"""

import functools
import warnings
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn


class Replacement(nn.Module):
    """A mixin that goes before a class of transformers. `super().forward` is then the original."""

    @classmethod
    def supports(cls, module: Any) -> bool:
        """Whether the kernels compute what this module does."""
        return True

    def needs_gradient(self, *inputs: Tensor) -> bool:
        """Whether autograd must see this call, which only the original `forward` allows."""
        if not torch.is_grad_enabled():
            return False
        is_needed = any(tensor.requires_grad for tensor in (*inputs, *self.parameters()))
        if is_needed and not torch.compiler.is_compiling():
            warnings.warn(
                "this call needs gradients, so it runs transformers' code and not warpweld's "
                "kernels; for inference, call the model within `torch.no_grad()`",
                stacklevel=1,
            )
        return is_needed

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # Pickle cannot import the subclass, but it can import both of its bases.
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        return _instantiate, type(self).__bases__, state


@functools.cache
def _subclass(ours: type, theirs: type) -> type[Replacement]:
    # transformers goes by the names of classes when it initialises weights or divides a model.
    return type(theirs.__name__, (ours, theirs), {"__module__": ours.__module__})


def _instantiate(ours: type, theirs: type) -> Replacement:
    return object.__new__(_subclass(ours, theirs))


def _wrapped_forward(module: nn.Module) -> object:
    """The function that the hooks of `device_map` call, which they keep as a bound method."""
    return getattr(vars(module).get("_old_forward"), "__func__", None)


def has_own_forward(module: nn.Module) -> bool:
    """Whether someone else has given this one module another `forward`, which would hide ours."""
    return "forward" in vars(module) and _wrapped_forward(module) is not type(module).forward


def replace(module: nn.Module, ours: type) -> None:
    theirs: type = type(module)
    module.__class__ = _subclass(ours, theirs)
    if _wrapped_forward(module) is not None:
        vars(module)["_old_forward"] = type(module).forward.__get__(module)
