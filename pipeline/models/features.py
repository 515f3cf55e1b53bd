"""What a model can ask of an engine. A model derives its features, and an engine declares those that it builds."""

from enum import Enum


class Feature(Enum):
    """Each value is the wording of refusals and of the support table, with the fields of config.json behind it."""

    OPAQUE = "a family that is not described"
    UNEVEN_BLOCKS = "blocks that differ in size or arithmetic"

    LEARNED_POSITIONS = "learned positions"
    ROPE = "RoPE"
    NOPE = "layers without RoPE (no_rope_layers)"
    ROPE_INTERLEAVED = "RoPE on neighbouring channels"
    ROPE_PARTIAL = "RoPE on a part of each head (partial_rotary_factor)"
    ROPE_LINEAR = "linear RoPE scaling"
    ROPE_DYNAMIC = "dynamic RoPE scaling"
    ROPE_LLAMA3 = "llama3 RoPE scaling"
    ROPE_LONGROPE = "longrope RoPE scaling"
    ROPE_YARN = "yarn RoPE scaling"
    YARN_RAMP = "its own ramp for yarn (beta_fast, beta_slow, truncate)"

    SLIDING_WINDOW = "a sliding window (sliding_window)"
    ATTENTION_SCALE = "its own attention scale (scale_attn_weights, scale_attn_by_inverse_layer_idx)"
    FREE_HEAD_DIM = "heads that do not add up to the hidden size (head_dim, kv_channels)"
    QK_NORM = "norms on queries and keys"
    QKV_BIAS = "biases on queries, keys and values (attention_bias)"
    OUTPUT_BIAS = "a bias on the attention's output (attention_bias)"

    RMS_NORM = "RMSNorm"
    LAYER_NORM = "LayerNorm"

    GATED_MLP = "a gated MLP"
    PLAIN_MLP = "an MLP without a gate"
    MLP_BIAS = "biases in the MLP (mlp_bias)"
    SILU = "SiLU (hidden_act, activation_function)"
    GELU = "exact GELU (hidden_act, activation_function)"
    GELU_TANH = "tanh GELU (hidden_act, activation_function)"
    RELU = "ReLU (hidden_act, activation_function)"


def present(conditions: dict[Feature, bool]) -> frozenset[Feature]:
    return frozenset(feature for feature, holds in conditions.items() if holds)
