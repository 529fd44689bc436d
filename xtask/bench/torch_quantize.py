"""The quantizers in plain PyTorch, for torch.compile to fuse. Not part of the library."""

import torch
from torch import Tensor

MULTIPLIER = 2.0
GLOBAL_SCALE = 16.0
FP8 = torch.float8_e4m3fn
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
BLOCKS = {
    "fp8-group": (1, 128),
    "fp8-block": (128, 128),
    "nvfp4": (1, 16),
    "mxfp4": (1, 32),
    "mxfp8": (1, 32),
}


def largest(name: str) -> float:
    return 127.0 if "int8" in name else 6.0 if "fp4" in name else 448.0


def encode(name: str, scaled: Tensor) -> Tensor:
    if "int8" in name:
        return scaled.round().clamp(-128, 127).to(torch.int8)
    if "fp4" not in name:
        return scaled.clamp(-448, 448).to(FP8)
    size = scaled.abs().clamp(max=6)
    steps = torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4).round()
    codes = steps.to(torch.uint8) | (scaled < 0).to(torch.uint8) << 3
    return codes[..., 0::2] | codes[..., 1::2] << 4


def decode(name: str, codes: Tensor) -> Tensor:
    if "fp4" not in name:
        return codes.float()
    table = torch.tensor([*E2M1_VALUES, *(-value for value in E2M1_VALUES)], device=codes.device)
    return table[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]


def padded(x: Tensor, height: int, width: int) -> Tensor:
    """Adds zeros until the matrix is whole tiles."""
    below, beside = -x.shape[0] % height, -x.shape[1] % width
    return torch.nn.functional.pad(x, (0, beside, 0, below)) if below or beside else x


def blocked(name: str, x: Tensor) -> Tensor:
    """Reshapes `x` so that axes 1 and 3 span the elements that share a scale."""
    height, width = BLOCKS.get(name, (1, x.shape[1]))
    x = padded(x, height, width)
    return x.view(x.shape[0] // height, height, -1, width)


def scales(name: str, x: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the stored scales and the multipliers of blocked values."""
    if name in ("int8", "fp8"):
        return given, given
    amax = x.abs().amax((1, 3), keepdim=True)
    if name == "nvfp4":
        stored = (given * (amax / 6)).clamp(max=448).to(FP8)
        return stored, torch.where(stored.float() == 0, 0.0, given / stored.float())
    if name.startswith("mx"):
        exponent = ((amax / largest(name)).view(torch.int32) + 0x7FFFFF) >> 23
        return exponent.to(torch.uint8), ((254 - exponent) << 23).view(torch.float32)
    scale = amax.clamp(min=1e-6 if name.endswith("token") else 1e-4) / largest(name)
    return scale, 1 / scale


def quantize(name: str, layout: str, x: Tensor, given: Tensor) -> tuple[Tensor, Tensor | None]:
    values = blocked(name, x).float()
    stored, multiplier = scales(name, values, given)
    codes = encode(name, values * multiplier)
    if stored is given:
        return codes, None
    stored = stored.view(values.shape[0], -1)
    if layout == "128x4":
        stored = padded(stored.view(torch.uint8), 128, 4)
        stored = stored.view(-1, 4, 32, stored.shape[1] // 4, 4).transpose(1, 3)
    elif layout == "column-major":
        stored = stored.t()
    return codes, stored.contiguous()


def check(name: str, x: Tensor, given: Tensor, codes: Tensor) -> None:
    """The first rows must decode to within the format's own error."""
    values = blocked(name, x[:128]).float()
    decoded = decode(name, codes[: len(values)]) / scales(name, values, given)[1]
    error = float((decoded - values).norm() / values.norm())
    if not error < (0.15 if "fp4" in name else 0.04):
        raise ArithmeticError(f"{name} decodes with a relative error of {error}")


def given_scale(name: str) -> Tensor:
    """Returns the scale that a static format or NVFP4 takes from its caller."""
    return torch.tensor([GLOBAL_SCALE if name == "nvfp4" else MULTIPLIER], device="cuda")
