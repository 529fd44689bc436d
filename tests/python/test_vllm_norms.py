"""vLLM's own norm layers with the plugin, against vLLM's PyTorch code."""

# ruff: noqa: E402, F401, F811

from unittest import mock

import pytest
import torch
from vllm_harness import environment

import warpweld

environment.require()

from vllm import ir
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm_harness.fixtures import vllm_log

OPS = (ir.ops.rms_norm, ir.ops.fused_add_rms_norm)


@pytest.fixture
def run():
    """Checks a layer under the default priorities, and returns how often it called warpweld."""
    config = VllmConfig()

    def run(layer, *inputs):
        with OPS[0].set_priority(["native"]), OPS[1].set_priority(["native"]):
            expected = layer(*inputs)
        with (
            config.kernel_config.ir_op_priority.set_priority(),
            mock.patch.object(warpweld, "rms_norm", wraps=warpweld.rms_norm) as ours,
        ):
            found = layer(*inputs)
        torch.testing.assert_close(found, expected, **OPS[0].get_tolerance(inputs[0].dtype))
        return ours.call_count

    with set_current_vllm_config(config), torch.inference_mode():
        yield run


def seeded(layer, device, dtype):
    layer.to(device, dtype).weight.normal_(float(isinstance(layer, RMSNorm)), 0.3)
    return layer


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"), [(RMSNorm, {}), (RMSNorm, {"has_weight": False}), (GemmaRMSNorm, {})]
)
def test_the_layers_run_on_warpweld(device, run, kind, options, has_residual, dtype):
    inputs = torch.randn(1 + has_residual, 3, 72, dtype=dtype, device=device)
    assert run(seeded(kind(72, 1e-2, **options), device, dtype), *inputs) == 1


@pytest.mark.parametrize("shape", [(16,), (0, 16), (2, 3, 2, 16)])
def test_any_number_of_axes(device, run, shape):
    x, residual = torch.randn(2, *shape, device=device)
    layer = seeded(RMSNorm(16), device, torch.float32)
    assert run(layer, x) == run(layer, x, residual) == 1


def test_the_heads_of_q_within_qkv(device, run):
    q = torch.randn(3, 6, 16, device=device)[:, :4]
    assert run(seeded(RMSNorm(16), device, torch.float32), q) == 1


@pytest.mark.parametrize(
    ("options", "inputs", "reason"),
    [
        ({"var_hidden_size": 8}, lambda x: [x], "only a part of each row"),
        ({}, lambda x: [x.double()], "its input is torch.float64"),
        ({}, lambda x: [x.mT], "the rows of its input are not dense"),
        ({"dtype": torch.float16}, lambda x: [x], "its weight is torch.float16"),
        ({}, lambda x: [x.half(), x], "its residual differs"),
        ({}, lambda x: [x, x.clone().mT], "the rows of its residual are not dense"),
    ],
)
def test_other_norms_are_left_to_vllm(device, run, vllm_log, options, inputs, reason):
    layer = RMSNorm(16, **options).to(device)
    assert run(layer, *inputs(torch.randn(16, 16, device=device))) == 0
    assert f"warpweld leaves an RMSNorm to vLLM, because {reason}" in vllm_log.text
