"""The mixer's operations in plain PyTorch and `float64`, in the originals' layouts."""

import torch
from torch.nn import functional


def convolve(x, weight, bias=None, earlier=None, silu=False):
    """Takes `[batch, channels, length]`, and the inputs before it."""
    earlier = x.new_zeros(*x.shape[:2], weight.shape[1] - 1) if earlier is None else earlier
    windows = torch.cat([earlier, x], 2).double().unfold(2, weight.shape[1], 1)
    y = (windows * weight[:, None]).sum(3)[..., -x.shape[2] :]
    y = y if bias is None else y + bias[:, None]
    return functional.silu(y) if silu else y


def recur(x, steps, A, B, C, state, D=None, z=None):
    """Takes `[batch, length, ...]`, and returns `y` and the last state. `steps` is Δ."""
    x, steps, state = x.double(), steps.double(), state.double()
    B, C = (it.double().repeat_interleave(x.shape[2] // it.shape[2], 2) for it in (B, C))
    y = torch.zeros_like(x)
    for token in range(x.shape[1]):
        step = steps[:, token, :, None, None]
        added = step * x[:, token, ..., None] * B[:, token, :, None]
        state = (A[:, None, None] * step).exp() * state + added
        y[:, token] = (state * C[:, token, :, None]).sum(3)
    y = y if D is None else y + x * D.reshape(len(D), -1)
    return y if z is None else y * functional.silu(z.double()), state


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def assert_near(actual, expected, tolerance=1e-2):
    assert relative_error(actual, expected) < tolerance
