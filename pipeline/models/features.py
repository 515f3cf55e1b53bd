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
    YARN_RAMP = "its own ramp for yarn (beta_fast, beta_slow)"
    YARN_FRACTIONS = "a ramp for yarn that is not rounded (truncate)"
    ROPE_PROPORTIONAL = "proportional RoPE"

    SLIDING_WINDOW = "a sliding window (sliding_window)"
    ATTENTION_SCALE = "its own attention scale (scale_attn_weights, attention_multiplier and the like)"
    FREE_HEAD_DIM = "heads that do not add up to the hidden size (head_dim, kv_channels)"
    QK_NORM = "norms on queries and keys"
    QKV_BIAS = "biases on queries, keys and values (attention_bias)"
    OUTPUT_BIAS = "a bias on the attention's output (attention_bias)"
    WIDE_QK_NORM = "norms on queries and keys that span all heads"
    V_NORM = "a norm on values"
    KEYS_AS_VALUES = "one projection for keys and values (attention_k_eq_v)"
    ATTENTION_SOFTCAP = "a soft cap on attention scores (attn_logit_softcapping)"
    LEARNED_SINKS = "learned attention sinks"
    TEMPERATURE = "queries that grow with their position (llama_4_scaling_beta)"
    GATED_ATTENTION = "a gate on the attention's output"
    SHARED_KV = "layers that read another's cache (num_kv_shared_layers)"
    LATENT_ATTENTION = "latent attention (kv_lora_rank)"
    DELTA_NET = "linear attention"
    SHORT_CONV = "convolutions in place of attention"
    CONV_BIAS = "biases in those convolutions (conv_bias)"

    RMS_NORM = "RMSNorm"
    LAYER_NORM = "LayerNorm"
    POST_NORMS = "norms after the mixer and the MLP"
    NO_PRE_NORMS = "no norms before them"

    EMBEDDING_GAIN = "scaled embeddings (embedding_multiplier)"
    RESIDUAL_GAIN = "scaled updates (residual_multiplier)"
    OUTPUT_GAIN = "a learned scale on each block's output"
    LAYER_INPUTS = "an embedding for each layer (hidden_size_per_layer_input)"
    LOGIT_GAIN = "scaled logits (logits_scaling)"
    LOGIT_SOFTCAP = "a soft cap on logits (final_logit_softcapping)"

    GATED_MLP = "a gated MLP"
    PLAIN_MLP = "an MLP without a gate"
    MLP_BIAS = "biases in the MLP (mlp_bias)"
    SILU = "SiLU (hidden_act, activation_function)"
    GELU = "exact GELU (hidden_act, activation_function)"
    GELU_TANH = "tanh GELU (hidden_act, activation_function)"
    RELU = "ReLU (hidden_act, activation_function)"

    EXPERTS = "a mixture of experts"
    NORMALIZED_ROUTING = "experts' weights that add up to 1 (norm_topk_prob)"
    RAW_ROUTING = "experts' weights that are not normalized (norm_topk_prob)"
    GROUPED_ROUTING = "routing by sigmoid scores, in groups (n_group)"
    SHARED_EXPERT = "a shared expert"
    CLAMPED_GATE = "a clamped gate (swiglu_limit)"


# What an engine builds if it writes its graph from the description, and reads all of that.
DESCRIBED = frozenset(Feature) - {Feature.OPAQUE}


def present(conditions: dict[Feature, bool]) -> frozenset[Feature]:
    return frozenset(feature for feature, holds in conditions.items() if holds)
