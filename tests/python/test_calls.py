"""What holds for every call: its checks, its errors, threads, signals and the simulator."""

import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from operator_cases import table, values
from plain_transformers import hiding_peers

import warpweld
from warpweld import Error, Quantizer


def square(x, **options):
    return warpweld.activation(x, "relu_squared", **options)


def test_cpu_tensors_need_the_simulator():
    with warpweld.simulator():
        with warpweld.simulator():
            pass
        assert square(torch.tensor([3.0])).item() == 9
    with pytest.raises(Error, match=r"`input` is on the CPU.*warpweld\.simulator\(\)"):
        square(torch.tensor([3.0]))


def test_a_gpu_that_is_not_there_is_an_error():
    with pytest.raises(Error, match="no CUDA GPU|`ordinal` is 99"):
        warpweld.check("cuda:99")


def test_the_extension_links_neither_cuda_nor_torch_nor_mpi():
    loaded = subprocess.run(["ldd", warpweld._native.__file__], capture_output=True, check=True)
    names = [line.split()[0] for line in loaded.stdout.decode().splitlines()]
    assert any(name.startswith("libc.") for name in names)
    assert not [name for name in names if re.search("cuda|torch|c10|mpi|python", name)]


REFUSALS = [
    (r"`gamma` has shape \[4\]", lambda x, g: warpweld.rms_norm(x, g[:4], 0.0)),
    ("`gamma` has type f16", lambda x, g: warpweld.rms_norm(x, g.half(), 0.0)),
    ("`input` has type torch.float64", lambda x, g: square(x.double())),
    ("`input` has strides", lambda x, g: square(x[:, ::2])),
    ("`input` has 9 axes", lambda x, g: square(x[(None,) * 7])),
    ("`input` is not a strided tensor", lambda x, g: square(x.to_sparse(), out=x)),
    (
        "`input` is negated",
        lambda x, g: warpweld.conv1d(torch.complex(x.float(), x.float()).conj().imag, g[:, None]),
    ),
    ("`out` has shape", lambda x, g: square(x, out=x[:1].clone())),
    ("`out`", lambda x, g: square(x, out=g.expand(2, 16))),
    ("`out` overlaps `z`", lambda x, g: warpweld.gated_norm(x.clone(), x, g, 0.0, out=x)),
    ("`residual` overlaps `input`", lambda x, g: warpweld.rms_norm(x, g, 0.0, residual=x)),
    ("`out` overlaps `input`", lambda x, g: square(x[:, :8], out=x[:, 4:12])),
    ("`eps`", lambda x, g: warpweld.rms_norm(x, g, -1.0)),
    ("`eps` cannot be 'small'", lambda x, g: warpweld.rms_norm(x, g, "small")),
    ("`eps` is missing", lambda x, g: warpweld.norm(x, gamma=g)),
    ("`gamma` is missing", lambda x, g: warpweld.norm(x, weight_bias=1.0)),
    ("`branch` is missing", lambda x, g: warpweld.norm(x, own_factor=2.0)),
    ("`residual_from` cannot", lambda x, g: warpweld.norm(x, residual=x.clone(), residual_from=x)),
    ("one of swiglu", lambda x, g: warpweld.activation(x, "swish")),
    ("`alpha`", lambda x, g: warpweld.activation(x, "clamped_swiglu")),
    ("`alpha`", lambda x, g: square(x, alpha=1.0, limit=1.0)),
    ("`join_heads`", lambda x, g: square(x, join_heads=True)),
    ("`join_heads`", lambda x, g: square(x[None], join_heads=True, out=x[None])),
    ("one of int8", lambda x, g: warpweld.quantize(x, "fp6")),
    ("one of linear", lambda x, g: warpweld.quantize(x, Quantizer("nvfp4", "swizzled"))),
    ("`decode_scale` or `encode_scale`", lambda x, g: warpweld.quantize(x, "fp8")),
    ("`rule`", lambda x, g: warpweld.quantize(x, Quantizer("nvfp4", rule="floor"))),
    (
        "`global_scale`",
        lambda x, g: warpweld.quantize(x, Quantizer("mxfp8", encode_scale=g[0].float())),
    ),
    (
        "`slots` has type torch.int64",
        lambda x, g: warpweld.conv1d(x, g[:, None], slots=g[:1].long()),
    ),
    ("`null_slot` cannot be", lambda x, g: warpweld.conv1d(x, g[:, None], null_slot=2**40)),
    ("`x` has shape", lambda x, g: warpweld.scan(x, x, g, x, x)),
]


@pytest.mark.parametrize(("message", "call"), REFUSALS)
def test_a_refusal_names_its_argument_and_changes_nothing(device, message, call):
    x, gamma = values(device, 2, 16), values(device, 16)
    before = x.clone(), gamma.clone()
    with pytest.raises(Error, match=message):
        call(x, gamma)
    assert torch.equal(x, before[0]) and torch.equal(gamma, before[1])


def test_views_are_refused_exactly_if_they_share_an_element(device):
    generator, outcomes = random.Random(0), set()
    memory, addresses = torch.zeros(400, device=device), torch.arange(400)
    for _ in range(150):
        shape = generator.randint(1, 5), generator.randint(1, 4)
        first, second = (
            (shape, (generator.randint(4, 20), 1), generator.randint(0, 12)) for _ in range(2)
        )
        read, written = (addresses.as_strided(*it).contiguous() for it in (first, second))
        clashes = bool(torch.isin(read, written).any()) and not torch.equal(read, written)
        outcomes.add(clashes)
        with pytest.raises(Error, match="overlaps") if clashes else nullcontext():
            square(memory.as_strided(*first), out=memory.as_strided(*second))
    assert outcomes == {False, True}


def test_wrong_keywords_and_types_are_type_errors(device):
    x = values(device, 2, 16)
    with pytest.raises(TypeError, match="takes no `residuals`"):
        warpweld.norm(x, residuals=x)
    with pytest.raises(TypeError, match="`bias` is a list, not a tensor"):
        warpweld.norm(x, bias=[1.0])


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("layout", lambda x, g: warpweld.quantize(x, "nvfp4", layout="tiles128x4")),
        ("encode_scale", lambda x, g: warpweld.norm(x, quantize="nvfp4", encode_scale=g[0])),
        ("codes", lambda x, g: square(x, quantize="int8_per_token", codes=x.char())),
        ("scales", lambda x, g: warpweld.moe_finalize(x[None], quantize="mxfp8", scales=g)),
        ("layout", lambda x, g: warpweld.gated_norm(x, x, g, 0.0, quantize="mxfp8", layout="")),
        ("scales", lambda x, g: warpweld.dequantize(warpweld.quantize(x, "mxfp8"), scales=g)),
        ("layer_norm", lambda x, g: warpweld.rms_norm(x, g, 0.0, layer_norm=True)),
        ("layer_norm", lambda x, g: warpweld.layer_norm(x, g, 0.0, layer_norm=False)),
        ("give_sums", lambda x, g: warpweld.gated_norm_sums(x, x, give_sums=g)),
        ("output", lambda x, g: warpweld.conv1d(x, g[:, None], output=x)),
        ("output", lambda x, g: warpweld.scan(x, x, g, x, x, output=x)),
    ],
)
def test_a_parameter_of_the_operator_alone_is_no_keyword(device, name, call):
    with pytest.raises(TypeError, match=f"takes no `{name}`"):
        call(values(device, 2, 16), values(device, 16))


def test_tensors_of_two_devices_are_refused(gpu):
    with pytest.raises(Error, match="`bias` is on cpu, but `input` is on cuda:0"):
        warpweld.norm(values(gpu, 2, 16), bias=values("cpu", 16))


def test_the_tensors_decide_the_gpu(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert square(torch.tensor([3.0], device="cuda:1")).item() == 9
    assert torch.cuda.current_device() == 0


def test_a_gradient_is_refused_only_where_it_would_be_recorded(device):
    class Weight(torch.nn.Parameter):
        pass

    x, bias = torch.ones(1, 8, device=device), Weight(torch.ones(8, device=device))
    with pytest.raises(Error, match="`bias` needs a gradient"):
        square(x, bias=bias)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert (square(x, bias=bias) == 4).all()


def test_a_tangent_is_refused(device):
    x, forward = torch.ones(1, 8, device=device), torch.autograd.forward_ad
    with forward.dual_level(), torch.no_grad():
        with pytest.raises(Error, match="`input` has a tangent"):
            square(forward.make_dual(x, x.clone()))
        assert (square(x) == 1).all()


def test_autograd_notices_a_write_in_place(device):
    x, weight = values(device, 2, 8), values(device, 2, 8).requires_grad_()
    loss = (x * weight).sum()
    square(x)
    loss.backward(retain_graph=True)
    square(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_given_out_gets_a_new_version_even_if_it_is_the_input(device):
    x, out, gamma = (torch.ones(8, device=device) for _ in range(3))
    warpweld.rms_norm(x, gamma, 1e-5, out=out)
    assert (x._version, out._version) == (0, 1)
    warpweld.rms_norm(x, gamma, 1e-5, out=x)
    assert x._version == 1


def test_empty_tensors_succeed(device):
    x = values(device, 0, 32)
    assert warpweld.rms_norm(x, values(device, 32), 1e-6).shape == (0, 32)
    assert warpweld.dequantize(warpweld.quantize(x, "nvfp4")).shape == (0, 32)
    assert warpweld.gated_norm(x, x, values(device, 32), 1e-6).shape == (0, 32)


def test_a_bad_slot_gives_nan_and_an_error(device):
    x, weight, pool = values(device, 2, 8), values(device, 8, 4), values(device, 3, 8, 3)
    out = torch.zeros_like(x)
    with pytest.raises(Error, match="`slots` holds 7 for sequence 1.*warpweld.clear_error"):
        warpweld.conv1d(
            x, weight, sequences=2, slots=table(device, [0, 7]), state_pool=pool, out=out
        )
        warpweld.synchronize(device)
    assert out[0].isfinite().all() and out[1].isnan().all()
    if device == "cuda":
        with pytest.raises(Error, match="`slots` holds 7"):
            warpweld.check(device)
    warpweld.clear_error(device)
    warpweld.check(device)


def test_threads_write_interleaved_columns_of_one_tensor(device):
    x = values(device, 5, 4, 8, dtype=torch.float32)
    y = torch.zeros_like(x)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: square(x[:, i], out=y[:, i]), range(4)))
    assert torch.equal(y, x.relu().square())


def test_ctrl_c_ends_a_wait(device):
    # The simulator must take many times as long as the timer below.
    x = torch.ones(6000, 4096, device=device)
    out = torch.zeros_like(x)
    # Loading a kernel waits for the GPU, and cannot be interrupted.
    square(x if device == "cuda" else x[:1])
    # The timer's thread can send its signal only if the wait has released the GIL.
    timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            start = time.perf_counter()
            if device == "cuda":
                torch.cuda._sleep(4_000_000_000)
            square(x, out=out)
            warpweld.synchronize(device)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    interrupted = time.perf_counter() - start
    assert square(x[:1] * 3).eq(9).all()
    assert interrupted < time.perf_counter() - start - 0.05


def test_a_pytorch_with_no_dlpack_table_and_a_forked_process():
    program = """
import os, torch, warpweld
if hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
    del torch.Tensor.__dlpack_c_exchange_api__
x = torch.tensor([[9.0, 0.5, -6.0], [9.0, 3.0, 6.0]])[:, 1:]
with warpweld.simulator():
    assert torch.equal(warpweld.dequantize(warpweld.quantize(x, "mxfp4")), x)
    if os.fork() == 0:
        os._exit(int(not torch.equal(warpweld.norm(x, scale=2.0), 2 * x)))
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)


@pytest.mark.parametrize("page", ["../README.md", "python.md", "migrating.md", "transformers.md"])
def test_the_manual_s_examples(page, device):
    manual = (Path(__file__).parents[2] / "docs" / page).read_text()
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert examples
    with hiding_peers():
        exec("\n".join(examples).replace('"cuda"', repr(device)), {})
