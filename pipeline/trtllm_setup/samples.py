"""Small seeded models and adapters, made on the spot so that a check needs no download."""

import random
from collections.abc import Sequence
from pathlib import Path

import peft
import tokenizers
import torch
import transformers

from pipeline.text.tokenizer import Tokenizer

END = 2
_SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_VOCAB = 512
_HEADS = 4
_TEMPLATE = "{% for message in messages %}{{ message.role }} {{ message.content }} {% endfor %}assistant"


def make_tokenizer() -> Tokenizer:
    """One word for each token, so that the text of a served answer gives its tokens back."""
    words = [*_SPECIAL.values(), "user", "assistant"]
    words += [f"w{token}" for token in range(len(words), _VOCAB)]
    vocabulary = {word: token for token, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return Tokenizer(backend, _SPECIAL, _TEMPLATE)


def token_rows(lengths: Sequence[int], seed: int) -> list[list[int]]:
    rng = random.Random(seed)
    return [rng.choices(range(len(_SPECIAL), _VOCAB), k=length) for length in lengths]


def make_model(folder: Path, family: str, *, head_dim: int = 96, kv_heads: int = _HEADS) -> Path:
    """The defaults are Phi-3-mini's kind of attention."""
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=_VOCAB,
        hidden_size=_HEADS * head_dim,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=_HEADS,
        num_key_value_heads=kv_heads,
        max_position_embeddings=4096,
        bos_token_id=1,
        eos_token_id=END,
        pad_token_id=END,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.dim() == 2:
            weight.normal_(std=0.8 / weight.shape[1] ** 0.5, generator=generator)
    # Logits far from flat make a wrong token stand out. Special tokens never win, since a server would hide them.
    model.lm_head.weight *= 2.5
    model.lm_head.weight[: len(_SPECIAL)] = 0
    model.to(torch.float16).save_pretrained(folder)
    return folder


def make_adapter(folder: Path, model: Path, modules: Sequence[str]) -> Path:
    """A PEFT adapter that changes the answers far more than FP8 does."""
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    config = peft.LoraConfig(r=8, lora_alpha=8, target_modules=list(modules))
    adapted = peft.get_peft_model(base, config).requires_grad_(False)
    generator = torch.Generator().manual_seed(1)
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            weight.normal_(std=0.8 / weight.shape[1] ** 0.5, generator=generator)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return folder
