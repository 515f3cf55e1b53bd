"""How each family maps onto an architecture of llama.cpp, and which features each of those fixed graphs computes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from pipeline.errors import UnsupportedError
from pipeline.models.decoder import Decoder
from pipeline.models.features import Feature
from pipeline.models.mixers import Attending


def _usual_scale(decoder: Decoder, attention: Attending) -> float:
    return attention.head_dim**-0.5


def _own_scale(decoder: Decoder, attention: Attending) -> float:
    return attention.scale


def _gemma_scale(layers_of_27b: int) -> Callable[[Decoder, Attending], float]:
    """llama.cpp knows the largest Gemma by its depth, and gives it another scale."""

    def scale(decoder: Decoder, attention: Attending) -> float:
        return (decoder.hidden // attention.heads if decoder.layers == layers_of_27b else attention.head_dim) ** -0.5

    return scale


@dataclass(frozen=True, kw_only=True)
class Layout:
    name: str  # general.architecture
    optional: frozenset[Feature]  # what its graph computes if the file says so
    always: frozenset[Feature] = frozenset()  # what it computes in any case, so the model must have it
    fused: tuple[str, ...] = ()  # the stacked roles that it stores as one tensor
    renamed: Mapping[str, str] = field(default_factory=dict)  # by role, where it departs from `names.py`
    required: tuple[str, ...] = ()  # tensors and keys that it wants even from a model that has no use for them
    scale: Callable[[Decoder, Attending], float] = _usual_scale  # its factor on q . k
    interleaved: bool = False  # how its RoPE pairs channels; see `Rope.interleaved`
    rope_tensors: tuple[str, ...] = ()  # where it reads a divisor for each RoPE frequency, if it does
    nope_interval: int | None = None  # each layer whose number, from 1, is a multiple of this has no RoPE

    @property
    def features(self) -> frozenset[Feature]:
        return self.optional | self.always

    def window_limit(self, decoder: Decoder) -> int | None:
        """The model's smallest sliding window, if this graph ignores it."""
        return None if Feature.SLIDING_WINDOW in self.features else decoder.smallest_window


_GATED = frozenset({Feature.RMS_NORM, Feature.GATED_MLP, Feature.ROPE})
_USUAL = _GATED | {Feature.SILU, Feature.ROPE_LINEAR, Feature.ROPE_DYNAMIC, Feature.ROPE_YARN}
_BY_ROPE_TENSORS = frozenset({Feature.ROPE_LLAMA3, Feature.ROPE_LONGROPE, Feature.YARN_RAMP, Feature.YARN_FRACTIONS})
_BIASES = frozenset({Feature.QKV_BIAS, Feature.OUTPUT_BIAS, Feature.MLP_BIAS})
_NORMALIZED = frozenset({Feature.EXPERTS, Feature.NORMALIZED_ROUTING})
_RAW = frozenset({Feature.EXPERTS, Feature.RAW_ROUTING})
_GEMMA = _GATED | {
    Feature.GELU_TANH,
    Feature.POST_NORMS,
    Feature.EMBEDDING_GAIN,
    Feature.ATTENTION_SCALE,
    Feature.FREE_HEAD_DIM,
}
_POST_ATTENTION_NORM = {"ffn_norm": "post_attention_norm"}

_LLAMA = Layout(
    name="llama",
    optional=_USUAL | _BY_ROPE_TENSORS | _BIASES | {Feature.FREE_HEAD_DIM},
    interleaved=True,
    rope_tensors=("rope_freqs",),
)
_GRANITE = replace(
    _LLAMA,
    name="granite",
    optional=_LLAMA.optional
    | {Feature.ATTENTION_SCALE, Feature.EMBEDDING_GAIN, Feature.RESIDUAL_GAIN, Feature.LOGIT_GAIN},
    required=("logit_scale", "attention.scale"),
    scale=_own_scale,
)
_OLMO = Layout(
    name="olmo2",
    optional=_USUAL | {Feature.WIDE_QK_NORM, Feature.POST_NORMS, Feature.NO_PRE_NORMS},
    required=("output",),
)
_QWEN3 = Layout(name="qwen3", optional=_USUAL | {Feature.QK_NORM, Feature.FREE_HEAD_DIM})
_QWEN3_5 = Layout(
    name="qwen35",
    optional=_QWEN3.optional | {Feature.ROPE_PARTIAL, Feature.UNEVEN_BLOCKS},
    always=frozenset({Feature.DELTA_NET, Feature.GATED_ATTENTION}),
    renamed=_POST_ATTENTION_NORM,
)
LAYOUTS = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": replace(_LLAMA, always=_NORMALIZED),
    "ministral3": replace(_LLAMA, name="mistral3", optional=_LLAMA.optional | {Feature.TEMPERATURE}),
    "qwen2": Layout(name="qwen2", optional=_USUAL | {Feature.QKV_BIAS}),
    "qwen2_moe": Layout(
        name="qwen2moe",
        optional=_USUAL | {Feature.QKV_BIAS},
        always=_RAW | {Feature.SHARED_EXPERT},
        required=("output",),
    ),
    "qwen3": _QWEN3,
    "qwen3_moe": replace(_QWEN3, name="qwen3moe", always=_NORMALIZED),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(
        _QWEN3_5, name="qwen35moe", always=_QWEN3_5.always | _NORMALIZED | {Feature.SHARED_EXPERT}
    ),
    "phi3": Layout(
        name="phi3",
        optional=_USUAL | _BY_ROPE_TENSORS | {Feature.ROPE_PARTIAL},
        fused=("qkv", "gate_up"),
        # llama.cpp picks one of the two tensors by the size of its cache, not by the length of the text. An engine
        # never goes past the length at which transformers changes over, so both hold the short factors.
        rope_tensors=("rope_factors_short", "rope_factors_long"),
    ),
    "gpt2": Layout(
        name="gpt2",
        optional=_BIASES
        | {Feature.LEARNED_POSITIONS, Feature.LAYER_NORM, Feature.ATTENTION_SCALE}
        | {Feature.PLAIN_MLP, Feature.GELU_TANH},
        fused=("qkv",),
    ),
    "chatglm": Layout(
        name="chatglm",
        optional=_USUAL | {Feature.ROPE_INTERLEAVED, Feature.ROPE_PARTIAL, Feature.QKV_BIAS},
        fused=("qkv", "gate_up"),
        interleaved=True,
    ),
    "smollm3": Layout(name="smollm3", optional=_USUAL | {Feature.NOPE}, interleaved=True, nope_interval=4),
    "gemma2": Layout(
        name="gemma2",
        optional=_GEMMA,
        always=frozenset({Feature.SLIDING_WINDOW, Feature.ATTENTION_SOFTCAP, Feature.LOGIT_SOFTCAP}),
        scale=_gemma_scale(46),
    ),
    "gemma3_text": Layout(
        name="gemma3",
        optional=_GEMMA
        | {Feature.QK_NORM, Feature.SLIDING_WINDOW, Feature.LOGIT_SOFTCAP, Feature.ROPE_LINEAR, Feature.UNEVEN_BLOCKS},
        scale=_gemma_scale(62),
    ),
    "gemma4_text": Layout(
        name="gemma4",
        optional=_GEMMA
        | {Feature.QK_NORM, Feature.V_NORM, Feature.KEYS_AS_VALUES, Feature.SHARED_KV, Feature.ROPE_PROPORTIONAL}
        | {Feature.LAYER_INPUTS, Feature.OUTPUT_GAIN, Feature.LOGIT_SOFTCAP, Feature.UNEVEN_BLOCKS},
        always=frozenset({Feature.SLIDING_WINDOW}),
        required=("rope_freqs", "embedding_length_per_layer_input"),
        scale=_own_scale,
        rope_tensors=("rope_freqs",),
    ),
    "granite": _GRANITE,
    "granitemoe": replace(_GRANITE, name="granitemoe", always=_NORMALIZED),
    "olmo2": _OLMO,
    "olmo3": replace(_OLMO, optional=_OLMO.optional | {Feature.SLIDING_WINDOW, Feature.UNEVEN_BLOCKS}),
    "olmoe": Layout(name="olmoe", optional=_USUAL | {Feature.WIDE_QK_NORM}, always=_RAW, required=("output",)),
    "gpt_oss": Layout(
        name="gpt-oss",
        optional=_USUAL | {Feature.FREE_HEAD_DIM, Feature.YARN_FRACTIONS},  # the last only nearly; see below
        always=_BIASES | _NORMALIZED | {Feature.SLIDING_WINDOW, Feature.LEARNED_SINKS, Feature.CLAMPED_GATE},
        renamed=_POST_ATTENTION_NORM,
        required=("output",),
    ),
    "deepseek_v3": Layout(
        name="deepseek2",
        optional=_GATED
        | {Feature.SILU, Feature.ROPE_YARN, Feature.ROPE_PARTIAL, Feature.ATTENTION_SCALE, Feature.FREE_HEAD_DIM}
        | {Feature.NORMALIZED_ROUTING, Feature.RAW_ROUTING, Feature.GROUPED_ROUTING, Feature.UNEVEN_BLOCKS},
        always=frozenset({Feature.LATENT_ATTENTION, Feature.ROPE_INTERLEAVED, Feature.EXPERTS, Feature.SHARED_EXPERT}),
        interleaved=True,
    ),
    "lfm2": Layout(
        name="lfm2",
        optional=_USUAL | {Feature.UNEVEN_BLOCKS},
        always=frozenset({Feature.SHORT_CONV, Feature.QK_NORM}),
        renamed={"final_norm": "token_embd_norm"},
    ),
}


def rounds_yarn_ramp(decoder: Decoder) -> bool:
    """Where a graph reads no tensor of frequencies, llama.cpp derives them, and always rounds the ends of the ramp."""
    return Feature.YARN_FRACTIONS in decoder.features and not LAYOUTS[decoder.family].rope_tensors


def require_head(decoder: Decoder) -> None:
    if LAYOUTS[decoder.family].name == "gemma2" and not decoder.tied:
        raise UnsupportedError(
            f"config.json: in {decoder.family} models, llama.cpp always uses the embedding as the head "
            "(tie_word_embeddings)."
        )
