"""The norms, the activations and the MoE finalize, against PyTorch's formulas."""

import pytest
import torch
from operator_cases import assert_same_bits, table, values
from torch.nn import functional
from torch.testing import assert_close

import warpweld

FLOATS = [torch.bfloat16, torch.float16, torch.float32]


def rms_norm(x, gamma, eps):
    return functional.rms_norm(x.float(), x.shape[-1:], gamma.float(), eps).to(x.dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_rms_norm_updates_its_residual(device, dtype):
    x, residual = values(device, 2, 2, 3, 72, dtype=dtype)
    gamma, z = values(device, 72, dtype=dtype), x + residual
    assert_close(warpweld.rms_norm(x, gamma, 0.1, residual=residual), rms_norm(z, gamma, 0.1))
    assert torch.equal(residual, z)


def test_the_whole_epilogue(device):
    x, branch, residual, z, y = values(device, 5, 3, 40, dtype=torch.float32)
    bias, inner, gamma, beta = values(device, 4, 40, dtype=torch.float32)
    before = residual.clone()
    returned = warpweld.norm(
        x,
        bias=bias,
        sandwich_gamma=inner,
        sandwich_eps=0.3,
        branch=branch,
        own_factor=2.0,
        branch_factor=0.25,
        scale=3.0,
        residual_from=residual,
        residual_out=z,
        gamma=gamma,
        eps=0.1,
        layer_norm=True,
        weight_bias=1.0,
        beta=beta,
        out=y,
        dependent_launch=False,
    )
    expected = (rms_norm(x + bias, 1 + inner, 0.3) * 2 + branch * 0.25) * 3 + before
    assert returned is y and torch.equal(residual, before)
    assert_close(z, expected)
    assert_close(y, functional.layer_norm(expected, (40,), 1 + gamma, beta, 0.1))


def test_layer_norm_with_f32_operands(device):
    x, gamma = values(device, 3, 24), values(device, 24, dtype=torch.float32)
    residual = values(device, 3, 24, dtype=torch.float32)
    z = residual + x
    y = warpweld.layer_norm(x, gamma, 1e-5, residual=residual)
    assert torch.equal(residual, z)
    assert_close(y, functional.layer_norm(z, (24,), gamma).bfloat16())


VIEWS = {
    "one row": lambda it: it[0, 0, 0],
    "heads within a row": lambda it: it[:, :, 1:3],
    "transposed heads": lambda it: it[:, :, :3].transpose(1, 2),
    "unaligned rows": lambda it: it[0, :, 0, 1:14],
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_need_no_copy(device, name):
    whole = values(device, 2, 5, 4, 16)
    x, expected = VIEWS[name](whole), whole.clone()
    gamma = values(device, x.shape[-1])
    y = warpweld.rms_norm(x, gamma, 1e-6)
    assert_close(y, rms_norm(x, gamma, 1e-6))
    VIEWS[name](expected).copy_(y)
    warpweld.rms_norm(x, gamma, 1e-6, out=x)
    assert torch.equal(whole, expected)


def test_an_expanded_input(device):
    x, residual = values(device, 16).expand(3, 16), values(device, 3, 16)
    assert torch.equal(warpweld.norm(x, residual_from=residual), x + residual)


def test_row_counts_leave_the_other_rows(device):
    x = values(device, 2, 3, 16)
    y, expected = torch.zeros_like(x), x * 2
    warpweld.norm(x, scale=2.0, row_counts=table(device, [3, 1]), out=y)
    expected[1, 1:] = 0
    assert torch.equal(y, expected)


def gelu_tanh(x):
    return functional.gelu(x, approximate="tanh")


GATES = {
    "swiglu": functional.silu,
    "geglu_tanh": gelu_tanh,
    "geglu_erf": functional.gelu,
    "sigmoid_gate": torch.sigmoid,
}
PLAIN = {
    "gelu_tanh": gelu_tanh,
    "gelu_erf": functional.gelu,
    "relu_squared": lambda x: x.relu() ** 2,
}


@pytest.mark.parametrize("name", GATES)
def test_gated_activations(device, name):
    x = values(device, 2, 3, 48, dtype=torch.float32)
    gate, up = x.chunk(2, -1)
    assert_close(warpweld.activation(x, name), GATES[name](gate) * up)
    joined = warpweld.activation(gate, name, up=up, gate_factor=0.5, join_heads=True)
    assert_close(joined, (GATES[name](gate * 0.5) * up).flatten(1))


@pytest.mark.parametrize("name", PLAIN)
def test_activations_with_no_gate(device, name):
    x, bias = values(device, 3, 21, dtype=torch.float32), values(device, 21, dtype=torch.float32)
    assert_close(warpweld.activation(x, name, bias=bias), PLAIN[name](x + bias))


def test_clamped_swiglu(device):
    x = values(device, 3, 32, dtype=torch.float32)
    gate, up = x[:, ::2].clamp(max=0.7), x[:, 1::2].clamp(-0.7, 0.7)
    y = warpweld.activation(x, "clamped_swiglu", alpha=1.702, limit=0.7)
    assert_close(y, (up + 1) * gate * torch.sigmoid(1.702 * gate))


@pytest.mark.parametrize("gate_name", ["shared_gate", "shared_gate_logits"])
def test_moe_finalize(device, gate_name):
    outputs, shared, residual = values(device, 3, 3, 32, dtype=torch.float32)
    indices = table(device, [[2, 0, 1], [-1, 1, 2]]).T
    weights, gate = values(device, 3, 3, dtype=torch.float32).split([2, 1], 1)
    routed = (outputs[indices.long()] * (weights * (indices >= 0))[..., None]).sum(1)
    factor = gate if gate_name == "shared_gate" else gate.sigmoid()
    z, gamma = routed * 2 + shared * factor + residual, values(device, 32, dtype=torch.float32)
    y = warpweld.moe_finalize(
        outputs,
        indices,
        weights=weights,
        factor=2.0,
        shared=shared,
        residual=residual,
        gamma=gamma,
        eps=0.1,
        **{gate_name: gate},
    )
    assert_close(residual, z)
    assert_close(y, rms_norm(z, gamma, 0.1))


def test_moe_finalize_by_token(device):
    outputs = values(device, 3, 2, 32)
    assert torch.equal(warpweld.moe_finalize(outputs), outputs.sum(1))


FUSED = {
    "norm": lambda x, **options: warpweld.rms_norm(x, x[0, 0], 1e-6, **options),
    "activation": lambda x, **options: warpweld.activation(x, "swiglu", **options),
    "moe_finalize": warpweld.moe_finalize,
    "gated_norm": lambda x, **options: warpweld.gated_norm(x[0], x[1], x[0, 0], 1e-6, **options),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_fused_quantizer_stores_the_codes_of_the_output(device, name):
    x = values(device, 2, 3, 64)
    y = torch.zeros_like(FUSED[name](x))
    both = FUSED[name](x, quantize="fp8_per_token", out=y)
    alone = FUSED[name](x, quantize="fp8_per_token")
    amax = y.float().abs().amax(-1, keepdim=True)
    assert torch.equal(y, FUSED[name](x))
    assert_close(both.scales, amax / 448)
    assert_close(both.codes.float() * both.scales, y.float(), rtol=0.07, atol=1e-3)
    assert_same_bits([alone.codes, alone.scales], [both.codes, both.scales])
