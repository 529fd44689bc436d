"""Each collective against PyTorch's formula."""

import pytest
import torch
import torch.distributed as dist
from quantizer_formulas import amax, numbers
from torch.nn import functional
from torch.testing import assert_close

import warpweld
from ranks.job import HIDDEN, TOKENS, assert_equal, rms_norm


def check_every_algorithm_gives_the_exact_sum(job):
    algorithms = ["auto", "lamport_one_shot", "lamport_two_shot", "one_shot", "two_shot"]
    for algorithm in [*algorithms, "two_shot_pull"]:
        x, total = job.addends(3, 40)
        assert_equal(job.group.all_reduce(x, algorithm=algorithm), total)


def check_types_and_shapes(job):
    job.group.prepare(torch.float32)
    # The last two are empty, and larger than the workspace.
    for shape in [(7,), (2, 3, 16), (0, 8), (3 * TOKENS, HIDDEN)]:
        x, total = job.addends(*shape, dtype=torch.float32)
        assert_equal(job.group.all_reduce(x), total)


def check_strided_rows_in_place(job):
    x, total = job.addends(3, 48)
    before, middle = x.clone(), x[:, 8:40]
    assert job.group.all_reduce(middle, out=middle) is middle
    before[:, 8:40] = total[:, 8:40]
    assert_equal(x, before)


def check_residual_and_norm_in_a_batch(job):
    (x, total), residual, gamma = job.addends(2, 3, 64), job.values(2, 3, 64), job.values(64)
    z = total + residual
    y = job.group.all_reduce(x, residual=residual, gamma=gamma, eps=1e-6)
    assert_equal(residual, z)
    assert_close(y, rms_norm(z, gamma))


def check_the_whole_epilogue(job):
    x, total = job.addends(1, 3, 40, dtype=torch.float32)
    branch, residual, z = job.values(3, 1, 3, 40, dtype=torch.float32)
    bias, inner, gamma, beta = job.values(4, 40, dtype=torch.float32)
    before = {"bias": bias, "sandwich_gamma": inner, "sandwich_eps": 0.3, "scale": 3.0}
    before |= {"branch": branch, "own_factor": 2.0, "branch_factor": 0.25}
    norm = {"gamma": gamma, "eps": 0.1, "layer_norm": True, "beta": beta}
    y = job.group.all_reduce(x, residual_from=residual, residual_out=z, **before, **norm)
    expected = (rms_norm(total + bias, inner, 0.3) * 2 + branch * 0.25) * 3 + residual
    assert_close(z, expected)
    assert_close(y, functional.layer_norm(expected, (40,), gamma, beta, 0.1))


def check_quantizers(job):
    x, total = job.addends(2, 2, 64)
    y, exact = torch.empty_like(x), total.cpu().float()
    result = job.group.all_reduce(x, out=y, quantize="fp8_per_token")
    assert_equal(y, total)
    assert_close(result.scales.cpu(), amax(total, 64) / 448)
    assert_close(numbers(result.codes) * result.scales.cpu(), exact, rtol=2**-4, atol=1e-4)

    result = job.group.all_reduce(x, quantize="mxfp4")
    exponents = (amax(total, 32) / 6).log2().ceil()
    assert_equal(result.scales.view(torch.uint8).cpu() - 127.0, exponents)
    in_steps = exact / exponents.exp2().repeat_interleave(32, -1)
    assert_close(numbers(result.codes), in_steps, rtol=0.2, atol=0.25)

    with pytest.raises(warpweld.Error, match="`input` is a batch"):
        job.group.all_reduce(x, quantize=warpweld.Quantizer("mxfp8", "packed"))


def check_experts(job):
    outputs, shared = job.values(job.size, 5, 64), job.values(job.size, 3, 64)
    weights, residual = job.values(3, 2, dtype=torch.float32), job.values(3, 64)
    indices = torch.tensor([[4, -1], [0, 2], [1, 3]], dtype=torch.int32, device=job.device)
    routed = (outputs[:, indices].float() * (weights * (indices >= 0))[..., None]).sum(2)
    z = sum((routed * 2 + shared).bfloat16().float()).bfloat16() + residual
    experts = {"weights": weights, "factor": 2.0, "shared": shared[job.rank]}
    y = job.group.all_reduce_moe(outputs[job.rank], indices, residual=residual, **experts)
    assert_close((y, residual), (z, z))


def check_reduce_scatter_and_all_gather(job):
    for tokens in (1, 4, 5):
        x, total = job.addends(tokens, 24)
        shard = job.group.reduce_scatter(x)
        assert_equal(shard, total.tensor_split(job.size)[job.rank])
        assert_equal(shard, total[job.group.shard(tokens)])
        assert_equal(job.group.all_gather(shard, None if tokens == 4 else tokens), total)


def check_reduce_scatter_in_place(job):
    for x, total in (job.addends(5, 24), job.addends(5 * TOKENS + 1, HIDDEN)):
        for whole in (job.group.empty(x.shape).copy_(x), x):
            rows = job.group.shard(len(x))
            assert_equal(job.group.reduce_scatter(whole, out=whole[rows]), total[rows])


def check_all_gather_in_place_of_any_bytes(job):
    whole = torch.arange(60, dtype=torch.int8, device=job.device).view(4, 15)
    out, rows = torch.zeros_like(whole), job.group.shard(4)
    out[rows] = whole[rows]
    assert_equal(job.group.all_gather(out[rows], out=out), whole)
    job.group.barrier()


def check_sharded_residual(job):
    residual, gamma = job.values(5, 64), job.values(64)
    z, sharded = residual.clone(), job.group.shard_residual(residual)
    for _layer in range(2):
        x, total = job.addends(5, 64)
        y = job.group.all_reduce(x, sharded_residual=sharded, gamma=gamma, eps=1e-6)
        z += total
        assert_close(y, rms_norm(z, gamma))
    assert_equal(sharded.own_rows, z[job.group.shard(5)])
    assert_equal(job.group.gather_residual(sharded), z)
    with pytest.raises(warpweld.Error, match="has been gathered"):
        job.group.all_reduce(x, sharded_residual=sharded)


def check_peers_use_symmetric_tensors_directly(job):
    (x, total), buffer = job.addends(4, 64), job.group.empty(2, 4, 64)
    assert (buffer.dtype, buffer.device.type) == (torch.bfloat16, job.device)
    assert not buffer.any() and job.group.empty((0, 3), dtype=torch.int8).shape == (0, 3)
    half = buffer[1].copy_(x)
    assert_equal(job.group.all_reduce(half, out=half, algorithm="two_shot"), total)
    # Only an operand that peers reach directly needs the same offset on all ranks.
    with pytest.raises(warpweld.Error, match="made different calls"):
        job.group.all_reduce(buffer[job.rank], algorithm="two_shot")
        job.group.synchronize()


def check_options(job):
    rules = [warpweld.AlgorithmRule("lamport_two_shot", 1 << 10, symmetric_up_to=0, max_blocks=1)]
    options = {"sharing": "legacy_ipc", "transport": "peer_to_peer", "one_shot_limit": 1 << 12}
    with job.new_group(rules=rules, max_blocks=2, load_reduce="f32", **options) as group:
        assert (group.rank, group.size, group.sharing) == (job.rank, job.size, "legacy_ipc")
        assert group.why_no_multicast == "the options turn it off"
        x, total = job.addends(2, 64)
        assert_equal(group.all_reduce(x), total)


def check_a_process_group_of_nccl(job):
    job.require_gpu()
    # NCCL itself never runs, so the ranks may even share a GPU.
    with job.new_group(dist.new_group(backend="nccl")) as group:
        x, total = job.addends(2, 64)
        assert_equal(group.all_reduce(x), total)
