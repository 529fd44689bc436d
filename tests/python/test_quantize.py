"""The quantizers against their formulas in PyTorch, which runs on the CPU to divide exactly."""

import pytest
import torch
from operator_cases import assert_same_bits, table, values
from quantizer_formulas import E2M1, E2M1_VALUES, E4M3, E8M0, amax, in_layout, numbers, rounded
from torch.nn import functional
from torch.testing import assert_close

import warpweld
from warpweld import Quantized, Quantizer


def assert_quantizes(result, x, dtype, scales):
    """`scales` multiply the codes, and have one column for each run of elements that shares one."""
    x, scales = x.cpu().float(), scales.repeat_interleave(x.shape[-1] // scales.shape[-1], -1)
    assert result.codes.dtype == dtype
    # A value within a rounding error of a tie may go either way.
    low, high = (rounded(x / scales * factor, dtype) for factor in (1 - 1e-6, 1 + 1e-6))
    codes = numbers(result.codes)
    assert ((codes == low) | (codes == high)).all()
    assert_close(warpweld.dequantize(result).cpu(), codes * scales)


@pytest.mark.parametrize(("format", "dtype"), [("int8", torch.int8), ("fp8", E4M3)])
def test_static_scales_in_both_directions(device, format, dtype):
    x, scale = values(device, 3, 24), torch.tensor(32.0, device=device)
    for to in (Quantizer(format, encode_scale=scale), Quantizer(format, decode_scale=1 / scale)):
        result = warpweld.quantize(x, to)
        assert result.scales is None
        assert_quantizes(result, x, dtype, torch.tensor([1 / 32]))


@pytest.mark.parametrize(
    ("format", "dtype", "largest", "width"),
    [
        ("int8_per_token", torch.int8, 127, 256),
        ("fp8_per_token", E4M3, 448, 256),
        ("fp8_per_group", E4M3, 448, 128),
    ],
)
def test_scales_of_f32(device, format, dtype, largest, width):
    x = values(device, 2, 3, 264)[..., :256]
    result, scales = warpweld.quantize(x, format), amax(x, width) / largest
    assert_close(result.scales.cpu(), scales)
    assert_quantizes(result, x, dtype, scales)


def test_fp8_per_block(device):
    x = values(device, 130, 128)
    scales = torch.stack([amax(rows, 128).amax(0) for rows in x.split(128)]) / 448
    result = warpweld.quantize(x, "fp8_per_block")
    assert_close(result.scales.cpu(), scales)
    assert_quantizes(result, x, E4M3, scales.repeat_interleave(128, 0)[:130])


@pytest.mark.parametrize("rule", [None, "floor"])
@pytest.mark.parametrize(("format", "dtype", "largest"), [("mxfp4", E2M1, 6), ("mxfp8", E4M3, 448)])
def test_mx(device, format, dtype, largest, rule):
    x = values(device, 5, 96)
    exponents = (amax(x, 32) / largest).log2().ceil()
    if rule == "floor":
        exponents = amax(x, 32).log2().floor() - (largest.bit_length() - 1)
    result = warpweld.quantize(x, Quantizer(format, rule=rule))
    assert result.scales.dtype == E8M0
    assert torch.equal(result.scales.view(torch.uint8).cpu() - 127.0, exponents)
    assert_quantizes(result, x, dtype, exponents.exp2())


@pytest.mark.parametrize(
    ("serves", "axes"), [(None, ()), ("tensor", (0, 1, 2)), ("entry", (1, 2)), ("row", (2,))]
)
def test_nvfp4(device, serves, axes):
    x = values(device, 2, 3, 32)
    if serves is None:
        scale = torch.tensor([64.0])
        to = Quantizer("nvfp4", decode_scale=1 / scale.to(device))
    else:
        scale = 2688 / x.cpu().float().abs().amax(axes, keepdim=True)
        to = Quantizer("nvfp4", compute_global_scale=serves)
    result = warpweld.quantize(x, to)
    if serves is not None:
        assert_close(result.encode_scale.cpu(), scale.flatten())
    assert result.scales.dtype == E4M3
    assert_close(numbers(result.scales), amax(x, 16) / 6 * scale, rtol=0.0625, atol=0)
    assert_quantizes(result, x, E2M1, numbers(result.scales) / scale)


@pytest.mark.parametrize(
    "layout", ["tiles128x4", "tiles8x4", "packed", "column_major", "column_major_unpadded"]
)
def test_layouts(device, layout):
    x, has_bytes = values(device, 2, 9, 640), not layout.startswith("column_major")
    scales = amax(x, 128) / 448
    linear = (scales.log2().ceil() + 127).byte() if has_bytes else scales
    result = warpweld.quantize(x, Quantizer("fp8_per_group", layout))
    assert result.scales.dtype == (E8M0 if has_bytes else torch.float32)
    assert_close(result.scales.view(linear.dtype).cpu(), in_layout(linear, layout))
    assert_quantizes(result, x, E4M3, scales.log2().ceil().exp2() if has_bytes else scales)

    moved = warpweld.interleave_scales(linear.to(device), layout)
    assert torch.equal(moved.cpu(), in_layout(linear, layout))
    assert torch.equal(warpweld.deinterleave_scales(moved, layout, linear.shape).cpu(), linear)


def test_the_options_of_per_token_formats(device):
    x, bounds = values(device, 3, 16), torch.tensor([-0.5, 1.0], device=device)
    x[0] = 0
    to = Quantizer("fp8_per_token", clamp=bounds, row_sums=True, min_scale=True)
    result, clamped = warpweld.quantize(x, to), x.float().clamp(-0.5, 1.0)
    assert_close(result.row_sums, clamped.sum(1))
    scales = (amax(clamped, 16) / 448).clamp(min=1 / 229376)
    assert_close(result.scales.cpu(), scales, rtol=1e-6, atol=0)


def test_the_options_of_groups(device):
    to = Quantizer("fp8_per_group", eps=448 * 3.0, power_of_two_scales=True)
    assert warpweld.quantize(values(device, 1, 128), to).scales.item() == 4


def test_rows_that_end_inside_a_block(device):
    x = E2M1_VALUES.flip(0).repeat(3)[None, :21].to(device)
    for padded, width in ((None, 11), (64, 32)):
        result = warpweld.quantize(x, Quantizer("nvfp4", padded_columns=padded))
        assert torch.equal(numbers(result.codes), functional.pad(x.cpu(), (0, 2 * width - 21)))
        assert torch.equal(warpweld.dequantize(result), x)


def test_given_tensors_of_bytes_and_row_counts(device):
    x, counts = E2M1_VALUES.repeat(2, 2, 4).to(device), table(device, [2, 1])
    codes, scales = (torch.ones(2, 2, it, dtype=torch.uint8, device=device) for it in (16, 1))
    result = warpweld.quantize(x, "mxfp4", out=Quantized("mxfp4", codes, scales), row_counts=counts)
    assert result.codes is codes and scales.flatten().tolist() == [127, 127, 127, 0]
    y = warpweld.dequantize(result, out=torch.zeros_like(x, dtype=torch.float16), row_counts=counts)
    x[1, 1] = 0
    assert torch.equal(y, x.half())


def test_an_earlier_result_as_out_describes_the_new_values(device):
    x = values(device, 2, 32, dtype=torch.float32)
    to = Quantizer("nvfp4", compute_global_scale="tensor")
    earlier = warpweld.quantize(x / 100, to)
    warpweld.quantize(x, to, out=earlier)
    assert (warpweld.dequantize(earlier) - x).norm() < 0.2 * x.norm()
    for other in "nvfp4", to._replace(compute_global_scale="row"):
        with pytest.raises(warpweld.Error, match="`encode_scale` of `out`"):
            warpweld.quantize(x, other, out=earlier)

    to = Quantizer("int8_per_token", row_sums=True)
    earlier = warpweld.quantize(x / 100, to)
    warpweld.quantize(x, to, out=earlier)
    assert_close(earlier.row_sums, x.sum(1))
    with pytest.raises(warpweld.Error, match="`row_sums` of `out`"):
        warpweld.quantize(x, "int8_per_token", out=earlier)


def test_an_fp8_input(device):
    codes, scale = values(device, 3, 32, dtype=E4M3), torch.tensor([0.25], device=device)
    expected = warpweld.quantize(codes.float() * scale, "mxfp4")
    for options in ({"input_decode_scale": scale}, {"input_encode_scale": 1 / scale}):
        result = warpweld.quantize(codes, "mxfp4", **options)
        assert_same_bits([result.codes, result.scales], [expected.codes, expected.scales])
        assert_quantizes(
            result, codes.float() * scale, E2M1, (amax(codes, 32) / 24).log2().ceil().exp2()
        )


def test_scales_in_another_layout_are_refused(device):
    x = torch.randn(8, 512, dtype=torch.bfloat16, device=device)
    by_column = warpweld.quantize(x, warpweld.Quantizer("fp8_per_group", layout="column_major"))
    with pytest.raises(warpweld.Error, match="stores 8 by 4"):
        warpweld.dequantize(by_column._replace(layout="linear"))
    with pytest.raises(warpweld.Error, match="stores 8 by 4"):
        warpweld.quantize(x, warpweld.Quantizer("fp8_per_group", scales=by_column.scales))
