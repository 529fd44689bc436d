"""vLLM's own models with a gated delta net and the plugin, against transformers' in f32."""

# ruff: noqa: E402, F401, F811

from unittest import mock

import pytest
import torch
from vllm_harness import environment

environment.require()

from vllm.config import KVTransferConfig
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace
from vllm_harness.delta_runner import DeltaRunner, reference_model
from vllm_harness.fixtures import become_worker, vllm_log
from vllm_harness.runner import (
    A,
    B,
    C,
    Request,
    check_hybrid_pages,
    decode_in_a_cuda_graph,
    prompt,
)

from warpweld_vllm import pages

GRAPHS = {"cudagraph_mode": "FULL_DECODE_ONLY"}
PREFIX_CACHING = {"enable_prefix_caching": True, "mamba_block_size": 256}
ONE_USUAL_HEAD = {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


@pytest.fixture
def start(become_worker):
    def start(device, dtype=torch.float32, kind="qwen3_next", sizes=(), compilation=(), **options):
        reference = reference_model(kind, device, **dict(sizes))
        # The MLP's activation would need vLLM's compiled extension.
        compilation = {"custom_ops": ["none"], **dict(compilation)}
        become_worker(device, reference, dtype, compilation=compilation, **options)
        return DeltaRunner(reference, device)

    return start


@pytest.fixture
def start_deferred(start, monkeypatch):
    """Starts a model that defers its states, although its batches are small."""
    monkeypatch.setattr(pages, "MIN_DEFERRED_HEADS", 8)

    def start_deferred(device, dtype=torch.bfloat16, cache=(), **options):
        # Only speculation defers heads of other sizes.
        if device == "cpu" and not options.get("drafts"):
            options.setdefault("sizes", ONE_USUAL_HEAD)
        cache = {"mamba_ssm_cache_dtype": "float32", **dict(cache)}
        return start(device, dtype, cache=cache, **options)

    return start_deferred


def layer_of(runner):
    return runner.model.layers[0].linear_attn


def is_deferred(runner, slot):
    """Whether the slot has tokens in its ring, which a NaN in its first word says."""
    first, second = layer_of(runner).kv_cache[1][slot, 0, 0, :2].isnan().tolist()
    return first and not second


@pytest.mark.parametrize(
    ("kind", "dtype", "ssm_dtype"),
    [
        ("qwen3_next", torch.bfloat16, "auto"),
        ("qwen3_next", torch.float16, "float32"),
        ("olmo_hybrid", torch.float32, "auto"),
    ],
)
def test_prompts_in_pieces_beside_decoding(device, start, kind, dtype, ssm_dtype):
    runner = start(device, dtype, kind, cache={"mamba_ssm_cache_dtype": ssm_dtype})
    runner.step(prompt(A[:5], 5, 3), prompt(B[:2], 2, 1))
    runner.step(Request(A[:6], 1, [3]), prompt(B[:70], 68, 1), prompt(C[:1], 1, 7), padding=2)
    runner.step(Request(C[:2], 1, [7]), Request(A[:7], 1, [3]), prompt(B[:71], 1, 1))
    unused = [slot for slot in range(runner.pages.shape[1]) if slot not in (1, 3, 7)]
    assert (runner.pages[:, unused] == -1).all()


def test_a_convolution_with_its_channels_first(device, start, monkeypatch):
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", "DS")
    mamba_utils.get_conv_state_layout.cache_clear()
    try:
        runner = start(device)
        assert layer_of(runner).kv_cache[0].shape[-1] == 3
        runner.step(prompt(A[:5], 5, 2))
        runner.step(Request(A[:6], 1, [2]))
    finally:
        mamba_utils.get_conv_state_layout.cache_clear()


@pytest.mark.parametrize("drafts", [0, 1])
def test_padding_rows_touch_no_state(device, start, drafts):
    runner, new = start(device, drafts=drafts, compilation=GRAPHS), 1 + drafts
    slots, null = [2, 3][:new], [0] * new
    runner.step(prompt(A[:4], 4, *slots))
    row, empty = Request(A[: 4 + new], new, slots), Request([], 0, null)
    runner.step(row, Request(null, new, null), empty, padding=1)
    runner.step(Request(A[: 4 + 2 * new], new, slots, accepted=new))
    assert (runner.pages[:, :2] == -1).all()


@pytest.mark.parametrize(
    ("dtype", "defers"), [(torch.float32, False), (torch.bfloat16, False), (torch.float16, True)]
)
def test_speculation_continues_after_the_accepted_tokens(
    device, start, start_deferred, dtype, defers
):
    runner = (start_deferred if defers else start)(device, dtype, drafts=2)
    a, b, c = [1, 2, 3], [6, 5, 4], [7, 8, 9]
    runner.step(prompt(A[:3], 3, *a), prompt(B[:4], 4, *b))
    runner.step(Request(A[:4] + C[:2], 3, a), Request(B[:7], 3, b))
    # A short prompt may lie among the requests that decode.
    runner.step(
        Request(A[:6] + C[:1], 3, a), prompt(C[:2], 2, *c), Request(B[:9], 2, b, accepted=3)
    )
    runner.step(Request(A[:7], 1, a, accepted=2), Request(B[:12], 3, b, accepted=2))
    runner.step(Request(C[:4], 2, c))
    assert is_deferred(runner, 1) == defers
    assert (runner.pages[:, 2] == -1).all() == defers


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_prefix_caching_resumes_from_a_checkpoint(device, start, dtype):
    runner = start(device, dtype, cache=PREFIX_CACHING)
    runner.step(prompt(A[:3], 3, 1), prompt(B[:2], 2, 2))
    runner.step(Request(B[:3], 1, [2]), prompt(A[:70], 67, 1, checkpoint=(64, 4)))
    runner.step(Request(A[:71], 1, [1]), prompt(A[:67] + C[:4], 4, 4))
    assert (runner.pages[:, 0] == -1).all()


def test_deferred_states_among_prompts_and_padding(device, start_deferred):
    runner = start_deferred(device, compilation=GRAPHS)
    runner.step(prompt(A[:2], 2, 1))
    runner.step(Request(A[:3], 1, [1]), prompt(B[:2], 2, 2))
    # A prompt's piece of one token runs as a step, and the next piece must apply it.
    runner.step(Request(A[:4], 1, [1]), prompt(B[:3], 1, 2), Request([0], 1, [0]), padding=1)
    assert is_deferred(runner, 1) and is_deferred(runner, 2)
    # The first request has ended, and its slot goes to another as it is.
    runner.step(prompt(B[:6], 3, 2), prompt(C[:2], 2, 1))
    assert not is_deferred(runner, 1) and not is_deferred(runner, 2)
    runner.step(Request(B[:7], 1, [2]), Request(C[:3], 1, [1]))
    assert (runner.pages[:, [0, *range(3, runner.pages.shape[1])]] == -1).all()


def test_prefix_caching_copies_a_deferred_state_with_its_ring(device, start_deferred):
    runner = start_deferred(device, cache=PREFIX_CACHING)
    runner.step(prompt(A[:3], 3, 1))
    runner.step(Request(A[:4], 1, [1]))
    states = layer_of(runner).kv_cache
    # vLLM copies whole pages on a write to a shared one, and each state at the end of a block.
    # On a GPU, its own function for the former would compile a Triton kernel.
    if device == "cpu":
        copy_kv_cache_blocks_inplace(states, runner.pages.shape[1], [(1, 2)])
    else:
        runner.pages[:, 2] = runner.pages[:, 1]
    for state in states:
        state[3] = state[1]
    assert is_deferred(runner, 2) and is_deferred(runner, 3)
    # The checkpoint overwrites a deferred state.
    text = A[:4] + B[:67]
    runner.step(Request(A[:5], 1, [2]), prompt(text[:69], 65, 3, checkpoint=(64, 1)))
    runner.step(Request(text[:69], 1, [1]), Request(text[:70], 1, [3]))


def test_drafts_fill_a_ring_and_a_prompt_follows(device, start_deferred):
    runner, slots = start_deferred(device, kind="olmo_hybrid", drafts=7), range(1, 9)
    # vLLM captures its graphs on null slots, with counts that no earlier step explains.
    runner.step(Request([0] * 8, 8, [0] * 8, accepted=8))
    runner.step(prompt(A[:2], 2, *slots))
    runner.step(Request(A[:10], 8, slots))
    runner.step(Request(A[:13] + B[:5], 8, slots, accepted=8))
    runner.step(Request(A[:14] + C[:3], 4, slots, accepted=3))
    runner.step(prompt(A[:17], 3, *slots))


def test_a_hybrid_models_pages_have_room_for_the_ring(device, start_deferred):
    runner = start_deferred(device)
    assert layer_of(runner).kv_cache[1].shape[-1] > 128
    check_hybrid_pages(runner)
    plain = mamba_utils.MambaStateShapeCalculator.gated_delta_net_state_shape(1, 1, 8, 128, 128, 4)
    assert plain[1] == (8, 128, 128)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (
            {"cache": {"mamba_ssm_cache_dtype": "auto"}},
            "the fast kernel for deferred states takes no",
        ),
        ({"dtype": torch.float16}, "the fast kernel for deferred states takes only"),
        ({"drafts": 2, "cache": PREFIX_CACHING}, "prefix caching copies"),
        ({"drafts": 16}, "there are more than 15"),
        (
            {
                "kv_transfer_config": KVTransferConfig(
                    "SimpleCPUOffloadConnector", kv_role="kv_both"
                )
            },
            "a KV connector",
        ),
    ],
)
def test_some_configurations_defer_no_state(device, start_deferred, vllm_log, options, reason):
    vllm_log.set_level("INFO", "vllm")
    layer = layer_of(start_deferred(device, **options))
    assert layer.kv_cache[1].shape[-1] == layer.head_k_dim
    assert f"the gated delta net at every step, because {reason}" in vllm_log.text


def test_an_engine_for_few_requests_defers_no_state(device, start, vllm_log):
    vllm_log.set_level("INFO", "vllm")
    cache = {"mamba_ssm_cache_dtype": "float32"}
    check_hybrid_pages(start(device, torch.bfloat16, sizes=ONE_USUAL_HEAD, cache=cache))
    assert "because its largest batch has fewer than 256 heads" in vllm_log.text


def test_the_profile_run_has_no_metadata_and_touches_no_state(device, start):
    runner = start(device)
    assert runner.forward(None, 4).shape == (4, 32)
    assert (runner.pages == -1).all()


@pytest.mark.parametrize("defers", [False, True])
@pytest.mark.parametrize("drafts", [0, 2])
def test_decoding_in_a_cuda_graph(gpu, start, start_deferred, drafts, defers):
    start = start_deferred if defers else start
    runner = start(gpu, torch.bfloat16, drafts=drafts, compilation=GRAPHS)
    decode_in_a_cuda_graph(runner, drafts)
    assert is_deferred(runner, 1) == defers


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"sizes": {"linear_key_head_dim": 12, "linear_value_head_dim": 8}}, "its states are 8 by"),
        (
            {"additional_config": {"gdn_prefill_backend": "flashinfer"}},
            "the configuration asks for",
        ),
    ],
)
def test_a_layer_that_we_cannot_run_is_left_to_vllm(device, start, vllm_log, change, reason):
    layer = layer_of(start(device, **change))
    assert f"warpweld leaves the gated delta net to vLLM, because {reason}" in vllm_log.text
    with mock.patch.object(QwenGatedDeltaNetAttention, "_forward_core") as vllms_own:
        layer._forward_core("qkv", "b", "a", "out")
    vllms_own.assert_called_once_with("qkv", "b", "a", "out")
