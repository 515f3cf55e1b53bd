"""Tiny seeded models of every family, written to disk as their makers ship them."""

import io
import json
import os
import random
from functools import cache

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

VOCAB = 384
END = 2
WIDTH = int(os.environ.get("TINY_WIDTH", 1))  # widens every model, for kernels that take no head of 16
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ '<s>' + m.role + '\\n' + m.content + '</s>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<s>assistant\\n' }}{% endif %}"
)
_WORDS = "the a river stone engine builds small quiet model token of and runs over under light cold seven why north"
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64 * WIDTH,
    "intermediate_size": 128 * WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": END,
    "pad_token_id": END,
}
_WINDOW = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _SIZES | _WINDOW | {"head_dim": 32}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.8,
}
_CHOICES = {"num_experts_per_tok": 2, "intermediate_size": 64 * WIDTH}
_QWEN_EXPERTS = _CHOICES | {"num_experts": 6, "moe_intermediate_size": 32 * WIDTH}
_QWEN3_5 = _SIZES | {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_conv_kernel_dim": 3,
}
_SHORT = {"original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 8.0} | _SHORT
CONFIGS = {
    "llama": _SIZES | {"tie_word_embeddings": True, "rope_theta": 5000.0},
    "mistral": _SIZES | {"sliding_window": None, "head_dim": 32},
    "qwen2": _SIZES | {"rope_theta": 1e6},
    "qwen3": _SIZES | {"head_dim": 32, "tie_word_embeddings": True},
    "phi3": _SIZES | {"original_max_position_embeddings": 256},
    "smollm3": _SIZES | {"num_hidden_layers": 4, "rope_theta": 5000.0},
    "gpt2": {"vocab_size": VOCAB, "n_embd": 64 * WIDTH, "n_layer": 2, "n_head": 4, "n_positions": 256}
    | {"bos_token_id": 1, "eos_token_id": END},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0, "query_pre_attn_scalar": 9},
    "gemma3_text": _GEMMA | {"query_pre_attn_scalar": 20, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "gemma4_text": _GEMMA
    | {"num_hidden_layers": 4, "layer_types": 2 * _WINDOW["layer_types"], "num_kv_shared_layers": 2}
    | {"head_dim": 16, "global_head_dim": 32, "use_double_wide_mlp": True, "final_logit_softcapping": 6.0}
    | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB},
    "granite": _SIZES | _MULTIPLIERS | {"attention_bias": True, "mlp_bias": True},
    "olmo2": _SIZES | {"rope_theta": 5000.0},
    "olmo3": _SIZES | _WINDOW | {"rope_scaling": YARN},
    "ministral3": _SIZES | {"head_dim": 32, "rope_parameters": YARN | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.5}},
    "granitemoe": _SIZES | _MULTIPLIERS | _CHOICES | {"num_local_experts": 6, "tie_word_embeddings": True},
    "qwen2_moe": _SIZES | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 96 * WIDTH},
    "qwen3_moe": _SIZES | _QWEN_EXPERTS | {"head_dim": 32, "norm_topk_prob": True},
    "mixtral": _SIZES | _CHOICES | {"num_local_experts": 4},
    "olmoe": _SIZES | _CHOICES | {"num_experts": 6, "num_experts_per_tok": 3, "num_key_value_heads": 4},
    "gpt_oss": _GEMMA | _CHOICES | {"num_local_experts": 6, "rope_parameters": YARN | {"rope_theta": 1e4}},
    "deepseek_v3": _SIZES
    | {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "first_k_dense_replace": 1}
    | {"qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 16, "moe_intermediate_size": 32 * WIDTH}
    | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "n_shared_experts": 2}
    | {"routed_scaling_factor": 1.5, "rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 32 * WIDTH},
    "lfm2": _SIZES | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32, "conv_L_cache": 4},
}
CHATGLM = {
    "model_type": "chatglm",
    "architectures": ["ChatGLMModel"],
    "auto_map": {"AutoModelForCausalLM": "modeling_chatglm.ChatGLMForConditionalGeneration"},
    "num_layers": 2,
    "hidden_size": 64,
    "ffn_hidden_size": 128,
    "kv_channels": 16,
    "num_attention_heads": 4,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
    "padded_vocab_size": VOCAB,
    "seq_length": 256,
    "layernorm_epsilon": 1e-5,
    "add_qkv_bias": True,
    "add_bias_linear": False,
    "rmsnorm": True,
    "original_rope": True,
    "eos_token_id": END,
    "pad_token_id": 0,
    "torch_dtype": "float32",
}
FAMILIES = (*CONFIGS, "chatglm")
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | _SHORT
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [9.0] * 4}
# A family, and changes to its config that give it features which no model of CONFIGS has.
VARIANTS = {
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "dynamic": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 4.0}}),
    "llama3": ("llama", {"rope_scaling": _LLAMA3}),
    "yarn": ("qwen2", {"rope_scaling": YARN}),
    "beta_fast": ("llama", {"rope_scaling": YARN | {"beta_fast": 2}}),
    "partial_rotary_factor": (
        "phi3",
        {"max_position_embeddings": 1024, "partial_rotary_factor": 0.5, "rope_scaling": _LONGROPE},
    ),
    "longrope": (
        "phi3",
        {
            "max_position_embeddings": 1024,
            "rope_scaling": _LONGROPE | {"short_factor": [1.0, 3.0] * 4 * WIDTH, "long_factor": [9.0] * 8 * WIDTH},
        },
    ),
    "no_rope_layers": ("smollm3", {"no_rope_layers": [0, 1, 1, 0]}),
    "nope_with_window": ("smollm3", {"use_sliding_window": True, "sliding_window": 9}),
    "nope_with_yarn": ("smollm3", {"rope_scaling": YARN}),
    "sliding_window": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "attention_bias": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}),
    "hidden_act": ("llama", {"hidden_act": "gelu"}),
    "activation_function": ("gpt2", {"activation_function": "relu", "n_inner": 96}),
    "scale_attn": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "scale_attn_weights": False}),
    "attention_k_eq_v": (
        "gemma4_text",
        {
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "hidden_size_per_layer_input": 0,
            "num_kv_shared_layers": 0,
        },
    ),
    "truncate": ("gpt_oss", {"rope_parameters": YARN | {"rope_theta": 1e4, "truncate": False}}),
    "truncate_by_tensor": ("llama", {"rope_scaling": YARN | {"truncate": False}}),
    "swiglu_limit": ("gpt_oss", {"swiglu_limit": 1.0}),
    "mlp_only_layers": ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "q_lora_rank": ("deepseek_v3", {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "norm_topk_prob": False}),
    "rope_interleave": ("deepseek_v3", {"rope_interleave": False, "v_head_dim": 48, "rms_norm_eps": 0.01}),
    "linear_value_head_dim": ("qwen3_5_text", {"linear_value_head_dim": 16}),
    "conv_bias": ("lfm2", {"conv_bias": True}),
}


def sentences(count, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(_WORDS.split(), k=rng.randint(6, 14))).capitalize() + "." for _ in range(count)]


def token_rows(lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(3, VOCAB - 32) for _ in range(length)] for length in lengths]


def byte_level_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB - 16,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(sentences(200), trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=CHAT_TEMPLATE
    )


@cache
def sentencepiece_model():
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*sentences(200), "你好 世界 问：答："]),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCAB - 24,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        character_coverage=1.0,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def random_weight(name, shape, generator):
    """Large enough that logits are far from flat, with norms and biases that matter."""
    noise = torch.randn(shape, generator=generator)
    if name.endswith("bias"):
        return noise * 0.1
    if len(shape) > 1:
        return noise * (0.5 if "conv" in name and len(shape) == 3 else 0.15 / WIDTH**0.5)
    return noise * 0.2 + (-2 if name.endswith("A_log") else 1)  # a slow decay, so that a state matters


def make_model(folder, family="llama", seed=0, dtype=torch.float32, **changes):
    """`changes` go into the config. `family` may be any model type of transformers that takes Llama's sizes."""
    folder.mkdir(parents=True, exist_ok=True)
    generator = torch.Generator().manual_seed(seed)
    if family == "chatglm":
        return _make_chatglm(folder, generator, CHATGLM | changes)
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(CONFIGS.get(family, _SIZES) | changes)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        offset = "norm" in name and name.endswith("weight") and not weight.any()  # the family adds 1 to this norm
        weight.data = random_weight(name, weight.shape, generator) - int(offset)
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "e_score_correction_bias")):
            buffer.data = random_weight(name, buffer.shape, generator)
    model.to(dtype).save_pretrained(folder)
    if family in ("mistral", "phi3"):
        (folder / "tokenizer.model").write_bytes(sentencepiece_model())
        settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": CHAT_TEMPLATE}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    else:
        byte_level_tokenizer().save_pretrained(folder)
    return folder


def _make_chatglm(folder, generator, config):
    hidden, ffn, vocab = config["hidden_size"], config["ffn_hidden_size"], config["padded_vocab_size"]
    qkv = hidden + 2 * config["multi_query_group_num"] * config["kv_channels"]
    shapes = {
        "embedding.word_embeddings.weight": (vocab, hidden),
        "encoder.final_layernorm.weight": (hidden,),
        "output_layer.weight": (vocab, hidden),
    }
    for layer in range(config["num_layers"]):
        for name, shape in {
            "input_layernorm.weight": (hidden,),
            "self_attention.query_key_value.weight": (qkv, hidden),
            "self_attention.query_key_value.bias": (qkv,),
            "self_attention.dense.weight": (hidden, hidden),
            "post_attention_layernorm.weight": (hidden,),
            "mlp.dense_h_to_4h.weight": (2 * ffn, hidden),
            "mlp.dense_4h_to_h.weight": (hidden, ffn),
        }.items():
            shapes[f"encoder.layers.{layer}.{name}"] = shape
    tensors = {f"transformer.{name}": random_weight(name, shape, generator) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    settings = {"tokenizer_class": "ChatGLMTokenizer", "added_tokens_decoder": {"0": {"content": "<|user|>"}}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def make_adapter(folder, model_folder, seed=0, **options):
    """A real PEFT adapter whose update is far from zero.

    Unless told otherwise, it targets every linear layer of the blocks, apart from routers and their experts.
    """
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    targets = "all-linear"
    if any("experts" in name or "per_layer" in name for name, _ in model.named_modules()):
        targets = [
            name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear) and ".layers." in name
        ]
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": targets} | options)
    wrapped = peft.get_peft_model(model, config)
    generator = torch.Generator().manual_seed(seed + 100)
    for name, weight in wrapped.named_parameters():
        if "lora_" in name and weight.dim() == 2:
            weight.data = torch.randn(weight.shape, generator=generator) * 0.1
    wrapped.save_pretrained(folder, save_embedding_layers=False)
    return folder
