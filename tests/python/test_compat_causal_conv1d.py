"""`warpweld.compat.causal_conv1d` against plain PyTorch."""

from itertools import pairwise

import pytest
import torch
from mixer_formulas import assert_near, convolve

import warpweld
from warpweld.compat.causal_conv1d import causal_conv1d_fn, causal_conv1d_update

BATCH, CHANNELS = 3, 24


@pytest.fixture
def draw(device):
    return lambda *shape, dtype=torch.bfloat16: torch.randn(shape, dtype=dtype, device=device)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("width", "length"), [(2, 9), (3, 1), (4, 2), (4, 37)])
def test_prompt_with_states(draw, channels_last, width, length):
    x = draw(BATCH, length, CHANNELS + 8)[..., :CHANNELS].mT
    x = x if channels_last else x.contiguous()
    weight, bias = draw(CHANNELS, width), draw(CHANNELS, dtype=torch.float32)
    earlier = draw(BATCH, CHANNELS, width - 1)

    plain = causal_conv1d_fn(x, weight)
    assert_near(plain, convolve(x, weight))
    assert (plain.dtype, plain.stride()) == (x.dtype, torch.empty_like(x).stride())

    y, final = causal_conv1d_fn(x, weight, bias, None, earlier, True, activation="swish")
    assert_near(y, convolve(x, weight, bias, earlier, silu=True))
    assert torch.equal(final, torch.cat([earlier, x], 2)[..., length:])

    given = torch.empty_like(earlier)
    assert causal_conv1d_fn(x, weight, bias, None, earlier, True, given)[1] is given
    assert torch.equal(given, final)


@pytest.mark.parametrize("resumes", [False, True])
def test_seq_idx_keeps_sequences_apart(draw, device, resumes):
    x, weight, bias = draw(2, 8, CHANNELS).mT, draw(CHANNELS, 4), draw(CHANNELS)
    earlier = draw(2, CHANNELS, 3) if resumes else None
    seq_idx = torch.tensor([[0, 0, 0, 0, 1, 2, 2, 2], [2, 2, 5, 5, 5, 5, -1, -1]], device=device)
    expected = torch.zeros_like(x, dtype=torch.float64)
    for row, bounds in enumerate([(0, 4, 5, 8), (0, 2, 6)]):
        for start, end in pairwise(bounds):
            before = earlier[row, None] if resumes and start == 0 else None
            part = convolve(x[row, None, :, start:end], weight, bias, before, silu=True)
            expected[row, :, start:end] = part
    y = causal_conv1d_fn(x, weight, bias, seq_idx.int(), earlier, activation="silu")
    assert_near(y, expected)
    assert not y[1, :, 6:].any()


@pytest.mark.parametrize("slots", [None, [4, 0, 2], [-1, 3, -1], [-1, -1, -1]])
@pytest.mark.parametrize("circular", [False, True])
@pytest.mark.parametrize(("columns", "length"), [(3, 1), (3, 5), (4, 1), (7, 3), (4, 6)])
def test_update(draw, device, slots, circular, columns, length):
    x, weight, bias = draw(BATCH, CHANNELS, length), draw(CHANNELS, 4), draw(CHANNELS)
    pool = draw(BATCH if slots is None else 5, CHANNELS, columns)
    positions = [0, 2, 13]
    expected, expected_pool = torch.zeros_like(x, dtype=torch.float64), pool.clone()
    for row, slot in enumerate(slots or range(BATCH)):
        if slot >= 0:
            turn = positions[row] if circular else 0
            earlier = pool[slot].roll(-turn, 1)
            expected[row] = convolve(x[row, None], weight, bias, earlier[None], silu=True)
            latest = torch.cat([earlier, x[row]], 1)[:, length:]
            expected_pool[slot] = latest.roll(turn + length if circular else 0, 1)

    def table(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    tables = table(positions) if circular else None, slots and table(slots)
    y = causal_conv1d_update(x.squeeze(2), pool, weight, bias, "silu", *tables)
    torch.testing.assert_close(y, expected.squeeze(2).to(x.dtype))
    assert torch.equal(pool, expected_pool)


@pytest.mark.parametrize("columns", [3, 4])
@pytest.mark.parametrize("bad", [2, 2**32])
def test_a_slot_beyond_the_pool_is_reported(draw, device, columns, bad):
    pool = draw(2, CHANNELS, columns)
    untouched, slots = pool[1].clone(), torch.tensor([0, bad], device=device)
    with pytest.raises(warpweld.Error, match="slot"):
        causal_conv1d_update(draw(2, CHANNELS), pool, draw(CHANNELS, 4), conv_state_indices=slots)
        warpweld.synchronize(device)
    warpweld.clear_error(device)
    assert torch.equal(pool[1], untouched)


def test_refusals(draw, device):
    x, weight, state = draw(BATCH, CHANNELS, 5), draw(CHANNELS, 4), draw(BATCH, CHANNELS, 4)
    seq_idx = torch.zeros(BATCH, 5, dtype=torch.int32, device=device)
    for name, options in [
        ("activation", {"activation": "relu"}),
        ("initial_states", {"initial_states": state}),
        ("final_states_out", {"final_states_out": state[..., 1:]}),
        ("return_final_states", {"seq_idx": seq_idx, "return_final_states": True}),
        ("seq_idx", {"seq_idx": seq_idx[:1]}),
    ]:
        with pytest.raises(warpweld.Error, match=name):
            causal_conv1d_fn(x, weight, **options)

    before = state.clone()
    for name, operands in [
        ("conv_state", (x, state[..., :2], weight)),
        ("weight", (x, state, draw(CHANNELS + 1, 4))),
        ("gradient", (x, state, weight.clone().requires_grad_())),
    ]:
        with pytest.raises(warpweld.Error, match=name):
            causal_conv1d_update(*operands)
    assert torch.equal(state, before)
