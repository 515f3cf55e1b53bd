"""What config.json tells of a model whose family is not described."""

from typing import Any

from pipeline.errors import UnsupportedError
from pipeline.models.decoder import Opaque

_SPELLINGS = {
    "hidden_size": ("n_embd", "d_model"),
    "num_hidden_layers": ("n_layer", "num_layers"),
    "num_attention_heads": ("n_head",),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size", "inner_hidden_size"),
    "max_position_embeddings": ("n_positions", "max_sequence_length", "seq_length"),
}
# These mean experts, latent attention, a recurrent state or uneven blocks.
_NOT_DENSE = (
    "num_experts",
    "num_local_experts",
    "n_routed_experts",
    "kv_lora_rank",
    "mamba_d_state",
    "hybrid_override_pattern",
    "block_configs",
    "layers_block_type",
)


def describe_opaque(config: dict[str, Any], family: str) -> Opaque:
    config = respelled(config)
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    return Opaque(
        family=family,
        vocab=config["vocab_size"],
        hidden=hidden,
        max_positions=config.get("max_position_embeddings") or 2048,
        tied=bool(config.get("tie_word_embeddings")),
        dtype=stored_dtype(config),
        layers=config["num_hidden_layers"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=config.get("head_dim") or hidden // heads,
        ffn=config.get("intermediate_size") or 4 * hidden,
    )


def require_dense(config: dict[str, Any]) -> None:
    """No engine builds anything else without a description, and its sizes would mislead."""
    family = config["model_type"]
    classes = config.get("architectures") or ()
    if classes and not any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in classes):
        raise UnsupportedError(
            f"config.json: the model is a {classes[0]}, and the {family} family is not described.",
            "Choose a causal language model. docs/engines.md lists the described families.",
        )
    found = [f"{key}={config[key]!r}"[:60] for key in _NOT_DENSE if config.get(key)]
    kinds = set(config.get("layer_types") or ()) - {"full_attention", "sliding_attention"}
    found += [f"layer_types with {kind!r}" for kind in sorted(kinds)]
    if found:
        raise UnsupportedError(
            f"config.json: {found[0]} is not supported for {family} models.",
            "No engine builds that in a family that is not described. docs/engines.md lists those that are.",
        )


def respelled(config: dict[str, Any]) -> dict[str, Any]:
    """With the sizes under their usual names too."""
    return {key: config[old] for key, olds in _SPELLINGS.items() for old in olds if config.get(old)} | config


def stored_dtype(config: dict[str, Any]) -> str:
    named = str(config.get("dtype") or config.get("torch_dtype")).removeprefix("torch.")
    return named if named in ("float16", "bfloat16") else "float32"
