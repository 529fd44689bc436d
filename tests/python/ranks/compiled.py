"""Collectives under `torch.compile`, in CUDA graphs, and on several streams."""

import torch
from torch.testing import assert_close

from ranks.job import assert_equal, rms_norm
from warpweld import Plan


def every_collective(job):
    """A function that calls each collective, and one that draws its arguments and its results."""
    group = job.group
    executor = group.executor(Plan.all_gather(job.size, 1), 1 << 14)

    def layer(x, residual, gamma):
        group.barrier()
        sharded = group.shard_residual(residual)
        y = group.all_reduce(x, sharded_residual=sharded, gamma=gamma, eps=1e-6)
        total = group.all_gather(group.reduce_scatter(x), x.shape[0])
        experts = group.all_reduce_moe(x[:, None])
        return y, group.gather_residual(sharded), total, experts, executor(residual)

    def draw(tokens):
        (x, total), residual, gamma = (
            job.addends(tokens, 64),
            job.values(tokens, 64),
            job.values(64),
        )
        z = total + residual
        return (x, residual, gamma), (rms_norm(z, gamma), z, total, total, residual.repeat(2, 1))

    return layer, draw


def backend(job):
    """Inductor needs a C++ compiler for the CPU, and takes many seconds."""
    return "inductor" if job.device == "cuda" else "aot_eager"


def check_one_graph_serves_every_number_of_tokens(job):
    layer, draw = every_collective(job)
    compiled = torch.compile(layer, backend=backend(job), fullgraph=True, dynamic=True)
    for tokens, stance in ((5, "default"), (7, "fail_on_recompile")):
        arguments, expected = draw(tokens)
        with torch.compiler.set_stance(stance):
            assert_close(compiled(*arguments), expected)


def check_a_compiled_rank_stays_in_step_with_an_eager_one(job):
    group = job.group

    def calls(first, unused, last):
        # The results are needed in the reverse order, and one is not needed at all.
        early = group.all_reduce(first)
        group.all_reduce(unused)
        group.barrier()
        return group.all_reduce(last, out=last), early

    if job.rank == 0:
        calls = torch.compile(calls, backend=backend(job), fullgraph=True)
    (first, early), (unused, _), (last, late) = (job.addends(rows, 8) for rows in (1, 2, 3))
    assert_equal(calls(first, unused, group.empty(3, 8).copy_(last)), (late, early))


def check_a_cuda_graph_replays_every_collective(job):
    job.require_gpu()
    layer, draw = every_collective(job)
    (captured, expected), graph = draw(5), torch.cuda.CUDAGraph()
    assert_close(layer(*captured), expected)
    garbage = job.group.empty(8)
    with torch.cuda.graph(graph):
        results = layer(*captured)
        del garbage
    for _ in range(2):
        arguments, expected = draw(5)
        for old, new in zip(captured, arguments, strict=True):
            old.copy_(new)
        graph.replay()
        assert_close(results, expected)
        assert_close(layer(*arguments), expected)


def check_inductor_captures_collectives_itself(job):
    job.require_gpu()
    group = job.group
    compiled = torch.compile(
        lambda x: group.all_reduce(x) * 2, mode="reduce-overhead", fullgraph=True
    )
    with torch._inductor.config.patch({"triton.cudagraph_or_error": True}):
        for _ in range(4):
            x, total = job.addends(2, 64)
            assert_equal(compiled(x), total * 2)


def check_a_call_on_another_stream_follows_the_last(job):
    job.require_gpu()
    (x, total), group, other = job.addends(2, 64), job.group, torch.cuda.Stream()
    first, second = torch.empty_like(x), torch.empty_like(x)
    torch.cuda._sleep(100_000_000)
    group.all_reduce(x, out=first)
    with torch.cuda.stream(other):
        group.all_reduce(first, out=second)
    group.synchronize()
    assert_equal(second, total * job.size)
