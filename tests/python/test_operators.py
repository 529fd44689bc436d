"""Each operation as PyTorch sees it: its schema, tracing, compiling and CUDA graphs."""

import subprocess
import sys

import pytest
import torch
from operator_cases import CASES, Recorder, assert_same_bits, values
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_map_only

import warpweld

each_case = pytest.mark.parametrize("name", CASES)


def copies(tensors):
    return tree_map_only(
        torch.Tensor, lambda it: it.view(torch.uint8).clone().view(it.dtype), tensors
    )


def results(call, tensors):
    """What a call returns, and then its arguments as it has left them."""
    tensors = copies(tensors)
    return [*call(*tensors), *tensors]


@each_case
def test_opcheck(device, name):
    call, tensors = CASES[name](device, 3)
    expected = results(call, tensors)
    with Recorder() as recorder:
        assert_same_bits(results(call, tensors), expected)
    assert recorder.calls
    for operator, args, kwargs in recorder.calls:
        torch.library.opcheck(operator, args, kwargs)


def test_the_cases_call_every_operator():
    with Recorder() as recorder:
        for make in CASES.values():
            call, tensors = make("meta", 3)
            call(*tensors)
    called = {operator._opname for operator, _, _ in recorder.calls}
    schemas = {name: it.schema for name, it in warpweld._native.OPERATORS.items()}
    of_one_gpu = {name for name, schema in schemas.items() if "str group" not in schema}
    assert called == of_one_gpu


@each_case
def test_one_graph_serves_every_number_of_tokens(device, name):
    torch.compiler.reset()
    backend = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    call, _ = CASES[name](device, 5)
    compiled = torch.compile(call, backend=backend, fullgraph=True, dynamic=True)
    for tokens in (5, 7):
        _, tensors = CASES[name](device, tokens)
        assert_same_bits(results(compiled, tensors), results(call, tensors))
    assert backend.frame_count == 1


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, strict):
    call, tensors = CASES["residual_norm"](device, 3)

    class Layer(torch.nn.Module):
        def forward(self, x, residual, gamma):
            return call(x, residual, gamma)

    program = torch.export.export(Layer(), copies(tensors), strict=strict)
    assert torch.ops.warpweld.norm.default in [node.target for node in program.graph.nodes]
    assert_same_bits(results(program.module(), tensors), results(call, tensors))


def test_compiling_refuses_a_gradient(device):
    x = values(device, 2, 8).requires_grad_()
    compiled = torch.compile(lambda x: warpweld.activation(x, "gelu_erf"), backend="aot_eager")
    with pytest.raises(RuntimeError, match="`input` needs a gradient"):
        compiled(x)


def test_a_meta_tensor_beside_a_real_one_is_refused(device):
    with pytest.raises(warpweld.Error, match="`gamma` is on meta, but `input` is on"):
        warpweld.rms_norm(values(device, 2, 8), values("meta", 8), 1e-6)


def replay_each_case():
    """Captures each case before it has ever run, and replays it on new values."""
    for make in CASES.values():
        call, captured = make("cuda", 3)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            returned = call(*captured)
        _, tensors = make("cuda", 3)
        for old, new in zip(captured, tensors, strict=True):
            old.view(torch.uint8).copy_(new.view(torch.uint8))
        graph.replay()
        assert_same_bits([*returned, *captured], results(call, tensors))
    warpweld.synchronize()


def test_a_graph_captures_the_first_calls_of_a_process(gpu):
    subprocess.run([sys.executable, __file__], check=True, timeout=200)


def test_a_call_runs_on_the_current_stream(gpu):
    x, stream = torch.zeros(4, 64, device=gpu), torch.cuda.Stream()
    warpweld.activation(x, "relu_squared")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        y = warpweld.activation(x.fill_(3), "relu_squared")
        warpweld.synchronize()
        assert stream.query()
        assert (y == 9).all()


if __name__ == "__main__":
    replay_each_case()
