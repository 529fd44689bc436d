"""A small model runner around vLLM's own Mamba-2 model, metadata builder and state pages."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from plain_transformers import hiding_peers
from torch import Tensor
from transformers import PreTrainedModel
from vllm import ModelRegistry, config, distributed
from vllm.forward_context import set_forward_context
from vllm.model_executor.models.mamba2 import Mamba2ForCausalLM
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mamba2_attn import Mamba2AttentionMetadataBuilder

with hiding_peers():
    from transformers import Mamba2Config, Mamba2Model
    from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

SLOTS, MAX_TOKENS = 12, 256
A, B, C = ([random.Random(seed).randrange(64) for seed in range(i, i + 90)] for i in (0, 99, 199))
"""Three texts."""
SIZES = {"hidden_size": 32, "num_heads": 4, "head_dim": 16, "state_size": 16, "n_groups": 2}

# Given the class, vLLM starts no process of its own to inspect it.
ModelRegistry.register_model("Mamba2ForCausalLM", Mamba2ForCausalLM)


def reference_model(**sizes: int) -> Mamba2Model:
    """transformers' model in f32, with seeded weights whose states remember for many tokens."""
    torch.manual_seed(0)
    options: dict[str, Any] = {"vocab_size": 64, "num_hidden_layers": 2, **SIZES, **sizes}
    model = Mamba2Model(Mamba2Config(chunk_size=16, **options)).requires_grad_(False).eval()
    inner = options["num_heads"] * options["head_dim"]
    for layer in model.layers:
        # transformers' Mamba-2 normalises all groups as one, and vLLM's each on its own.
        layer.mixer.norm = Zamba2RMSNormGated(inner, inner // options["n_groups"], 1e-5)
    model.config.architectures = ["Mamba2ForCausalLM"]
    return seeded(model)


def seeded(model: PreTrainedModel) -> PreTrainedModel:
    for name, weight in model.requires_grad_(False).named_parameters():
        mean = {"A_log": -2.0, "dt_bias": -1.0, "D": 1.0, "weight": float("norm" in name)}
        deviation = 0.1 if "_proj" in name else 1.0 if "embed" in name else 0.3
        weight.normal_(mean.get(name.rpartition(".")[2], 0.0), deviation)
        weight.copy_(weight.bfloat16())
    return model


def configure(
    folder: Path,
    reference: PreTrainedModel,
    dtype: torch.dtype,
    *,
    drafts: int = 0,
    ranks: int = 1,
    cache: dict[str, Any] | None = None,
    compilation: dict[str, Any] | None = None,
    **others: Any,
) -> config.VllmConfig:
    """vLLM's configuration for `reference`. It compiles nothing unless `compilation` says so."""
    reference.config.save_pretrained(folder)
    model = config.ModelConfig(
        str(folder), dtype=dtype, skip_tokenizer_init=True, max_model_len=MAX_TOKENS
    )
    parallel = config.ParallelConfig(
        tensor_parallel_size=ranks, distributed_executor_backend="external_launcher"
    )
    if drafts:
        others["speculative_config"] = config.SpeculativeConfig(
            method="ngram",
            num_speculative_tokens=drafts,
            target_model_config=model,
            target_parallel_config=parallel,
        )
    return config.VllmConfig(
        model_config=model,
        parallel_config=parallel,
        cache_config=config.CacheConfig(**{"enable_prefix_caching": False, **(cache or {})}),
        scheduler_config=config.SchedulerConfig.default_factory(
            max_model_len=MAX_TOKENS, max_num_batched_tokens=MAX_TOKENS, max_num_seqs=8
        ),
        compilation_config=config.CompilationConfig(**{"mode": 0, **(compilation or {})}),
        **others,
    )


@contextlib.contextmanager
def worker(vllm_config: config.VllmConfig, store: Path, rank: int = 0) -> Iterator[None]:
    """Sets the process up as vLLM's worker does, with gloo, since all ranks may share one GPU."""
    ranks = vllm_config.parallel_config.tensor_parallel_size
    with (
        config.set_current_vllm_config(vllm_config),
        vllm_config.kernel_config.ir_op_priority.set_priority(),
        torch.inference_mode(),
    ):
        distributed.init_distributed_environment(ranks, rank, f"file://{store}", 0, "gloo")
        try:
            distributed.initialize_model_parallel(ranks)
            yield
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


@dataclass
class Request:
    """One row of a batch. vLLM puts the rows that decode first."""

    tokens: list[int]
    """All tokens so far, of which the last `new` are in this batch."""
    new: int
    slots: Sequence[int]
    is_prompt: bool = False
    accepted: int = 1
    checkpoint: tuple[int, int] | None = None
    """After how many of the new tokens the state is also saved, and in which slot."""


def prompt(tokens: list[int], new: int, *slots: int, **others: Any) -> Request:
    return Request(tokens, new, slots, is_prompt=True, **others)


class Runner:
    """Holds vLLM's model with the weights of `reference`. Make and use it within `worker`."""

    Builder = Mamba2AttentionMetadataBuilder

    def __init__(self, reference: PreTrainedModel, device: str) -> None:
        self.config, self.reference, self.device = (
            config.get_current_vllm_config(),
            reference,
            device,
        )
        with torch.device(device), set_default_torch_dtype(self.config.model_config.dtype):
            self.model = self.make_model()
        # vLLM's embedding needs its compiled extension under tensor parallelism.
        self.table = reference.get_input_embeddings().weight.to(
            device, self.config.model_config.dtype
        )
        self.mixers = self.config.compilation_config.static_forward_context
        spec = next(iter(self.mixers.values())).get_kv_cache_spec(self.config)
        # Bytes of all ones are NaN, which shows any read of a state that was never written.
        shape = (len(self.mixers), SLOTS, 1, 1, spec.page_size_bytes)
        self.pages = torch.full(shape, -1, dtype=torch.int8, device=device)
        for mixer, pages in zip(self.mixers.values(), self.pages, strict=True):
            mixer.bind_kv_cache(pages)
        self.builder = self.Builder(spec, list(self.mixers), self.config, torch.device(device))
        # A replayed CUDA graph reads these very tensors.
        self.tokens = torch.zeros(MAX_TOKENS, dtype=torch.int64, device=device)
        self.offsets = torch.zeros(SLOTS, dtype=torch.int32, device=device)

    def make_model(self) -> torch.nn.Module:
        model, weights = Mamba2ForCausalLM(vllm_config=self.config), self.reference.state_dict()
        model.load_weights((f"backbone.{name}", weight) for name, weight in weights.items())
        return model.backbone

    def load(self, batch: Sequence[Request]) -> object:
        """Uploads a batch, and returns the metadata that vLLM builds for it."""
        tokens = [token for row in batch for token in row.tokens[len(row.tokens) - row.new :]]
        self.tokens[: len(tokens)] = torch.tensor(tokens)
        offsets = torch.tensor([0, *(row.new for row in batch)]).cumsum(0).int()
        self.offsets[: len(offsets)] = offsets
        lengths = torch.tensor([len(row.tokens) for row in batch], dtype=torch.int32)
        common = CommonAttentionMetadata(
            query_start_loc=self.offsets[: len(offsets)],
            query_start_loc_cpu=offsets,
            seq_lens=lengths.to(self.device),
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=len(batch),
            num_actual_tokens=len(tokens),
            max_query_len=max(row.new for row in batch),
            max_seq_len=int(lengths.max()),
            block_table_tensor=self._upload([list(row.slots) for row in batch]),
            slot_mapping=self.tokens,
            is_prefilling=torch.tensor([row.is_prompt for row in batch]),
            mamba_prefill_checkpoints={
                i: row.checkpoint for i, row in enumerate(batch) if row.checkpoint
            },
        )
        speculates = self.config.speculative_config is not None
        return self.builder.build(0, common, **self.speculation(batch) if speculates else {})

    def speculation(self, batch: Sequence[Request]) -> dict[str, Tensor]:
        """What the metadata builder needs beside the batch, if there are draft tokens."""
        return {"num_accepted_tokens": self._upload([row.accepted for row in batch])}

    def forward(self, metadata: object, rows: int) -> Tensor:
        """Runs the model on the first `rows` tokens, of which the last may be padding."""
        by_layer = None if metadata is None else dict.fromkeys(self.mixers, metadata)
        positions, embedded = torch.arange(rows, device=self.device), self.table[self.tokens[:rows]]
        with set_forward_context(by_layer, self.config):
            return self.model(None, positions, None, embedded)

    def check(self, batch: Sequence[Request], hidden: Tensor) -> None:
        """Compares each request's rows with transformers' for all its tokens in one call."""
        limit = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}[hidden.dtype]
        start = 0
        for row in batch:
            found, start = hidden[start : start + row.new].float().cpu(), start + row.new
            if row.slots[0] != 0:
                whole = self.reference(torch.tensor([row.tokens]), use_cache=False)
                expected = whole.last_hidden_state[0, -row.new :]
                error = (found - expected).norm(dim=1) / expected.norm(dim=1)
                assert error.max() < limit, f"the rows of {row} are off by {error}"

    def step(self, *batch: Request, padding: int = 0) -> None:
        """Runs a batch, and checks it."""
        rows = sum(row.new for row in batch) + padding
        self.check(batch, self.forward(self.load(batch), rows))

    def _upload(self, entries: list[Any]) -> Tensor:
        return torch.tensor(entries, dtype=torch.int32, device=self.device)


def check_hybrid_pages(runner: Runner) -> None:
    """Has vLLM size attention's pages, with 2 bytes for a token, and checks that they just fit."""
    backend = mock.Mock(customize_spec=lambda _: mock.Mock(page_size_bytes=2))
    backend.get_supported_kernel_block_sizes.return_value = [16]
    type(current_platform)._align_hybrid_block_size(runner.config, backend)
    needed = sum(state[0].nbytes for state in next(iter(runner.mixers.values())).kv_cache)
    assert needed <= 2 * runner.config.cache_config.block_size < needed + 32


def decode_in_a_cuda_graph(runner: Runner, drafts: int) -> None:
    """Captures a step, and checks three replays of it."""
    new = 1 + drafts
    a, b, null = [1, 2, 3][:new], [4, 5, 6][:new], Request([0] * new, new, [0] * new)
    # As in vLLM, one call warms up, and the capture sees only padding.
    metadata, graph = runner.load([null] * 3), torch.cuda.CUDAGraph()
    runner.forward(metadata, 3 * new)
    with torch.cuda.graph(graph):
        hidden = runner.forward(metadata, 3 * new)
    runner.step(prompt(A[:5], 5, *a), prompt(B[:9], 9, *b))
    for step in (1, 2, 3):
        accepted = 1 if step == 1 else new
        batch = [
            Request(B[: 9 + step * new], new, b, accepted=accepted),
            Request(A[: 5 + step * new], new, a, accepted=accepted),
            null,
        ]
        runner.load(batch)
        graph.replay()
        runner.check(batch, hidden)
