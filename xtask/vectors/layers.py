"""Runs a small model of each family in f32, on weights that the tests can generate too."""

import math
from functools import partial

import torch
from families import FAMILIES, HIDDEN, TOKENS, build
from torch import Tensor

FACTOR = "routed_scaling_factor"


def generated(name: str, shape: tuple[int, ...]) -> Tensor:
    """Matches `generated` in tests/suite/src/models/layers/weights.rs. bf16 holds each value."""
    state, values = 0, []
    for byte in [*name.encode(), *bytes(math.prod(shape))]:
        state = ((state + byte) * 6364136223846793005 + 1442695040888963407) % 2**64
        values.append((state >> 56) / 128 - 1)
    return torch.tensor(values[len(name) :]).view(shape)


def without_rotation(_: object, __: object, angles: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """RoPE is part of attention, which is the engine's work, so the tests leave it out."""
    return torch.ones_like(angles[0]), torch.zeros_like(angles[1])


def run(family: str) -> dict[str, Tensor]:
    """Returns the final norm's output, and the routing, which a rounding could otherwise change."""
    model, results = build(family), {}
    for name, parameter in model.named_parameters():
        is_product = parameter.dim() > 1 and "conv1d" not in name and "bias" not in name
        parameter.copy_(generated(name, parameter.shape) / (8 if is_product else 1))
    if family == "gpt2":
        model.wpe.weight.zero_()

    def keep_routing(name: str, _: object, arguments: tuple[Tensor, ...]) -> None:
        results[f"{name}.indices"] = arguments[1].int()
        results[f"{name}.weights"] = arguments[2] / getattr(model.config, FACTOR, 1.0)

    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(partial(keep_routing, name))
        elif name.endswith("rotary_emb"):
            module.register_forward_hook(without_rotation)
    embeddings = generated("input", (1, TOKENS, HIDDEN))
    return results | {"output": model(inputs_embeds=embeddings).last_hidden_state[0]}


def cases() -> dict[str, dict[str, Tensor]]:
    return {family: run(family) for family in FAMILIES}
