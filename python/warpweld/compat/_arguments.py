"""Checks and conversions for arguments that the originals take more freely than the kernels do."""

import torch
from torch import Tensor

from .._native import Error


def require_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise Error(f"`{name}` has the shape {list(tensor.shape)}, but must have {list(shape)}")


def require_axes(name: str, tensor: Tensor, *axes: str) -> None:
    if tensor.dim() != len(axes):
        raise Error(f"`{name}` has the shape {list(tensor.shape)}, but must be [{', '.join(axes)}]")


def with_dense_rows(tensor: Tensor) -> Tensor:
    """Copies `tensor` only if its last axis has gaps."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def as_matrix(tensor: Tensor) -> Tensor:
    """Joins all axes but the last. A matrix is returned as it is, because a view takes time."""
    return tensor if tensor.dim() == 2 else tensor[None].flatten(0, -2)


def as_table(table: Tensor) -> Tensor:
    """Narrows indices to `int32`. One that does not fit saturates, so a kernel still refuses it."""
    return table.clamp(-1, 2**31 - 1).int() if table.dtype == torch.int64 else table
