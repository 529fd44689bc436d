"""FlashInfer's functions for one GPU, and every signature. `ranks` has the all-reduce's results."""

import ast
import inspect

import peer_sources
import pytest
import torch
from operator_cases import values
from quantizer_formulas import E2M1, E4M3, amax, in_layout, numbers
from torch.nn import functional
from torch.testing import assert_close

import warpweld
from warpweld.compat import flashinfer

FUNCTIONS = {
    "rmsnorm": "norm/__init__.py",
    "gemma_rmsnorm": "norm/__init__.py",
    "fused_add_rmsnorm": "norm/__init__.py",
    "silu_and_mul": "activation.py",
    "fp4_quantize": "quantization/fp4_quantization.py",
    "mxfp8_quantize": "quantization/fp8_quantization.py",
    "create_allreduce_fusion_workspace": "comm/allreduce.py",
    "allreduce_fusion": "comm/allreduce.py",
}
CONSTANTS = {
    "AllReduceFusionPattern": "comm/trtllm_ar.py",
    "QuantizationSFLayout": "comm/trtllm_ar.py",
    "SfLayout": "tllm_enums.py",
}


def definition(source, name):
    return next(node for node in ast.parse(source).body if getattr(node, "name", None) == name)


def both_definitions(name, file):
    """Ours and FlashInfer's, which is only read, because importing it needs CUDA's libraries."""
    sources = inspect.getsource(getattr(flashinfer, name)), peer_sources.read("flashinfer", file)
    return [definition(source, name) for source in sources]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signatures_are_the_published_ones(name):
    ours, theirs = (function.args for function in both_definitions(name, FUNCTIONS[name]))
    for node in (*ast.walk(ours), *ast.walk(theirs)):
        if isinstance(node, ast.arg):
            node.annotation = None
    assert ast.unparse(ours) == ast.unparse(theirs)


@pytest.mark.parametrize("name", CONSTANTS)
def test_constants_are_the_published_ones(name):
    ours, theirs = (
        {ast.unparse(node) for node in found.body if isinstance(node, ast.Assign)}
        for found in both_definitions(name, CONSTANTS[name])
    )
    assert ours == theirs and ours


def rms_norm(x, gamma, eps=1e-6):
    return functional.rms_norm(x.float(), x.shape[-1:], gamma.float(), eps).to(x.dtype)


def test_norms(device):
    heads, gamma = values(device, 3, 5, 32)[:, 1:4], values(device, 32)
    assert_close(flashinfer.rmsnorm(heads, gamma), rms_norm(heads, gamma))
    x, residual, out = values(device, 3, 3, 32)
    assert flashinfer.gemma_rmsnorm(x, gamma, 0.5, out, False) is out
    assert_close(out, rms_norm(x, gamma.float() + 1, 0.5))
    z = x + residual
    assert flashinfer.fused_add_rmsnorm(x, residual, gamma) is None
    assert_close((x, residual), (rms_norm(z, gamma), z))


def test_silu_and_mul(device):
    x = values(device, 2, 3, 48)
    gate, up = x.float().chunk(2, -1)
    assert_close(flashinfer.silu_and_mul(x), (functional.silu(gate) * up).bfloat16())


def assert_fp4(codes, steps):
    """`steps` are the values over their scales. Each code must be as near as any other."""
    assert codes.dtype == torch.uint8
    candidates = numbers(torch.arange(256, dtype=torch.uint8).view(E2M1))
    nearest = (steps[..., None] - candidates).abs().amin(-1)
    assert_close((numbers(codes.view(E2M1)) - steps).abs(), nearest, rtol=0, atol=1e-5)


def stored(scales, layout):
    return scales if layout == "linear" else in_layout(scales[None], layout)[0]


@pytest.mark.parametrize(
    ("layout", "options", "shape"),
    [
        ("tiles128x4", {}, (128, 8)),
        ("tiles8x4", {"is_sf_8x4_layout": True, "is_global_scale_inversed": True}, (16, 8)),
        ("linear", {"is_sf_swizzled_layout": False, "batch_invariant": True}, (10, 5)),
    ],
)
@pytest.mark.parametrize("rows", [1, 10])
def test_nvfp4(device, layout, options, shape, rows):
    x, factor = values(device, 2, 5, 80), torch.arange(3.0, 3 + rows)[:, None].remainder(7).exp2()
    given = 1 / factor if options.get("is_global_scale_inversed") else factor
    codes, scales = flashinfer.fp4_quantize(x, given.flatten(), **options)
    linear = (factor * (amax(x.view(10, 80), 16) * (1 / 6))).to(E4M3)
    assert (codes.shape, scales.shape) == ((2, 5, 40), shape)
    assert_close(scales.cpu(), stored(linear.view(torch.uint8), layout))
    steps = x.view(10, 80).cpu() * factor / linear.float().repeat_interleave(16, -1)
    assert_fp4(codes.view(10, 40), steps)


def test_mxfp4_of_a_column_major_matrix(device):
    x = values(device, 3, 64)
    codes, scales = flashinfer.fp4_quantize(x.T, None, 32, True, False)
    exponents = (amax(x, 32) / 6).log2().ceil()
    assert_close(scales.T.cpu(), (exponents + 127).byte())
    assert_fp4(codes.T, x.cpu() / exponents.exp2().repeat_interleave(32, -1))


@pytest.mark.parametrize("width", [16, 32])
def test_fp8_codes_count_for_six_times_their_value_over_the_global_scale(device, width):
    x, factor = values(device, 3, 64).to(E4M3), torch.tensor([4.0], device=device)
    codes, scales = flashinfer.fp4_quantize(x, factor, width, width == 32, False)
    expected = amax(x, width) if width == 16 else amax(x, width).log2().ceil().exp2()
    assert_close(scales.view(E4M3 if width == 16 else torch.float8_e8m0fnu).cpu().float(), expected)
    assert_fp4(codes, 6 * x.cpu().float() / expected.repeat_interleave(width, -1))


@pytest.mark.parametrize(
    ("layout", "options", "columns"),
    [
        ("tiles128x4", {}, 96),
        ("tiles8x4", {"sf_swizzle_layout": flashinfer.SfLayout.layout_8x4}, 96),
        ("linear", {"is_sf_swizzled_layout": False, "alignment": 128}, 128),
    ],
)
def test_mxfp8(device, layout, options, columns):
    x = values(device, 2, 3, 96)
    codes, scales = flashinfer.mxfp8_quantize(x, **options)
    exponents = (amax(x, 32) / 448).log2().ceil()
    linear = functional.pad(exponents.view(6, 3) + 127, (0, columns // 32 - 3)).byte()
    assert_close(scales.cpu(), stored(linear, layout).flatten())
    steps = functional.pad(x.cpu() / exponents.exp2().repeat_interleave(32, -1), (0, columns - 96))
    assert_close(codes.cpu().view(torch.uint8), steps.to(E4M3).view(torch.uint8))
    assert codes.dtype == E4M3


def test_no_rows(device):
    x = values(device, 0, 32)
    assert [it.shape for it in flashinfer.fp4_quantize(x)] == [(0, 16), (0, 4)]
    assert [it.shape for it in flashinfer.mxfp8_quantize(x)] == [(0, 32), (0,)]


def test_compiling(device):
    def layer(x, residual, gamma, factor):
        flashinfer.fused_add_rmsnorm(x, residual, gamma)
        y = flashinfer.silu_and_mul(flashinfer.rmsnorm(x, gamma))
        codes, scales = flashinfer.mxfp8_quantize(y)
        return *flashinfer.fp4_quantize(y, factor), codes.view(torch.uint8), scales, residual

    tensors = [*values(device, 2, 3, 64), values(device, 64), torch.ones(1, device=device)]
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    assert_close(compiled(*(it.clone() for it in tensors)), layer(*tensors), rtol=0, atol=0)


def test_what_cannot_be_honoured_is_an_error(device, monkeypatch):
    x, gamma = values(device, 2, 32), values(device, 32)
    create = flashinfer.create_allreduce_fusion_workspace
    for message, call in {
        "`backend` is 'cuda'": lambda: flashinfer.rmsnorm(x, gamma, backend="cuda"),
        "needs a gradient": lambda: flashinfer.rmsnorm(x, torch.nn.Parameter(gamma)),
        "`sf_vec_size` is 32": lambda: flashinfer.fp4_quantize(x, None, 32),
        "`nvfp4_4over6` is given": lambda: flashinfer.fp4_quantize(x, nvfp4_4over6=object()),
        "whole 32s": lambda: flashinfer.mxfp8_quantize(x[:, :16]),
        "`sf_swizzle_layout` is 3": lambda: flashinfer.mxfp8_quantize(x, sf_swizzle_layout=3),
        "`backend` is 'specialized'": lambda: create("specialized"),
        "`top_k` is only for": lambda: create(top_k=2),
        "`workspace` must come from": lambda: flashinfer.allreduce_fusion(x, object(), 0),
    }.items():
        with pytest.raises(warpweld.Error, match=message):
            call()
    monkeypatch.setenv("FLASHINFER_NVFP4_4OVER6", "1")
    with pytest.raises(warpweld.Error, match="FLASHINFER_NVFP4_4OVER6"):
        flashinfer.fp4_quantize(x)
    assert flashinfer.fp4_quantize(x, nvfp4_4over6=None)[0].shape == (2, 16)
