"""A decoder, described so that a writer needs to know no family.

Tensors are asked for by role. The model has `embed`, `positions` (if learned), `final_norm` and `head`. A layer has
`attn_norm`, `q`, `k`, `v`, `q_norm` and `k_norm` (if any), `o`, `mlp_norm`, `gate` (if gated), `up` and `down`.
`qkv` and `gate_up` are those projections stacked by rows. A family stores one form; readers can ask for either.
"""

from dataclasses import dataclass
from typing import Literal

from pipeline.models.rope import Rope

FUSED = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}
LINEAR_ROLES = ("qkv", "q", "k", "v", "o", "gate_up", "gate", "up", "down")
NORM_BEFORE = {
    **dict.fromkeys(("qkv", "q", "k", "v"), "attn_norm"),
    **dict.fromkeys(("gate_up", "gate", "up"), "mlp_norm"),
}
Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """What the config of any decoder tells, whether or not its family is known."""

    family: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocab: int
    max_positions: int
    tied: bool
    gated: bool = True
    windows: tuple[int | None, ...] = ()  # per layer: how many tokens a token sees, itself included

    @property
    def input_widths(self) -> set[int]:
        """The column counts of the linear layers, which a quantization group must divide."""
        return {self.hidden, self.heads * self.head_dim, self.ffn}

    @property
    def parameters(self) -> int:
        """About how many weights there are; norms and biases are left out."""
        attention = 2 * self.hidden * self.head_dim * (self.heads + self.kv_heads)
        mlp = (3 if self.gated else 2) * self.hidden * self.ffn
        return self.layers * (attention + mlp) + (1 if self.tied else 2) * self.vocab * self.hidden

    @property
    def smallest_window(self) -> int | None:
        return min(filter(None, self.windows), default=None)


@dataclass(frozen=True, kw_only=True)
class Architecture(Sizes):
    """A pre-norm decoder of a known family."""

    norm: Literal["rms", "layer"]
    eps: float
    activation: Activation
    rope: Rope | None  # None: learned positions
    attention_scales: tuple[float, ...]  # per layer: the factor on q . k
    names: dict[str, str]  # role: module name in transformers, with {} for the layer

    def has(self, role: str) -> bool:
        """Whether the family stores a module for exactly this role."""
        return role in self.names

    def module(self, role: str, layer: int = 0) -> str:
        return self.names[role].format(layer)

    @property
    def linear_roles(self) -> list[str]:
        """The linear layers that each decoder layer stores."""
        return [role for role in LINEAR_ROLES if self.has(role)]

    def shape(self, role: str) -> tuple[int, int]:
        """[out, in] of a layer's linear role."""
        if role in FUSED:
            return sum(self.shape(part)[0] for part in FUSED[role]), self.hidden
        query, key = self.heads * self.head_dim, self.kv_heads * self.head_dim
        rows = {"q": query, "k": key, "v": key, "gate": self.ffn, "up": self.ffn}
        return (rows[role], self.hidden) if role in rows else (self.hidden, {"o": query, "down": self.ffn}[role])

    def pieces(self, role: str, layer: int = 0) -> list[tuple[str, slice]]:
        """The stored modules, and the rows of each, that make up a role when stacked."""
        if self.has(role):
            return [(self.module(role, layer), slice(None))]
        if role in FUSED:
            return [(self.module(part, layer), slice(None)) for part in FUSED[role]]
        fused, parts = next((fused, parts) for fused, parts in FUSED.items() if role in parts)
        start = sum(self.shape(part)[0] for part in parts[: parts.index(role)])
        return [(self.module(fused, layer), slice(start, start + self.shape(role)[0]))]
