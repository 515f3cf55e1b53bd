"""The families that TensorRT-LLM has a graph for, and the features that each of those graphs computes."""

from pipeline.models.features import Feature

_USUAL = frozenset({Feature.RMS_NORM, Feature.GATED_MLP, Feature.SILU, Feature.ROPE})
_MISTRAL = _USUAL | {Feature.ROPE_LINEAR, Feature.ROPE_DYNAMIC, Feature.FREE_HEAD_DIM}

ON_BOTH_BACKENDS = {
    "llama": _MISTRAL | {Feature.ROPE_LLAMA3},
    "mistral": _MISTRAL,
    "qwen2": _USUAL | {Feature.QKV_BIAS},
    "qwen3": _USUAL | {Feature.QK_NORM, Feature.FREE_HEAD_DIM},
    "phi3": _USUAL | {Feature.ROPE_LONGROPE},
}
FAMILIES = ON_BOTH_BACKENDS | {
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
