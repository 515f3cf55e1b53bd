"""How each family maps onto an architecture of llama.cpp, and which features each of those fixed graphs computes."""

from dataclasses import dataclass

from pipeline.models.decoder import Block, Decoder, Norm
from pipeline.models.features import Feature


@dataclass(frozen=True, kw_only=True)
class Layout:
    name: str  # general.architecture
    tensors: dict[str, str]  # linear role: its name within a block
    features: frozenset[Feature]
    interleaved: bool = False  # how its RoPE pairs channels; see `Rope.interleaved`
    rope_tensors: tuple[str, ...] = ()  # where it reads a divisor for each RoPE frequency, if it does
    nope_interval: int | None = None  # each layer whose number, from 1, is a multiple of this has no RoPE


_OUTPUTS = {"o": "attn_output", "down": "ffn_down"}
_APART = {"q": "attn_q", "k": "attn_k", "v": "attn_v", "gate": "ffn_gate", "up": "ffn_up"} | _OUTPUTS
_FUSED = {"qkv": "attn_qkv", "gate_up": "ffn_up"} | _OUTPUTS

_USUAL = frozenset(
    {
        Feature.RMS_NORM,
        Feature.GATED_MLP,
        Feature.SILU,
        Feature.ROPE,
        Feature.ROPE_LINEAR,
        Feature.ROPE_DYNAMIC,
        Feature.ROPE_YARN,
    }
)
_BY_ROPE_TENSORS = frozenset({Feature.ROPE_LLAMA3, Feature.ROPE_LONGROPE, Feature.YARN_RAMP})
_BIASES = frozenset({Feature.QKV_BIAS, Feature.OUTPUT_BIAS, Feature.MLP_BIAS})

_LLAMA = Layout(
    name="llama",
    tensors=_APART,
    features=_USUAL | _BY_ROPE_TENSORS | _BIASES | {Feature.FREE_HEAD_DIM},
    interleaved=True,
    rope_tensors=("rope_freqs",),
)
LAYOUTS = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Layout(name="qwen2", tensors=_APART, features=_USUAL | {Feature.QKV_BIAS}),
    "qwen3": Layout(name="qwen3", tensors=_APART, features=_USUAL | {Feature.QK_NORM, Feature.FREE_HEAD_DIM}),
    "phi3": Layout(
        name="phi3",
        tensors=_FUSED,
        features=_USUAL | _BY_ROPE_TENSORS | {Feature.ROPE_PARTIAL},
        # llama.cpp picks one of the two tensors by the size of its cache, not by the length of the text. An engine
        # never goes past the length at which transformers changes over, so both hold the short factors.
        rope_tensors=("rope_factors_short", "rope_factors_long"),
    ),
    "gpt2": Layout(
        name="gpt2",
        tensors={"qkv": "attn_qkv", "up": "ffn_up"} | _OUTPUTS,
        features=_BIASES
        | {Feature.LEARNED_POSITIONS, Feature.LAYER_NORM, Feature.ATTENTION_SCALE}
        | {Feature.PLAIN_MLP, Feature.GELU_TANH},
    ),
    "chatglm": Layout(
        name="chatglm",
        tensors=_FUSED,
        features=_USUAL | {Feature.ROPE_INTERLEAVED, Feature.ROPE_PARTIAL, Feature.QKV_BIAS},
        interleaved=True,
    ),
    "smollm3": Layout(
        name="smollm3",
        tensors=_APART,
        features=_USUAL | {Feature.NOPE},
        interleaved=True,
        nope_interval=4,
    ),
}


def block_norms(block: Block) -> dict[str, Norm]:
    """By their names within a block of the file."""
    norms = {
        "attn_norm": block.mixer_norm,
        "attn_q_norm": block.mixer.q_norm,
        "attn_k_norm": block.mixer.k_norm,
        "ffn_norm": block.ffn_norm,
    }
    return {name: norm for name, norm in norms.items() if norm}


def unfoldable_roles(block: Block) -> list[str]:
    """The graph has no multiply for AWQ's scales, so each must fold into the rows that make the layer's input."""
    roles = []
    if block.mixer.heads != block.mixer.kv_heads:  # one row of v feeds several columns of o
        roles.append("o")
    if not block.ffn.gate:  # the activation lies between up and down
        roles.append("down")
    return roles


def context_length(decoder: Decoder) -> int:
    """Up to how many tokens the file computes what the model does. These graphs have no sliding window."""
    bounds = (decoder.max_positions, decoder.smallest_window, *(rope.valid_up_to for rope in decoder.ropes))
    return min(bound for bound in bounds if bound)
