"""GPT-2: learned positions, LayerNorm, biases everywhere, and an MLP without a gate."""

from pipeline.models.decoder import Block, Decoder
from pipeline.models.family import Family, Json
from pipeline.models.feed_forward import Mlp
from pipeline.models.mixers import Attention
from pipeline.models.opaque import respelled, stored_dtype
from pipeline.models.parts import Parts, projections
from pipeline.models.pieces import Norm, Projection

_DEFAULTS: Json = {
    "max_position_embeddings": 1024,
    "tie_word_embeddings": True,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
}


def describe(config: Json) -> Decoder:
    config = _DEFAULTS | respelled(config)
    parts = Parts("gpt2", config, activation_key="activation_function")
    parts.require(add_cross_attention=False)
    return Decoder(
        family=parts.family,
        vocab=config["vocab_size"],
        hidden=parts.hidden,
        max_positions=config["max_position_embeddings"],
        tied=bool(config["tie_word_embeddings"]),
        dtype=stored_dtype(config),
        head_outliers=True,
        embedding="transformer.wte",
        positions="transformer.wpe",
        blocks=tuple(_block(parts, layer) for layer in range(config["num_hidden_layers"])),
        final_norm=_norm(parts, "transformer.ln_f"),
        head="lm_head",
    )


def _block(parts: Parts, layer: int) -> Block:
    prefix = f"transformer.h.{layer}"
    hidden = parts.hidden
    scale = parts.head_dim**-0.5 if parts.config["scale_attn_weights"] else 1.0
    if parts.config.get("scale_attn_by_inverse_layer_idx"):
        scale /= layer + 1
    q, k, v = projections([f"{prefix}.attn.c_attn"] * 3, [hidden] * 3, hidden, bias=True)
    attention = Attention(
        module=f"{prefix}.attn",
        q=q,
        k=k,
        v=v,
        o=Projection(module=f"{prefix}.attn.c_proj", rows=hidden, columns=hidden, bias=True),
        heads=parts.heads,
        kv_heads=parts.heads,
        head_dim=parts.head_dim,
        scale=scale,
    )
    mlp = Mlp(
        up=Projection(module=f"{prefix}.mlp.c_fc", rows=parts.ffn, columns=hidden, bias=True),
        down=Projection(module=f"{prefix}.mlp.c_proj", rows=hidden, columns=parts.ffn, bias=True),
        activation=parts.activation(),
    )
    return Block(
        mixer_norm=_norm(parts, f"{prefix}.ln_1"), mixer=attention, ffn_norm=_norm(parts, f"{prefix}.ln_2"), ffn=mlp
    )


def _norm(parts: Parts, module: str) -> Norm:
    return Norm(module=module, kind="layer", eps=parts.config["layer_norm_epsilon"])


FAMILY = Family(describe)
