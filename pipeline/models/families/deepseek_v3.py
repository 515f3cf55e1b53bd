"""DeepSeek V3 and R1: latent attention, a few dense layers, and then experts that are chosen by groups."""

from dataclasses import replace

from pipeline.errors import UnsupportedError
from pipeline.models.decoder import Block, Decoder
from pipeline.models.family import Family, Json
from pipeline.models.feed_forward import Experts
from pipeline.models.mixers import LatentAttention
from pipeline.models.parts import Parts
from pipeline.models.pieces import Norm, Projection, Rope
from pipeline.models.rope import rope_parameters, yarn_growth

_DEFAULTS: Json = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
_LATENT_EPS = 1e-6  # whatever `rms_norm_eps` is


def describe(config: Json) -> Decoder:
    config = _DEFAULTS | config
    parts = Parts("deepseek_v3", config | {"head_dim": config["qk_rope_head_dim"]})
    parts.require(scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1, num_key_value_heads=parts.heads)
    rope = parts.rope(interleaved=bool(config["rope_interleave"]))

    def block(layer: int) -> Block:
        dense = layer < config["first_k_dense_replace"]
        return parts.block(layer, _attention(parts, layer, rope), parts.mlp(layer) if dense else _experts(parts, layer))

    return parts.decoder(block)


def _attention(parts: Parts, layer: int, rope: Rope) -> LatentAttention:
    config = parts.config
    module = f"model.layers.{layer}.self_attn"
    bias = bool(config.get("attention_bias"))
    heads = parts.heads
    query_rank = config["q_lora_rank"]
    latent = config["kv_lora_rank"]
    head_dim = config["qk_nope_head_dim"] + rope.dims
    growth = yarn_growth(rope.factor, rope_parameters(config).get("mscale_all_dim") or 0)

    def linear(name: str, rows: int, columns: int, *, bias: bool = False) -> Projection:
        return Projection(module=f"{module}.{name}", rows=rows, columns=columns, bias=bias)

    def norm(name: str) -> Norm:
        return Norm(module=f"{module}.{name}", kind="rms", eps=_LATENT_EPS)

    return LatentAttention(
        module=module,
        q_a=linear("q_a_proj", query_rank, parts.hidden, bias=bias) if query_rank else None,
        q_a_norm=norm("q_a_layernorm") if query_rank else None,
        q=linear("q_b_proj" if query_rank else "q_proj", heads * head_dim, query_rank or parts.hidden),
        kv_a=linear("kv_a_proj_with_mqa", latent + rope.dims, parts.hidden, bias=bias),
        kv_a_norm=norm("kv_a_layernorm"),
        kv_b=linear("kv_b_proj", heads * (config["qk_nope_head_dim"] + config["v_head_dim"]), latent),
        o=linear("o_proj", parts.hidden, heads * config["v_head_dim"], bias=bias),
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        scale=head_dim**-0.5 * growth * growth,
        rope=rope,
    )


def _experts(parts: Parts, layer: int) -> Experts:
    config = parts.config
    width = config["moe_intermediate_size"]
    count = config.get("num_local_experts", config["n_routed_experts"])
    experts = parts.experts(layer, count, width, normalize=bool(config["norm_topk_prob"]))
    router = replace(
        experts.router,
        scoring="sigmoid",
        gain=config["routed_scaling_factor"],
        choice_bias=f"{experts.router.scores.module}.e_score_correction_bias",
        groups=config["n_group"],
        chosen_groups=config["topk_group"],
    )
    if not config["n_shared_experts"]:
        raise UnsupportedError("config.json: n_shared_experts=0 is not supported for deepseek_v3 models.")
    shared = parts.mlp(layer, name="mlp.shared_experts", width=width * config["n_shared_experts"])
    return replace(experts, router=router, shared=shared)


FAMILY = Family(describe)
