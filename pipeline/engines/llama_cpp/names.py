"""The names of a model's tensors in a GGUF file."""

from pipeline.engines.llama_cpp.layout import Layout
from pipeline.models.decoder import Block

STACKED = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}
ROUTER = "ffn_gate_inp"
ROUTED = {"gate": "ffn_gate_exps", "up": "ffn_up_exps", "down": "ffn_down_exps"}
LAYER_EMBEDDING = "per_layer_token_embd"
LAYER_PROJECTION = "per_layer_model_proj"
_LINEARS = {
    "qkv": "attn_qkv",
    "q": "attn_q",
    "k": "attn_k",
    "v": "attn_v",
    "o": "attn_output",
    "q_a": "attn_q_a",
    "kv_a": "attn_kv_a_mqa",
    "kv_b": "attn_kv_b",
    "delta_qkv": "attn_qkv",
    "delta_z": "attn_gate",
    "delta_a": "ssm_alpha",
    "delta_b": "ssm_beta",
    "delta_out": "ssm_out",
    "conv_in": "shortconv.in_proj",
    "conv_out": "shortconv.out_proj",
    "gate_up": "ffn_up",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "shared_gate": "ffn_gate_inp_shexp",
    "layer_gate": "inp_gate",
    "layer_out": "proj",
}
_SHARED_EXPERT = {"gate": "ffn_gate_shexp", "up": "ffn_up_shexp", "down": "ffn_down_shexp"}
_NORMS = {
    "mixer_norm": "attn_norm",
    "mixer_post_norm": "post_attention_norm",
    "ffn_norm": "ffn_norm",
    "ffn_post_norm": "post_ffw_norm",
    "layer_norm": "post_norm",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "q_a_norm": "attn_q_a_norm",
    "kv_a_norm": "attn_kv_a_norm",
    "delta_norm": "ssm_norm",
    "final_norm": "output_norm",
}
# These have their suffix, if any.
TENSORS = {
    "sinks": "attn_sinks.weight",
    "delta_conv": "ssm_conv1d.weight",
    "log_rate": "ssm_a",
    "step_bias": "ssm_dt.bias",
    "conv": "shortconv.conv.weight",
    "choice_bias": "exp_probs_b.bias",
    "output_gain": "layer_output_scale.weight",
}


def linear_names(layout: Layout, block: Block) -> dict[str, str]:
    """By role, the linear layers that the file holds for a block, apart from a router and its experts."""
    linears = block.linears
    left_out = {part for role in layout.fused for part in STACKED[role]} | (STACKED.keys() - set(layout.fused))
    if "v" in linears and linears["v"] == linears["k"]:
        left_out.add("v")
    names = dict(_LINEARS)
    if block.experts:
        names |= _SHARED_EXPERT
    if "q_a" in linears:
        names["q"] = "attn_q_b"
    return {role: names[role] for role in linears if role not in left_out}


def norm_name(layout: Layout, role: str) -> str:
    return layout.renamed.get(role, _NORMS[role])
