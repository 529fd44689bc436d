"""One of two tensor-parallel ranks. It prints the name of each check that has passed."""

# ruff: noqa: E402

import contextlib
import functools
import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch
import torch.nn.functional as F

import warpweld
from warpweld.compat.flashinfer import comm

from . import environment, old_torch

# NCCL refuses two ranks on one GPU, so vLLM's own all-reduce is gloo's here.
os.environ.update(VLLM_DISABLE_PYNCCL="1", VLLM_ALLREDUCE_USE_SYMM_MEM="0")
environment.load()

from vllm.distributed import get_tp_group, graph_capture, tensor_model_parallel_all_reduce

from .runner import Request, Runner, configure, reference_model, worker

TOKENS = [(7 * i * i + 3) % 64 for i in range(20)]


def import_fusion_pass() -> None:
    """vLLM defines its fused operator only beside FlashInfer, so this gives it an empty one."""
    package, module = ModuleType("flashinfer"), ModuleType("flashinfer.comm")
    package.__spec__, package.comm = ModuleSpec("flashinfer", None), module
    module.AllReduceFusionPattern = comm.AllReduceFusionPattern
    module.allreduce_fusion = module.create_allreduce_fusion_workspace = None
    sys.modules.update({"flashinfer": package, "flashinfer.comm": module})
    importlib.import_module("vllm.compilation.passes.fusion.allreduce_rms_fusion")
    del sys.modules["flashinfer"], sys.modules["flashinfer.comm"]


def counted(owner, name):
    return mock.patch.object(owner, name, wraps=getattr(owner, name))


def all_reduce(runner, rank):
    group = get_tp_group().device_communicator.warpweld_group
    values = torch.arange(48, device=runner.device).view(2, 3, 8)
    ours = [values.bfloat16(), values.half().mT, values.float().view(-1), values[:0].float()]
    with counted(group, "all_reduce") as calls:
        for addend in (*ours, values, values[1, 1, 1].float()):
            total = tensor_model_parallel_all_reduce(addend * (rank + 1))
            torch.testing.assert_close(total, addend * 3, rtol=0, atol=0)
    assert calls.call_count == len(ours)


def model(runner, rank):
    runner.step(Request(TOKENS[:5], 5, [1], is_prompt=True))
    runner.step(Request(TOKENS[:6], 1, [1]), Request(TOKENS[9:12], 3, [2], is_prompt=True))


def compiled_model(runner, rank):
    runner.forward(None, 8)
    with (
        counted(comm, "allreduce_fusion") as fused,
        counted(warpweld, "mamba2_mixer_step") as steps,
    ):
        model(runner, rank)
    # In each of two batches, both layers end with an all-reduce and a norm.
    assert (fused.call_count, steps.call_count) == (4, 2)


def fused_operator(runner, rank):
    """The pass's other patterns: with no residual, with Gemma's weights, and with FP8."""
    torch.manual_seed(0)
    addends, residual, gamma = (torch.randn(s).to(runner.device) for s in ((2, 3, 32), (3, 32), 32))
    fused = functools.partial(
        torch.ops.vllm.flashinfer_trtllm_fused_allreduce_norm,
        rms_gamma=gamma,
        rms_eps=1e-2,
        world_size=2,
        launch_with_pdl=True,
        fp32_acc=True,
        max_token_num=8,
    )
    x, y = addends[rank].clone(), torch.empty_like(residual)
    fused(x, torch.zeros_like(x), pattern_code=1, norm_out=y, weight_bias=1.0)
    torch.testing.assert_close(x, addends.sum(0))
    torch.testing.assert_close(y, F.rms_norm(x, [32], gamma + 1, 1e-2))

    x, total, scale = addends[rank].clone(), residual.clone(), torch.full_like(gamma[:1], 0.05)
    codes = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    fused(x, total, pattern_code=2, quant_out=codes, scale_factor=scale)
    torch.testing.assert_close(total, addends.sum(0) + residual)
    expected = F.rms_norm(total, [32], gamma, 1e-2)
    torch.testing.assert_close(codes.float() * scale, expected, rtol=2**-4, atol=1e-4)


def cuda_graph(runner, rank):
    null, graph = Request([0], 1, [0]), torch.cuda.CUDAGraph()
    metadata = runner.load([null] * 2)
    with graph_capture(torch.device("cuda", 0)) as capture:
        runner.forward(metadata, 2)
        with torch.cuda.graph(graph, stream=capture.stream):
            hidden = runner.forward(metadata, 2)
    runner.step(Request(TOKENS[:5], 5, [3], is_prompt=True))
    for length in (6, 7, 8):
        batch = [Request(TOKENS[:length], 1, [3]), null]
        runner.load(batch)
        graph.replay()
        runner.check(batch, hidden)


def main(device, folder, rank):
    import_fusion_pass()
    old_torch.add_tuple_return()
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY"}
    fusion = {"fuse_allreduce_rms": True, "fi_allreduce_fusion_max_size_mb": 1}
    # Inductor may pad the projection's odd width if a timing favours that. The gate's strides
    # would then differ from those that the next piece of vLLM's graph was compiled for.
    unpadded = {"inductor_compile_config": {"shape_padding": False}}
    compiled = {"mode": 3, "pass_config": fusion, **graphs, **unpadded}
    # With one group, the gated norm spans the ranks.
    for name, groups, compilation, checks in (
        ("eager", 1, graphs, [all_reduce, fused_operator, model]),
        ("compiled", 2, compiled, [compiled_model]),
    ):
        reference = reference_model(n_groups=groups)
        own = folder / f"{name}{rank}"
        config = configure(own, reference, torch.float16, ranks=2, compilation=compilation)
        # A rank that fails then ends the other's wait soon.
        config.parallel_config.distributed_timeout_seconds = 120
        with worker(config, folder / name, rank):
            runner = Runner(reference, device)
            for check in checks + [cuda_graph] * (device == "cuda"):
                check(runner, rank)
                print(f"passed: {name} {check.__name__}", flush=True)


if __name__ == "__main__":
    with warpweld.simulator() if sys.argv[1] == "cpu" else contextlib.nullcontext():
        main(sys.argv[1], Path(sys.argv[2]), int(os.environ["RANK"]))
