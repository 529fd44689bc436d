"""Writes the values that the suite's `models` tests expect, from PyTorch and transformers.

Usage: write.py tests/suite/src/models/transformers.safetensors

It needs `pip install torch transformers`, and no GPU.
"""

import sys

import formulas
import layers
import safetensors.torch
import torch
import transformers


def main(path: str) -> None:
    torch.manual_seed(0)
    with torch.no_grad():
        cases = formulas.cases() | layers.cases()
    tensors = {
        f"{case}/{name}": tensor.detach().clone(memory_format=torch.contiguous_format)
        for case, named in cases.items()
        for name, tensor in named.items()
    }
    # The metadata is one entry, because safetensors writes several in a random order.
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    safetensors.torch.save_file(tensors, path, {"versions": versions})


if __name__ == "__main__":
    main(*sys.argv[1:])
