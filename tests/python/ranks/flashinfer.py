"""FlashInfer's fused all-reduce, against PyTorch's formulas and FlashInfer's layouts."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from quantizer_formulas import E2M1, E4M3, amax, in_layout, numbers
from torch.testing import assert_close

import warpweld
from ranks.job import assert_equal, rms_norm
from warpweld.compat import flashinfer
from warpweld.compat.flashinfer import AllReduceFusionPattern as Pattern


class Layer:
    """The operands of a residual and a norm, and their results."""

    def __init__(self, job, tokens=3, hidden=128):
        self.workspace = flashinfer.AllReduceFusionWorkspace(job.group)
        self.x, total = job.addends(tokens, hidden)
        self.residual, self.gamma = job.values(tokens, hidden), job.values(hidden)
        self.z = total + self.residual
        self.y = rms_norm(self.z, self.gamma)

    def new(self, *shape, dtype=torch.uint8):
        return self.x.new_zeros(shape or self.x.shape, dtype=dtype)

    def __call__(self, pattern, **operands):
        operands = {
            "input": self.x,
            "residual_in": self.residual,
            "rms_gamma": self.gamma,
        } | operands
        return flashinfer.allreduce_fusion(workspace=self.workspace, pattern=pattern, **operands)

    def quantize(self, plain, with_norm, **operands):
        """Runs both patterns of a quantizer, and returns the norm that the second has stored."""
        y, z, codes = torch.zeros_like(self.x), torch.zeros_like(self.x), operands["quant_out"]
        assert self(plain, norm_out=y, residual_out=z, **operands) is codes
        first = codes.view(torch.uint8).clone()
        assert not y.any() and torch.equal(z, self.z)
        assert self(with_norm, norm_out=y, residual_out=z, **operands) is codes
        assert_equal(codes.view(torch.uint8), first)
        assert_close(y, self.y)
        return y.cpu().float()


def assert_fp8(codes, scales, y):
    scales = scales.cpu().repeat_interleave(y.shape[-1] // scales.shape[-1], -1)
    assert_close(numbers(codes), y / scales, rtol=2**-4, atol=2**-10)


def check_workspaces(job):
    def allgather(data):
        gathered = [None] * job.size
        dist.all_gather_object(gathered, data)
        return tuple(gathered)

    comm = SimpleNamespace(
        Get_rank=dist.get_rank, Get_size=dist.get_world_size, allgather=allgather
    )
    sizes = (job.size, job.rank, 4, 64, torch.bfloat16)
    create = flashinfer.create_allreduce_fusion_workspace
    for ranks in ({}, {"comm_backend": comm, "force_oneshot_support": True}):
        workspace, (x, total) = create("auto", *sizes, **ranks), job.addends(4, 64)
        assert (workspace.backend, workspace.rank) == ("trtllm", job.rank)
        assert workspace.is_buffer_size_sufficient(job.size, 2, 128, torch.bfloat16)
        assert not workspace.is_buffer_size_sufficient(job.size, 4, 64, torch.float32)
        assert_equal(flashinfer.allreduce_fusion(x, workspace, Pattern.kAllReduce), total)
        workspace.destroy()
    with pytest.raises(warpweld.Error, match="`world_size` is 3"):
        create("trtllm", 3, *sizes[1:], group=dist.group.WORLD)
    if job.group.why_no_multicast is not None:
        # vLLM looks for this word before it tries "trtllm".
        with pytest.raises(warpweld.Error, match="multicast"):
            create("mnnvl", *sizes)


def check_the_calls_of_vllm(job):
    options = {"launch_with_pdl": True, "fp32_acc": True, "layout_code": 0}
    layer = Layer(job)
    in_place = {"norm_out": layer.x, "residual_out": layer.residual, "use_oneshot": True}
    assert layer(Pattern.kARResidualRMSNorm, **in_place, **options) is layer.x
    assert_close((layer.x, layer.residual), (layer.y, layer.z))

    layer = Layer(job)
    first_layer = {"residual_out": layer.x, "use_oneshot": False, "weight_bias": 1.0}
    y = layer(Pattern.kARResidualRMSNorm, **first_layer, **options)
    assert_close((y, layer.x), (rms_norm(layer.z, layer.gamma.float() + 1), layer.z))


def check_static_and_dynamic_fp8(job):
    layer = Layer(job)
    codes, scales = layer.new(dtype=E4M3), layer.new(3, 1, dtype=torch.float32)
    patterns = (Pattern.kARResidualRMSNormFP8Quant, Pattern.kARResidualRMSNormOutFP8Quant)
    y = layer.quantize(*patterns, quant_out=codes, scale_factor=0.125)
    assert_fp8(codes, torch.tensor([0.125]), y)

    patterns = (
        Pattern.kARResidualRMSNormDynamicFP8Quant,
        Pattern.kARResidualRMSNormOutDynamicFP8Quant,
    )
    y = layer.quantize(*patterns, quant_out=codes, scale_out=scales)
    assert_close(scales.cpu(), amax(y, 128) / 448)
    assert_fp8(codes, scales, y)


def check_nvfp4(job):
    layer, factor = Layer(job), torch.tensor(16.0, device=job.device)
    codes, scales = layer.new(3, 64), layer.new(128, 2, dtype=torch.int32)
    patterns = (Pattern.kARResidualRMSNormFP4Quant, Pattern.kARResidualRMSNormOutFP4Quant)
    y = layer.quantize(*patterns, quant_out=codes, scale_out=scales, scale_factor=factor)
    linear = (16 * (amax(y, 16) * (1 / 6))).to(E4M3)
    assert_equal(
        scales.view(torch.uint8).cpu(), in_layout(linear.view(torch.uint8)[None], "tiles128x4")[0]
    )
    steps = y * 16 / linear.float().repeat_interleave(16, -1)
    assert_close(numbers(codes.view(E2M1)), steps, rtol=0.2, atol=0.25)


def check_mxfp8_into_a_longer_buffer(job):
    layer = Layer(job)
    codes, scales = layer.new(dtype=E4M3), layer.new(20)
    patterns = (Pattern.kARResidualRMSNormMXFP8Quant, Pattern.kARResidualRMSNormOutMXFP8Quant)
    linear = flashinfer.QuantizationSFLayout.LINEAR
    y = layer.quantize(*patterns, quant_out=codes, scale_out=scales, layout_code=linear)
    exponents = (amax(y, 32) / 448).log2().ceil()
    assert_equal(scales.cpu(), torch.cat([exponents.flatten() + 127, torch.zeros(8)]).byte())
    assert_fp8(codes, exponents.exp2(), y)


def check_packed_groups(job):
    patterns = (
        Pattern.kARResidualRMSNormPerTokenGroupFP8PackedQuant,
        Pattern.kARResidualRMSNormOutPerTokenGroupFP8PackedQuant,
    )
    # With one token, the tensor of scales ends before its last column's padding.
    for tokens, hidden in ((1, 640), (4, 128)):
        layer, words = Layer(job, tokens, hidden), (hidden + 511) // 512
        codes = layer.new(dtype=E4M3)
        scales = torch.empty_strided((tokens, words), (1, 4), dtype=torch.int32, device=job.device)
        y = layer.quantize(*patterns, quant_out=codes, scale_out=scales, block_quant_group_size=128)
        exponents = (amax(y, 128) / 448).log2().ceil()
        stored = scales.cpu().flatten().clone(memory_format=torch.contiguous_format)
        assert_equal(
            stored.view(torch.uint8).view(tokens, -1)[:, : hidden // 128] - 127.0, exponents
        )
        assert_fp8(codes, exponents.exp2(), y)
    with pytest.raises(warpweld.Error, match="`block_quant_group_size` is 64"):
        layer(patterns[0], quant_out=codes, scale_out=scales, block_quant_group_size=64)


def check_experts(job):
    layer, rows, shared = Layer(job), job.values(job.size, 2, 3, 128), job.values(job.size, 3, 128)
    weights = job.values(2, 3, dtype=torch.float32)
    total = sum(((rows * weights[..., None]).sum(1) + shared).bfloat16().float()).bfloat16()
    z = total + layer.residual
    y, rows, shared = rms_norm(z, layer.gamma), rows[job.rank].view(6, 128), shared[job.rank]

    reduction = {
        "moe_reduction_device_num_experts": 2,
        "moe_reduction_scale_input": weights,
        "moe_reduction_active_experts_token_input": rows,
        "moe_reduction_token_input": shared,
    }
    for output in (None, torch.empty_like(z)):
        assert_close(layer(Pattern.kMoEReductionARResidualRMSNorm, output=output, **reduction), y)
    assert_close(output, total)

    indices = torch.tensor([[0, 3], [1, 4], [2, 5]], dtype=torch.int32, device=job.device)
    finalize = {"input": rows, "expanded_idx_to_permuted_idx": indices}
    finalize |= {"expert_scale_factor": weights.T, "shared_expert_output": shared}
    assert_close(layer(Pattern.kMoEFinalizeARResidualRMSNorm, **finalize), y)
    codes = layer(Pattern.kMoEFinalizeARResidualRMSNormFP8Quant, scale_factor=0.5, **finalize)
    assert_close(numbers(codes) / 2, y.cpu().float(), rtol=0.08, atol=0.01)


def check_under_the_compiler(job):
    layer = Layer(job)
    codes, scales = layer.new(3, 64), layer.new(128, 8)

    def fused(x):
        quantizer = {"quant_out": codes, "scale_out": scales, "scale_factor": 16.0}
        layer(Pattern.kARResidualRMSNormFP4Quant, input=x, **quantizer)
        return layer(Pattern.kARResidualRMSNorm, input=x, norm_out=x, residual_out=layer.residual)

    y = torch.compile(fused, backend="aot_eager", fullgraph=True)(layer.x)
    assert_close((y, layer.residual), (layer.y, layer.z))
    assert codes.any() and scales.any()
