"""vLLM's own Mamba-2 model with the plugin, against transformers' model in f32."""

# ruff: noqa: E402, F401, F811

from unittest import mock

import pytest
import torch
from vllm_harness import environment

environment.require()

from vllm.config import CacheConfig
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2, Mixer2RMSNormGated
from vllm.model_executor.models.mamba2 import Mamba2ForCausalLM
from vllm_harness.fixtures import become_worker, start, vllm_log
from vllm_harness.runner import (
    A,
    B,
    C,
    Request,
    check_hybrid_pages,
    decode_in_a_cuda_graph,
    prompt,
)


@pytest.mark.parametrize(
    ("dtype", "ssm_dtype"),
    [(torch.float32, "auto"), (torch.bfloat16, "auto"), (torch.float16, "float32")],
)
def test_prompts_in_pieces_beside_decoding(device, start, dtype, ssm_dtype):
    runner = start(device, dtype, cache={"mamba_ssm_cache_dtype": ssm_dtype})
    runner.step(prompt(A[:5], 5, 3), prompt(B[:2], 2, 1))
    runner.step(Request(A[:6], 1, [3]), prompt(B[:70], 68, 1), prompt(C[:1], 1, 7), padding=2)
    runner.step(Request(C[:2], 1, [7]), Request(A[:7], 1, [3]), prompt(B[:71], 1, 1))
    unused = [slot for slot in range(runner.pages.shape[1]) if slot not in (1, 3, 7)]
    assert (runner.pages[:, unused] == -1).all()


def test_a_wide_convolution_with_its_channels_first(device, start, monkeypatch):
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", "DS")
    mamba_utils.get_conv_state_layout.cache_clear()
    try:
        runner = start(device, sizes={"conv_kernel": 8})
        assert runner.model.layers[0].mixer.kv_cache[0].shape[-1] == 7
        runner.step(prompt(A[:5], 5, 2))
        runner.step(Request(A[:6], 1, [2]))
    finally:
        mamba_utils.get_conv_state_layout.cache_clear()


def test_padding_rows_touch_no_state(device, start):
    runner = start(device, compilation={"cudagraph_mode": "FULL_DECODE_ONLY"})
    runner.step(prompt(A[:4], 4, 2))
    runner.step(Request(A[:5], 1, [2]), Request([0], 1, [0]), Request([0], 1, [0]))
    runner.step(Request(A[:6], 1, [2]))
    assert (runner.pages[:, :2] == -1).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_speculation_continues_after_the_accepted_tokens(device, start, dtype):
    runner = start(device, dtype, drafts=2)
    a, b = [1, 2, 3], [6, 5, 4]
    runner.step(prompt(A[:4], 4, *a), prompt(B[:3], 3, *b))
    runner.step(Request(A[:5] + C[:2], 3, a), Request(B[:6], 3, b))
    runner.step(
        Request(A[:7] + C[:1], 3, a, accepted=1),
        Request(B[:8], 2, b, accepted=3),
        prompt(C[:5], 5, 7, 8, 9),
    )
    runner.step(
        Request(A[:8], 1, a, accepted=2),
        Request(B[:11], 3, b, accepted=2),
        Request(C[:7], 2, [7, 8, 9]),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_prefix_caching_resumes_from_a_checkpoint(device, start, dtype):
    runner = start(device, dtype, cache={"enable_prefix_caching": True, "mamba_block_size": 256})
    runner.step(prompt(A[:3], 3, 1))
    runner.step(prompt(B[:6], 6, 2), prompt(A[:14], 11, 1, checkpoint=(5, 4)))
    runner.step(Request(A[:15], 1, [1]), prompt(A[:8] + C[:4], 4, 4))
    assert (runner.pages[:, 0] == -1).all()


@pytest.mark.parametrize("caches_prefixes", [False, True])
def test_a_deferred_state_survives_vllms_copy_of_it(device, start, caches_prefixes):
    cache = {"enable_prefix_caching": True, "mamba_block_size": 256} if caches_prefixes else {}
    runner = start(device, torch.bfloat16, cache=cache)
    runner.step(prompt(A[:3], 3, 1))
    runner.step(Request(A[:4], 1, [1]))
    for mixer in runner.mixers.values():
        assert mixer.kv_cache[1].shape[-1] > mixer.ssm_state_size
        for state in mixer.kv_cache:
            state[2], state[3] = state[1], state[1]
    runner.step(Request(A[:5], 1, [2]), prompt(A[:4] + B[:3], 3, 3))


def test_a_hybrid_models_pages_have_room_for_the_ring(device, start):
    runner = start(device, torch.bfloat16)
    check_hybrid_pages(runner)
    assert Mamba2ForCausalLM.get_mamba_state_shape_from_config(runner.config)[1] == (4, 16, 16)


def test_speculation_with_prefix_caching_defers_no_state(device, start, vllm_log):
    vllm_log.set_level("INFO", "vllm")
    cache = {"enable_prefix_caching": True, "mamba_block_size": 256}
    runner = start(device, torch.bfloat16, drafts=2, cache=cache)
    assert all(it.kv_cache[1].shape[-1] == it.ssm_state_size for it in runner.mixers.values())
    assert "at every step, because prefix caching" in vllm_log.text


def test_the_profile_run_has_no_metadata_and_touches_no_state(device, start):
    runner = start(device)
    assert runner.forward(None, 4).shape == (4, 32)
    assert (runner.pages == -1).all()


@pytest.mark.parametrize("drafts", [0, 2])
def test_decoding_in_a_cuda_graph(gpu, start, drafts):
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY"}
    runner = start(gpu, torch.bfloat16, drafts=drafts, compilation=graphs)
    decode_in_a_cuda_graph(runner, drafts)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"ssm_state_size": 12}, "its states are 8 by 12"),
        ({"ssm_state_size": 264}, "its states are 8 by 264"),
        ({"conv_kernel_size": 9}, "its convolution has more than 8 taps"),
        ({"activation": "gelu"}, "its activation is gelu"),
        ({"cache_config": CacheConfig(use_replayssm=True)}, "ReplaySSM"),
    ],
)
def test_a_mixer_beyond_the_limits_is_left_to_vllm(device, start, vllm_log, change, reason):
    start(device)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_heads": 2, "head_dim": 8}
    usual = {"ssm_state_size": 8, "conv_kernel_size": 4, "use_conv_bias": True, "use_bias": False}
    mixer = MambaMixer2(**sizes, **usual | change)
    assert f"warpweld leaves the Mamba-2 mixer to vLLM, because {reason}" in vllm_log.text
    with mock.patch.object(MambaMixer2, "conv_ssm_forward") as vllms_own:
        mixer.conv_ssm_forward("projected", "output")
    vllms_own.assert_called_once_with("projected", "output")


@pytest.mark.parametrize(
    ("width", "groups", "has_norm", "is_ours"),
    [(64, 1, True, True), (96, 4, True, True), (20, 1, False, True), (24, 2, True, False)],
)
def test_the_gated_norm(device, start, vllm_log, width, groups, has_norm, is_ours):
    start(device)
    with torch.device(device):
        norm = Mixer2RMSNormGated(width, groups, has_norm, eps=1e-3)
        x, gate = torch.randn(5, width), torch.randn(5, 3 * width)[:, :width]
    if has_norm:
        norm.weight.normal_()
    torch.testing.assert_close(norm(x, gate), norm.forward_native(x, gate))
    assert norm.runs_on_warpweld == is_ours
    assert ("leaves the gated norm to vLLM" in vllm_log.text) != is_ours
