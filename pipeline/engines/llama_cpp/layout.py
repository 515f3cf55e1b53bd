"""How each family maps onto an architecture of llama.cpp, and which models those fixed graphs cannot compute."""

from dataclasses import dataclass
from typing import Any

from pipeline.errors import UnsupportedError
from pipeline.models.architecture import Activation, Architecture

OTHER_ENGINES = "Use engine=openvino or engine=aoti."


@dataclass(frozen=True, kw_only=True)
class Layout:
    name: str  # general.architecture
    tensors: dict[str, str]  # linear role: its name within a block
    activation: Activation = "silu"
    interleaved: bool = False  # how its RoPE pairs channels; see `Rope.interleaved`
    rope_tensors: tuple[str, ...] = ()  # where it reads a divisor for each RoPE frequency, if it does
    any_head_dim: bool = False  # whether heads * head_dim may differ from the hidden size
    refused: tuple[str, ...] = ()  # fields of config.json that add tensors which it has no place for


_OUTPUTS = {"o": "attn_output", "down": "ffn_down"}
_APART = {"q": "attn_q", "k": "attn_k", "v": "attn_v", "gate": "ffn_gate", "up": "ffn_up"} | _OUTPUTS
_FUSED = {"qkv": "attn_qkv", "gate_up": "ffn_up"} | _OUTPUTS
_LLAMA = Layout(name="llama", tensors=_APART, interleaved=True, rope_tensors=("rope_freqs",), any_head_dim=True)
LAYOUTS = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Layout(name="qwen2", tensors=_APART),
    "qwen3": Layout(name="qwen3", tensors=_APART, any_head_dim=True, refused=("attention_bias",)),
    # llama.cpp picks one of the two tensors by the size of its cache, not by the length of the text. An engine never
    # goes past the length at which transformers changes over, so both hold the short factors.
    "phi3": Layout(name="phi3", tensors=_FUSED, rope_tensors=("rope_factors_short", "rope_factors_long")),
    "gpt2": Layout(name="gpt2", tensors={"qkv": "attn_qkv", "up": "ffn_up"} | _OUTPUTS, activation="gelu_tanh"),
    "chatglm": Layout(name="chatglm", tensors=_FUSED, interleaved=True),
}
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def context_length(arch: Architecture) -> int:
    """Up to how many tokens the file computes what the model does. These graphs have no sliding window."""
    if arch.rope is None:
        return arch.max_positions
    return min(filter(None, (arch.max_positions, arch.smallest_window, arch.rope.valid_up_to)))


def check_arithmetic(arch: Architecture, config: dict[str, Any]) -> None:
    layout = LAYOUTS[arch.family]

    def refuse(field: str, value: Any) -> UnsupportedError:
        problem = f"config.json: llama.cpp cannot compute a {arch.family} model with {field}={value!r}."
        return UnsupportedError(problem, OTHER_ENGINES)

    if arch.activation != layout.activation:
        field = "hidden_act" if arch.gated else "activation_function"
        raise refuse(field, config.get(field))
    if arch.heads * arch.head_dim != arch.hidden and not layout.any_head_dim:
        raise refuse("kv_channels" if "kv_channels" in config else "head_dim", arch.head_dim)
    for field in layout.refused:
        if config.get(field):
            raise refuse(field, config[field])
    if arch.rope is None or layout.rope_tensors:
        return
    if arch.rope.kind not in ("default", "dynamic", "linear", "yarn"):
        raise refuse("rope_type", arch.rope.kind)
    for field, default in _YARN_DEFAULTS.items():
        if arch.rope.parameters.get(field) not in (None, default):
            raise refuse(f"yarn's {field}", arch.rope.parameters[field])
