"""The families that TensorRT-LLM has a graph for, and the features that each of those graphs computes."""

from pipeline.models.features import Feature

_USUAL = frozenset({Feature.RMS_NORM, Feature.GATED_MLP, Feature.SILU, Feature.ROPE})
_MISTRAL = _USUAL | {Feature.ROPE_LINEAR, Feature.ROPE_DYNAMIC, Feature.FREE_HEAD_DIM}
_NORMALIZED = frozenset({Feature.EXPERTS, Feature.NORMALIZED_ROUTING})
_QWEN3_5 = _USUAL | {Feature.QK_NORM, Feature.FREE_HEAD_DIM, Feature.ROPE_PARTIAL, Feature.UNEVEN_BLOCKS}
_QWEN3_5 |= {Feature.DELTA_NET, Feature.GATED_ATTENTION}
_GEMMA = (_USUAL - {Feature.SILU}) | {Feature.GELU_TANH, Feature.POST_NORMS, Feature.EMBEDDING_GAIN, Feature.QK_NORM}
_GEMMA |= {Feature.ATTENTION_SCALE, Feature.FREE_HEAD_DIM, Feature.SLIDING_WINDOW, Feature.UNEVEN_BLOCKS}

_ON_BOTH_BACKENDS = {
    "llama": _MISTRAL | {Feature.ROPE_LLAMA3},
    "mistral": _MISTRAL,
    "qwen2": _USUAL | {Feature.QKV_BIAS},
    "qwen3": _USUAL | {Feature.QK_NORM, Feature.FREE_HEAD_DIM},
    "phi3": _USUAL | {Feature.ROPE_LONGROPE},
}
ON_TENSORRT = _ON_BOTH_BACKENDS | {
    "gpt2": frozenset(
        {
            Feature.LEARNED_POSITIONS,
            Feature.LAYER_NORM,
            Feature.PLAIN_MLP,
            Feature.GELU_TANH,
            Feature.QKV_BIAS,
            Feature.OUTPUT_BIAS,
            Feature.MLP_BIAS,
        }
    ),
    "chatglm": _USUAL | {Feature.ROPE_INTERLEAVED, Feature.ROPE_PARTIAL, Feature.QKV_BIAS},
    "chatglm1": frozenset({Feature.OPAQUE}),
}
ON_PYTORCH = _ON_BOTH_BACKENDS | {
    "gemma3_text": _GEMMA | {Feature.ROPE_LINEAR},
    "gemma4_text": _GEMMA
    | {Feature.V_NORM, Feature.KEYS_AS_VALUES, Feature.SHARED_KV, Feature.ROPE_PROPORTIONAL}
    | {Feature.LAYER_INPUTS, Feature.OUTPUT_GAIN, Feature.LOGIT_SOFTCAP},
    "mixtral": _USUAL | _NORMALIZED,
    "qwen2_moe": _USUAL | {Feature.QKV_BIAS, Feature.EXPERTS, Feature.RAW_ROUTING, Feature.SHARED_EXPERT},
    "qwen3_moe": _USUAL | _NORMALIZED | {Feature.QK_NORM, Feature.FREE_HEAD_DIM},
    "gpt_oss": _USUAL
    | _NORMALIZED
    | {Feature.QKV_BIAS, Feature.OUTPUT_BIAS, Feature.MLP_BIAS, Feature.FREE_HEAD_DIM, Feature.SLIDING_WINDOW}
    | {Feature.ROPE_YARN, Feature.YARN_FRACTIONS, Feature.LEARNED_SINKS, Feature.CLAMPED_GATE},
    "deepseek_v3": _USUAL
    | _NORMALIZED
    | {Feature.LATENT_ATTENTION, Feature.ROPE_INTERLEAVED, Feature.ROPE_PARTIAL, Feature.ROPE_YARN}
    | {Feature.ATTENTION_SCALE, Feature.FREE_HEAD_DIM, Feature.UNEVEN_BLOCKS}
    | {Feature.GROUPED_ROUTING, Feature.SHARED_EXPERT},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | _NORMALIZED | {Feature.SHARED_EXPERT},
}
FAMILIES = ON_TENSORRT | ON_PYTORCH
SINCE_1_3 = ("gemma4_text", "qwen3_5_text", "qwen3_5_moe_text")  # release 1.2 has no class for these
