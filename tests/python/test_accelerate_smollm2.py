"""A real checkpoint generates the same text with warpweld as without it."""

import pytest
import torch

import warpweld

transformers = pytest.importorskip("transformers")

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 4


def test_generates_the_same_text(device):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)
        model = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.bfloat16)
    except OSError as error:
        pytest.skip(f"{CHECKPOINT} cannot be downloaded: {error}")
    model.to(device)
    prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)
    options = {"max_new_tokens": NEW_TOKENS, "return_dict_in_generate": True, "output_logits": True}
    theirs = model.generate(**prompt, **options)

    assert warpweld.accelerate(model) == {"LlamaRMSNorm": 61, "LlamaMLP": 30}
    tokens = model.generate(**prompt, **options).sequences[0, -NEW_TOKENS:]
    assert tokenizer.decode(tokens[0]) == " Paris"
    for token, (logits,) in zip(tokens, theirs.logits, strict=True):
        # Another token may win only by a tie within bf16, after which the texts go their own ways.
        assert logits.max() - logits[token] <= torch.finfo(torch.bfloat16).eps * logits.max().abs()
        if token != logits.argmax():
            break
