"""A small model of each family. The sizes are repeated in tests/suite/src/models/layers."""

import transformers

TOKENS = 8
HIDDEN = 128

COMMON = {
    "vocab_size": 8,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "intermediate_size": 96,
    "moe_intermediate_size": 96,
    "num_experts_per_tok": 3,
    "rms_norm_eps": 1e-5,
    "use_cache": False,
}
DELTA_NET = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 8}

# The keys are transformers' names of the model types.
FAMILIES: dict[str, dict[str, object]] = {
    "llama": {},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "norm_topk_prob": True},
    "qwen3_next": DELTA_NET | {"num_experts": 4, "shared_expert_intermediate_size": 96},
    "qwen3_5_text": DELTA_NET,
    "deepseek_v3": {
        "first_k_dense_replace": 0,
        "moe_intermediate_size": 512,
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "num_key_value_heads": 8,
        "q_lora_rank": 48,
        "kv_lora_rank": 32,
        "head_dim": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
    # At the real limit of 7, nothing in so small a model would be clamped.
    "gpt_oss": {"num_local_experts": 4, "swiglu_limit": 1.0},
    "gemma3_text": {"query_pre_attn_scalar": 16},
    "nemotron_h": {
        "num_hidden_layers": 4,
        "layers_block_type": ["linear_attention", "mlp", "full_attention", "moe"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "chunk_size": 8,
        "n_groups": 4,
        "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 96,
        "routed_scaling_factor": 2.5,
    },
    "granitemoehybrid": MAMBA
    | {
        "layer_types": ["linear_attention"],
        "mamba_expand": 1,
        "num_local_experts": 4,
        "shared_intermediate_size": 96,
        "residual_multiplier": 0.22,
    },
    "falcon_h1": MAMBA
    | {
        "mamba_d_ssm": 128,
        "ssm_out_multiplier": 0.7,
        "attention_out_multiplier": 1.3,
        "mlp_multipliers": [1.7, 0.6],
    },
    "cohere": {"use_qk_norm": False},
    "gpt2": {"n_inner": 96},
    "mamba2": {"num_heads": 8, "expand": 1, "state_size": 16, "n_groups": 1, "chunk_size": 8},
}


def build(family: str) -> transformers.PreTrainedModel:
    """Returns the model without its head, in f32, with transformers' plain PyTorch code."""
    config = transformers.AutoConfig.for_model(family, **(COMMON | FAMILIES[family]))
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModel.from_config(config, **plain).eval()
