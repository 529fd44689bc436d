"""Tensors whose storage is a symmetric buffer, and keeps that buffer alive."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from . import _native


class _GpuMemory:
    """Lends a buffer to PyTorch, which holds this object until the storage is freed."""

    def __init__(self, buffer: "_native.SymmetricBuffer") -> None:
        self.buffer = buffer
        self.__cuda_array_interface__ = {
            "shape": (buffer.bytes,),
            "typestr": "|u1",
            "data": (buffer.address, False),
            "version": 2,
        }


def tensor_of(
    buffer: "_native.SymmetricBuffer",
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """A contiguous tensor at the start of `buffer`."""
    if device.type == "cuda":
        whole = torch.as_tensor(_GpuMemory(buffer), device=device)
        if whole.data_ptr() != buffer.address:
            raise _native.Error(
                f"PyTorch does not take the symmetric buffer for memory of {device}"
            )
    else:
        memory = (ctypes.c_ubyte * buffer.bytes).from_address(buffer.address)
        vars(memory)["buffer"] = buffer
        whole = torch.frombuffer(memory, dtype=torch.uint8)
    # A view of `whole` would have a base of another type, which `torch.compile` may trip over.
    return torch.empty(0, dtype=dtype, device=device).set_(whole.untyped_storage(), 0, shape)
