"""Makes room in vLLM's pages for the ring that defers a recurrent state's writes.

vLLM copies, caches and frees a state as one tensor. So that tensor gets more columns, and the
layer divides it into the state and its ring.
"""

import contextlib
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba import mamba_utils

import warpweld
from warpweld._limits import MAX_DRAFT_TOKENS, delta_ring_obstacle, state_obstacle

Shapes = tuple[tuple[int, ...], ...]
"""A layer's states: the convolution's, and then `[heads, P, N]` or `[heads, V, K]`."""
MIN_DEFERRED_HEADS = 256
"""The fewest heads in an engine's largest batch for which a gated delta net gets a ring.

A deferred step moves fewer bytes and runs more instructions, so the bytes must be many.
"""


def _state_dtype(config: VllmConfig) -> torch.dtype:
    cache = config.cache_config
    # The gated delta net's states follow the same rule.
    dtypes: tuple[torch.dtype, ...] = mamba_utils.MambaStateDtypeCalculator.mamba2_state_dtype(
        config.model_config.dtype, cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype
    )
    return dtypes[1]


def ring_obstacle(config: VllmConfig, shapes: Shapes, is_delta_rule: bool) -> str | None:
    """Why a layer writes its states at every step, or `None` if it defers them.

    Only the configuration decides. A choice for each batch would make bits depend on batch-mates.
    """
    cache, drafts = config.cache_config, config.num_speculative_tokens
    activations, (_, (heads, *sizes), *others) = config.model_config.dtype, shapes
    if others or cache.use_replayssm:
        return "ReplaySSM keeps them in another form"
    if activations == torch.float32:
        return "the model is in float32"
    if config.kv_transfer_config is not None:
        return "a KV connector may divide them by heads"
    if drafts and cache.enable_prefix_caching:
        return "prefix caching copies the state of each accepted draft"
    if drafts > MAX_DRAFT_TOKENS:
        return f"there are more than {MAX_DRAFT_TOKENS} draft tokens"
    obstacle = state_obstacle(*sizes)
    if obstacle or not is_delta_rule:
        return obstacle
    if heads * config.scheduler_config.max_num_seqs < MIN_DEFERRED_HEADS:
        return f"its largest batch has fewer than {MIN_DEFERRED_HEADS} heads"
    return delta_ring_obstacle(sizes, activations, _state_dtype(config), drafts)


def with_ring(config: VllmConfig, shapes: Shapes, is_delta_rule: bool) -> Shapes:
    """Widens the second of a layer's states so that it also holds a ring, if it is deferred."""
    if ring_obstacle(config, shapes, is_delta_rule):
        return shapes
    conv, (heads, head_dim, state_size) = shapes
    channels = conv[0 if mamba_utils.is_conv_state_dim_first() else 1]
    groups = (channels - heads * head_dim) // (2 * state_size)
    if is_delta_rule:
        ring_bytes = warpweld.delta_rule_ring_bytes((heads, state_size, head_dim), groups)
    else:
        ring_bytes = warpweld.state_ring_bytes((heads, head_dim, state_size), groups)
    columns = math.ceil(ring_bytes / (heads * head_dim * _state_dtype(config).itemsize))
    return conv, (heads, head_dim, state_size + columns)


def divide(states: Tensor, state_size: int) -> tuple[Tensor, Tensor | None]:
    """Returns the pool and the rings in a tensor that `with_ring` may have widened."""
    slots, heads, head_dim, columns = states.shape
    if columns == state_size:
        return states, None
    pool, rings = states.view(slots, -1).tensor_split([heads * head_dim * state_size], 1)
    return pool.unflatten(1, (heads, head_dim, state_size)), rings.view(torch.uint8)


@contextlib.contextmanager
def counting_rings(config: VllmConfig) -> Iterator[None]:
    """Makes a model's class report the wider states. vLLM asks it, and not its layers, for the size
    of a hybrid model's pages."""
    calculator = mamba_utils.MambaStateShapeCalculator
    layers = {"mamba2_state_shape": False, "gated_delta_net_state_shape": True}
    originals = {name: vars(calculator)[name] for name in layers}

    def widened(plain: Callable[..., Shapes], is_delta_rule: bool) -> Callable[..., Shapes]:
        return lambda *args, **kwargs: with_ring(config, plain(*args, **kwargs), is_delta_rule)

    for name, is_delta_rule in layers.items():
        setattr(calculator, name, staticmethod(widened(getattr(calculator, name), is_delta_rule)))
    try:
        yield
    finally:
        for name, original in originals.items():
            setattr(calculator, name, original)
