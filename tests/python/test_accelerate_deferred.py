"""`accelerate` defers its states, and still shows only plain ones to whoever uses the cache."""

import copy
import io
from unittest import mock

import pytest
import torch

import warpweld

transformers = pytest.importorskip("transformers")

from mixer_formulas import assert_near  # noqa: E402
from tiny_models import prompts, tiny_model  # noqa: E402

from warpweld._transformers import deferred, delta_net, mixer  # noqa: E402


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=["mamba2", "qwen3.5"])
def family(request, monkeypatch):
    # The simulator's models have heads that are too small for the fast deferred kernel.
    monkeypatch.setattr(delta_net, "delta_ring_obstacle", lambda *_: None)
    return request.param


def accelerated(family, device, **sizes):
    # A hybrid needs its layer of attention too.
    layers = {"num_hidden_layers": 1} if family == "mamba2" else {}
    model = tiny_model(family, device, **layers, **sizes)
    warpweld.accelerate(model)
    return model


@pytest.fixture
def model(family, device):
    return accelerated(family, device)


class Decoder:
    """One recurrent layer with a cache, after a prompt and two steps."""

    def __init__(self, model, defers):
        self.mixer = next(it for it in model.modules() if hasattr(it, "A_log"))
        self.defers = defers
        self.cache = transformers.DynamicCache(config=model.config)
        self.layer, self.generator = self.cache.layers[0], torch.Generator().manual_seed(2)
        for tokens in (3, 1, 1):
            self.feed(tokens)

    def inputs(self, tokens=1):
        x = torch.randn(2, tokens, self.mixer.hidden_size, generator=self.generator)
        return x.to(self.mixer.conv1d.weight)

    def feed(self, tokens=1, **options):
        y = self.mixer(self.inputs(tokens), self.cache, **options)
        if not self.defers:
            self.layer.recurrent_states = dict(self.layer.recurrent_states)
        return y

    def is_deferred(self):
        return bool(dict.__getitem__(self.layer.recurrent_states, 0).isnan().any())


def saved(cache):
    file = io.BytesIO()
    torch.save(cache, file)
    assert b"warpweld" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def reorder(it):
    it.cache.reorder_cache(torch.tensor([1, 1]))


def crop(it):
    if not hasattr(it.cache, "get_recurrent_states_to_keep"):
        pytest.skip("this release of transformers cannot crop a recurrent state")
    it.cache.activate_past_recording(recurrent_states_to_keep=2)
    it.feed(2)
    it.cache.crop(-2)


def replace(it):
    it.layer.recurrent_states[0] = torch.ones_like(dict.__getitem__(it.layer.recurrent_states, 0))


def original(it):
    type(it.mixer).__bases__[1].forward(it.mixer, it.inputs(), it.cache)


def step_in_float16(it):
    with torch.autocast(it.mixer.A_log.device.type, torch.float16):
        it.feed()


USES = {
    "reorder": reorder,
    "crop": crop,
    "replace": replace,
    "original": original,
    "float16": step_in_float16,
    "reset": lambda it: (it.cache.reset(), it.feed(2)),
    "prompt": lambda it: it.feed(2),
    "masked": lambda it: it.feed(attention_mask=torch.ones(2, 1, device=it.mixer.A_log.device)),
}
READERS = {
    "index": lambda it: it.layer.recurrent_states[0],
    "get": lambda it: it.layer.recurrent_states.get(0),
    "values": lambda it: next(iter(it.layer.recurrent_states.values())),
    "items": lambda it: next(iter(it.layer.recurrent_states.items()))[1],
    "unpack": lambda it: {**it.layer.recurrent_states}[0],
    "copy": lambda it: it.layer.recurrent_states.copy()[0],
    "pop": lambda it: it.layer.recurrent_states.pop(0),
    "deepcopy": lambda it: copy.deepcopy(it.cache).layers[0].recurrent_states[0],
    "save": lambda it: saved(it.cache).layers[0].recurrent_states[0],
}


def assert_same_state(ours, plain):
    assert torch.equal(ours.layer.recurrent_states[0], plain.layer.recurrent_states[0])


def test_every_reader_gets_the_plain_state(model):
    expected = Decoder(model, False).layer.recurrent_states[0]
    for name, read in READERS.items():
        ours = Decoder(model, True)
        assert ours.is_deferred()
        assert torch.equal(read(ours), expected), name


@pytest.mark.parametrize("use", USES)
def test_decoding_goes_on_as_from_a_plain_cache(model, use):
    ours, plain = Decoder(model, True), Decoder(model, False)
    for decoder in ours, plain:
        USES[use](decoder)
    assert_near(ours.feed(), plain.feed())
    assert ours.is_deferred() == (use in ("reset", "prompt", "masked"))
    assert_same_state(ours, plain)


def test_a_state_that_was_read_stays_current(model):
    ours, plain = Decoder(model, True), Decoder(model, False)
    held = ours.layer.recurrent_states[0]
    ours.feed(), plain.feed()
    assert torch.equal(held, plain.layer.recurrent_states[0])


def test_a_cache_can_be_read_after_its_blocks_have_ended(family):
    model = accelerated(family, "cpu")
    with warpweld.simulator(), torch.inference_mode():
        ours, plain = Decoder(model, True), Decoder(model, False)
    assert_same_state(ours, plain)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_defers_every_step(model, family, device, cache):
    options = {"max_new_tokens": 4, "cache_implementation": cache, "disable_compile": True}
    module, step_name, flush_name = {
        "mamba2": (mixer, "mamba2_mixer_step", "flush_states"),
        "qwen3.5": (delta_net, "delta_rule_step", "flush_delta_states"),
    }[family]
    with (
        mock.patch.object(module, step_name, wraps=getattr(warpweld, step_name)) as step,
        mock.patch.object(deferred, flush_name) as flush,
    ):
        model.generate(prompts(device, length=3), **options)
    assert [call.kwargs["state_ring"] is not None for call in step.mock_calls] == [True] * 3
    flush.assert_not_called()


@pytest.mark.parametrize(
    ("batch", "key_size", "defers"), [(2, 128, True), (1, 128, True), (2, 64, False)]
)
def test_a_delta_net_defers_by_its_heads_and_not_by_the_batch(device, batch, key_size, defers):
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_value_head_dim": 128}
    model = accelerated("qwen3.5", device, linear_key_head_dim=key_size, **heads)
    with mock.patch.object(delta_net, "delta_rule_step", wraps=warpweld.delta_rule_step) as step:
        model.generate(prompts(device, batch, 2), max_new_tokens=2)
    assert (step.call_args.kwargs["state_ring"] is not None) == defers


def test_a_compiled_step_defers_in_one_graph(model):
    # Both layers share one `forward`, so Dynamo must forget what it saw of the other.
    torch.compiler.reset()
    ours, plain, graphs = Decoder(model, True), Decoder(model, False), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    ours.mixer = torch.compile(ours.mixer, backend=backend, fullgraph=True)
    for _ in range(3):
        assert_near(ours.feed(), plain.feed())
    assert ours.is_deferred()
    assert len(graphs) == 1
    for tokens in (2, 1):
        assert_near(ours.feed(tokens), plain.feed(tokens))
    assert ours.is_deferred()
    assert_same_state(ours, plain)
    assert_near(ours.feed(), plain.feed())
    assert_same_state(ours, plain)


def test_a_cuda_graph_may_be_replayed_between_readers(family, gpu):
    model = accelerated(family, gpu)
    ours, plain, graph = Decoder(model, True), Decoder(model, False), torch.cuda.CUDAGraph()
    x = torch.zeros(2, 1, model.config.hidden_size, dtype=torch.bfloat16, device=gpu)
    with torch.cuda.graph(graph):
        y = ours.mixer(x, ours.cache)
    for _ in range(3):
        x.copy_(ours.inputs())
        graph.replay()
        assert_near(y, plain.feed())
        assert ours.is_deferred()
        assert_same_state(ours, plain)
