"""The codes, scales and layouts of the quantizers in plain PyTorch, on the CPU."""

import torch
from torch.nn import functional

E4M3, E2M1, E8M0 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def numbers(codes):
    """The numbers that codes stand for. The even element of a pair is in the low bits."""
    if codes.dtype != E2M1:
        return codes.cpu().float()
    pairs = codes.view(torch.uint8).cpu().long()
    nibbles = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    return torch.cat([E2M1_VALUES, -E2M1_VALUES])[nibbles]


def rounded(x, dtype):
    if dtype == torch.int8:
        return x.round().clamp(-128, 127)
    if dtype == E4M3:
        return x.clamp(-448, 448).to(E4M3).float()
    # The even codes come first, so that they win ties.
    by_parity = E2M1_VALUES[[0, 2, 4, 6, 1, 3, 5, 7]]
    return by_parity[(x.abs()[..., None] - by_parity).abs().argmin(-1)].copysign(x)


def amax(x, width):
    return x.cpu().float().abs().unflatten(-1, (-1, width)).amax(-1)


def in_layout(scales, layout):
    """Linear scales of `[entries, rows, columns]` in another layout."""
    entries, rows, columns = scales.shape
    height = {"tiles128x4": 128, "tiles8x4": 8, "column_major_unpadded": 1}.get(layout, 4)
    if layout.startswith("column_major"):
        return functional.pad(scales, (0, 0, 0, -rows % height)).mT
    padded = functional.pad(scales, (0, -columns % 4, 0, -rows % height))
    if layout == "packed":
        return padded.unflatten(2, (-1, 4)).transpose(1, 2)
    lanes = min(height, 32)
    tiles = padded.reshape(entries, -1, height // lanes, lanes, padded.shape[2] // 4, 4)
    return tiles.transpose(2, 4).reshape(padded.shape)
