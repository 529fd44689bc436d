"""The convolution, the scan, the step and the gated norm, against their formulas in `float64`."""

import pytest
import torch
from mixer_formulas import assert_near, convolve, recur
from operator_cases import table, values
from torch.nn import functional

import warpweld

HEADS, P, N, CHANNELS = 2, 16, 16, 24
both_kernels = pytest.mark.parametrize("run", [warpweld.scan, warpweld.decode_step])


def states(device, slots):
    return values(device, slots, HEADS, P, N, dtype=torch.float32)


class Inputs:
    """Views of one projection, as a model has them."""

    def __init__(self, device, *tokens):
        sizes = [HEADS, 1, 1, HEADS, 1]
        self.x, self.b, self.c, self.z, rest = values(device, *tokens, sum(sizes), P).split(
            sizes, -2
        )
        self.dt = rest[..., 0, :HEADS]
        self.a = -torch.rand(HEADS).to(device) - 0.1
        self.tensors = self.x, self.dt, self.a, self.b, self.c

    def expected(self, rows, state):
        """The outputs of some packed rows, and the state after them."""
        x, dt, b, c = (it[None, rows] for it in (self.x, self.dt, self.b, self.c))
        y, state = recur(x, functional.softplus(dt.double()), self.a, b, c, state[None])
        return y[0], state[0]


@both_kernels
def test_a_batch_with_every_option(device, run):
    it, initial, last = Inputs(device, 2, 5), states(device, 2), states(device, 2)
    bias, d = values(device, HEADS), values(device, HEADS, P)
    y = run(
        *it.tensors,
        dt_bias=bias,
        dt_softplus=True,
        dt_limits=(0.4, 1.0),
        d=d,
        z=it.z,
        initial_states=initial,
        last_states=last,
        split=False,
    )
    steps = functional.softplus(it.dt.double() + bias).clamp(0.4, 1.0)
    expected, state = recur(it.x, steps, it.a, it.b, it.c, initial, d, it.z)
    assert_near(y, expected)
    assert_near(last, state)


@both_kernels
def test_packed_prompts_with_slots_and_checkpoints(device, run):
    it, pool, saved = Inputs(device, 9), states(device, 5), states(device, 2)
    before = pool.clone()
    y = run(
        *it.tensors,
        dt_softplus=True,
        offsets=table(device, [0, 3, 7]),
        slots=table(device, [4, 1]),
        write_slots=table(device, [4, 2]),
        resumed=torch.tensor([False, True], device=device),
        state_pool=pool,
        checkpoint_lengths=table(device, [[-1], [2]]),
        checkpoint_slots=table(device, [[0], [1]]),
        checkpoint_states=saved,
    )
    for rows, start, end in ((slice(0, 3), before[4] * 0, 4), (slice(3, 7), before[1], 2)):
        expected, state = it.expected(rows, start)
        assert_near(y[rows], expected)
        assert_near(pool[end], state)
    assert_near(saved[1], it.expected(slice(3, 5), before[1])[1])
    assert torch.equal(pool[[0, 1, 3]], before[[0, 1, 3]])
    assert not y[7:].any()


def test_a_step_with_expanded_operands_and_a_null_slot(device):
    it, pool, d = Inputs(device, 3), states(device, 3), values(device, HEADS)
    before, y = pool.clone(), torch.ones_like(it.x)
    warpweld.decode_step(
        it.x,
        it.dt[..., None].expand(3, HEADS, P),
        it.a[:, None, None].expand(HEADS, P, N),
        it.b,
        it.c,
        dt_bias=torch.zeros_like(d)[:, None].expand(HEADS, P),
        dt_softplus=True,
        d=d[:, None].expand(HEADS, P),
        slots=table(device, [[2, 9], [0, 9], [1, 9]])[:, 0],
        null_slot=0,
        state_pool=pool,
        out=y,
    )
    for row, slot in ((0, 2), (2, 1)):
        expected, state = it.expected(slice(row, row + 1), before[slot])
        assert_near(y[row], expected[0] + it.x[row] * d[:, None])
        assert_near(pool[slot], state, 1e-5)
    assert torch.equal(pool[0], before[0]) and not y[1].any()


def test_a_decay_for_each_channel_is_refused(device):
    it = Inputs(device, 3)
    with pytest.raises(warpweld.Error, match="`a` has shape"):
        warpweld.decode_step(it.x, it.dt, -states(device, 1)[0].abs(), it.b, it.c)


def test_a_speculative_step(device):
    it, pool = Inputs(device, 3), states(device, 4)
    before, slots, accepted = pool.clone(), table(device, [[3, 1, 2]]), table(device, [2])
    y = warpweld.decode_step(
        *it.tensors,
        dt_softplus=True,
        sequences=1,
        slots=slots,
        num_accepted_tokens=accepted,
        state_pool=pool,
    )
    assert_near(y, it.expected(slice(0, 3), before[1])[0])
    for tokens, slot in enumerate([3, 1, 2], 1):
        assert_near(pool[slot], it.expected(slice(0, tokens), before[1])[1], 1e-5)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_states_of_8_bits(device, dtype):
    it, codes = Inputs(device, 2), (states(device, 1) * 20).to(dtype)
    scales = torch.rand(1, HEADS, P).to(device) / 20
    start = (codes.float() * scales[..., None])[0]
    (last, saved), (last_scales, saved_scales) = (
        [it.clone(), it.clone()] for it in (codes, scales)
    )
    warpweld.scan(
        *it.tensors,
        dt_softplus=True,
        initial_states=codes,
        initial_scales=scales,
        last_states=last,
        last_scales=last_scales,
        checkpoint_lengths=table(device, [[1]]),
        checkpoint_slots=table(device, [[0]]),
        checkpoint_states=saved,
        checkpoint_scales=saved_scales,
    )
    warpweld.decode_step(
        *it.tensors, dt_softplus=True, sequences=1, state_pool=codes, state_scales=scales
    )
    for stored, factors, tokens in (
        (saved, saved_scales, 1),
        (last, last_scales, 2),
        (codes, scales, 2),
    ):
        assert_near(
            (stored.float() * factors[..., None])[0], it.expected(slice(0, tokens), start)[1], 0.08
        )


def test_a_long_prompt_gets_its_scratch(device):
    tokens = 2048
    x, b, c = values(device, 3, tokens, 1, 8)
    dt, a = torch.full((tokens, 1), 2**-7, device=device).bfloat16(), -torch.ones(1, device=device)
    decay = (-(2**-7) * torch.arange(tokens - 1, -1, -1, device=device).double()).exp()
    state = (x[:, 0].double() * decay[:, None] * 2**-7).T @ b[:, 0].double()
    assert_near(warpweld.scan(x, dt, a, b, c)[-1, 0], state @ c[-1, 0].double(), 2e-2)


@pytest.mark.parametrize("packed", [False, True])
def test_chunk_scan(device, packed):
    (x, c, z), d = values(device, 3, 6, 1, P), torch.tensor([0.5], device=device)
    os, cb = values(device, 2, 1, N, P), values(device, 2, 1, 128, 128)
    dc = torch.rand(2, 1, 128).to(device)
    da = -dc.cumsum(2)
    lengths = table(device, [3, 5] if packed else [3, 2])
    y = warpweld.chunk_scan(x, c, os, dc, da, cb, lengths, packed=packed, d=d, z=z)
    for chunk, rows, count in ((0, slice(0, 3), 3), (1, slice(3, 5), 2)):
        sums = da[chunk, 0, :count].double()
        mix = (
            cb[chunk, 0, :count, :count] * (sums[:, None] - sums).exp() * dc[chunk, 0, :count]
        ).tril()
        own = x[rows, 0].double()
        expected = (
            sums.exp()[:, None] * (c[rows, 0].double() @ os[chunk, 0].double())
            + mix @ own
            + own / 2
        )
        assert_near(y[rows, 0], expected * functional.silu(z[rows, 0].double()))
    assert not y[5].any()


@pytest.mark.parametrize("channels_last", [False, True])
def test_conv1d_of_a_batch(device, channels_last):
    def laid_out(*shape):
        tensor = values(device, *shape)
        return tensor.mT.contiguous().mT if channels_last else tensor

    x, pool = laid_out(2, CHANNELS, 5), laid_out(2, CHANNELS, 3)
    weight, bias = values(device, CHANNELS, 4), values(device, CHANNELS)
    expected = convolve(x, weight, bias, pool)
    y = warpweld.conv1d(x.mT, weight, bias, state_pool=pool, silu=False).mT
    assert y.stride() == x.stride()
    assert_near(y, expected)
    assert torch.equal(pool, x[..., 2:])


def test_a_speculative_conv1d_in_place(device):
    x, weight, pool = (
        values(device, 4, CHANNELS),
        values(device, CHANNELS, 4),
        values(device, 3, 5, CHANNELS),
    )
    inputs, before = x.clone(), pool.clone()
    warpweld.conv1d(
        x,
        weight,
        out=x,
        offsets=table(device, [0, 3, 4]),
        slots=table(device, [2, 0]),
        null_slot=0,
        num_accepted_tokens=table(device, [2, 1]),
        state_pool=pool.mT,
    )
    expected = convolve(inputs[None, :3].mT, weight, earlier=before[None, 2, 1:4].mT, silu=True)
    assert_near(x[:3], expected[0].T)
    assert torch.equal(pool[2], torch.cat([before[2, 2:4], inputs[:3]]))
    assert torch.equal(pool[:2], before[:2]) and not x[3].any()


def normalised(x, width):
    return functional.rms_norm(x.double().unflatten(-1, (-1, width)), (width,), eps=0.1).flatten(-2)


def test_gated_norm(device):
    (x, z), gamma = values(device, 2, 3, 64).chunk(2, -1), values(device, 32)
    gate = functional.silu(z.double())
    assert_near(warpweld.gated_norm(x, z, gamma, 0.1, groups=2), normalised(x * gate, 16) * gamma)
    heads = (it.unflatten(-1, (4, 8)) for it in (x, z))
    y = warpweld.gated_norm(*heads, gamma[:8], 0.1, per_head=True, gate_last=True)
    assert_near(y.flatten(-2), normalised(x, 8) * gate * gamma[:8].repeat(4))


def test_a_gated_norm_that_spans_ranks(device):
    (x, z), gamma = values(device, 2, 3, 32), values(device, 32)
    halves = list(zip(*(it.chunk(2, -1) for it in (x, z, gamma)), strict=True))
    sums = sum(warpweld.gated_norm_sums(x, z) for x, z, _ in halves)
    y = [warpweld.gated_norm(*half, 0.1, take_sums=sums, summed_channels=32) for half in halves]
    assert_near(torch.cat(y, 1), normalised(x * functional.silu(z.double()), 32) * gamma)


def test_leading_axes_that_do_not_merge_are_refused(device):
    x = values(device, 2, 4, 16)[:, :3]
    with pytest.raises(warpweld.Error, match="`input` has shape .* make it contiguous"):
        warpweld.gated_norm(x, x, x[0, 0], 0.1)
