"""The part of a block that mixes tokens: attention of three kinds, and two recurrent layers. See `decoder.py`.

Each has its linear layers by role in `linears`. `products` are the roles that cover each module once.
"""

from typing import ClassVar

from pipeline.models.features import Feature, present
from pipeline.models.pieces import Norm, Projection, Rope, Siblings, Stack, by_role, given
from pipeline.records import Record


class Temperature(Record):
    """A query grows by `1 + gain * log(1 + position // period)`."""

    gain: float
    period: int


class Attending(Record):
    """Causal attention, whichever way its queries, keys and values are made. Norms come before RoPE."""

    module: str
    q: Projection
    o: Projection
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # the factor on q . k
    window: int | None = None  # how many tokens a token sees, itself included
    rope: Rope | None = None
    q_norm: Norm | None = None
    softcap: float | None = None  # scores become `softcap * tanh(score / softcap)`
    sinks: bool = False  # `module.sinks` has a score for each head, which joins the softmax and has no value
    temperature: Temperature | None = None

    @property
    def value_dim(self) -> int:
        return self.o.columns // self.heads

    @property
    def cache_width(self) -> int:
        """How many numbers it caches for one token."""
        return self.kv_heads * (self.head_dim + self.value_dim)

    @property
    def tensors(self) -> dict[str, str]:
        """By role, the names of those that are neither a linear layer's nor a norm's."""
        return {"sinks": f"{self.module}.sinks"} if self.sinks else {}

    @property
    def features(self) -> frozenset[Feature]:
        own = present(
            {
                Feature.ROPE_PARTIAL: self.rope is not None and self.rope.dims < self.head_dim,
                Feature.SLIDING_WINDOW: bool(self.window),
                Feature.ATTENTION_SCALE: self.scale != self.head_dim**-0.5,
                Feature.FREE_HEAD_DIM: self.o.rows != self.o.columns,
                Feature.QKV_BIAS: self.q.bias,
                Feature.OUTPUT_BIAS: self.o.bias,
                Feature.ATTENTION_SOFTCAP: self.softcap is not None,
                Feature.LEARNED_SINKS: self.sinks,
                Feature.TEMPERATURE: self.temperature is not None,
            }
        )
        return own | self.rope.features if self.rope else own


class Attention(Attending):
    products: ClassVar[tuple[str, ...]] = ("qkv", "o")

    k: Projection
    v: Projection  # may be `k` itself
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    norms_span_heads: bool = False  # `q_norm` and `k_norm` take all heads as one vector
    gated: bool = False  # in `q`, each head is followed by as many rows whose sigmoid multiplies that head's output

    @property
    def linears(self) -> dict[str, Stack]:
        return {"qkv": Stack.of(self.q, self.k, self.v)} | by_role(q=self.q, k=self.k, v=self.v, o=self.o)

    @property
    def norms(self) -> dict[str, Norm]:
        return given(q_norm=self.q_norm, k_norm=self.k_norm, v_norm=self.v_norm)

    def siblings(self, norm: Norm | None) -> list[Siblings]:
        return [Siblings(norm, (self.q, self.k, self.v))]

    @property
    def features(self) -> frozenset[Feature]:
        return super().features | present(
            {
                Feature.QK_NORM: bool(self.q_norm or self.k_norm) and not self.norms_span_heads,
                Feature.WIDE_QK_NORM: self.norms_span_heads,
                Feature.V_NORM: self.v_norm is not None,
                Feature.KEYS_AS_VALUES: self.v == self.k,
                Feature.GATED_ATTENTION: self.gated,
            }
        )


class SharedAttention(Attending):
    """Its own queries, on the keys and values of an earlier layer."""

    products: ClassVar[tuple[str, ...]] = ("q", "o")

    source: int  # that layer

    @property
    def cache_width(self) -> int:
        return 0

    @property
    def linears(self) -> dict[str, Stack]:
        return by_role(q=self.q, o=self.o)

    @property
    def norms(self) -> dict[str, Norm]:
        return given(q_norm=self.q_norm)

    def siblings(self, norm: Norm | None) -> list[Siblings]:
        return [Siblings(norm, (self.q,))]

    @property
    def features(self) -> frozenset[Feature]:
        return super().features | {Feature.SHARED_KV}


class LatentAttention(Attending):
    """Queries are `q(q_a_norm(q_a(x)))`, or just `q(x)`. The last `rope.dims` channels of each are rotated.

    `kv_a(x)` is a latent vector, and then the rotated part of the key, which all heads share. For each head,
    `kv_b(kv_a_norm(latent))` is the rest of its key, and then its value.
    """

    q_a: Projection | None
    q_a_norm: Norm | None
    kv_a: Projection
    kv_a_norm: Norm
    kv_b: Projection

    @property
    def rotated_dim(self) -> int:
        return self.kv_a.rows - self.kv_b.columns

    @property
    def products(self) -> tuple[str, ...]:
        return tuple(self.linears)

    @property
    def linears(self) -> dict[str, Stack]:
        return by_role(q_a=self.q_a, q=self.q, kv_a=self.kv_a, kv_b=self.kv_b, o=self.o)

    @property
    def norms(self) -> dict[str, Norm]:
        return given(q_a_norm=self.q_a_norm, kv_a_norm=self.kv_a_norm)

    def siblings(self, norm: Norm | None) -> list[Siblings]:
        inner = [Siblings(self.q_a_norm, (self.q,))] if self.q_a else []
        return [Siblings(norm, (self.q_a or self.q, self.kv_a)), Siblings(self.kv_a_norm, (self.kv_b,)), *inner]

    @property
    def features(self) -> frozenset[Feature]:
        return super().features | {Feature.LATENT_ATTENTION}


class Recurrent(Record):
    """Its past is a state of fixed size, from which no token can be evicted. It has a causal depthwise convolution."""

    rope: ClassVar[None] = None
    window: ClassVar[None] = None
    cache_width: ClassVar[int] = 0

    module: str
    o: Projection
    kernel: int  # the convolution's width, in tokens


class DeltaNet(Recurrent):
    """Linear attention by the gated delta rule. `silu(conv(qkv(x)))` gives q, k and v, and q and k get unit length.

    Each value head has a state S [key_dim, value_dim], and shares a key head with its neighbours. For each token:

        S *= exp(-exp(A_log) * softplus(a(x) + dt_bias))
        S += outer(k, sigmoid(b(x)) * (v - k @ S))
        output = norm(q @ S / sqrt(key_dim)) * silu(z(x))
    """

    products: ClassVar[tuple[str, ...]] = ("delta_qkv", "delta_z", "delta_a", "delta_b", "delta_out")
    features: ClassVar[frozenset[Feature]] = frozenset({Feature.DELTA_NET})
    unit_eps: ClassVar[float] = 1e-6  # under the root of a length

    qkv: Projection
    z: Projection
    a: Projection
    b: Projection
    norm: Norm
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int

    @property
    def channels(self) -> int:
        """Of the convolution."""
        return self.qkv.rows

    @property
    def linears(self) -> dict[str, Stack]:
        return by_role(delta_qkv=self.qkv, delta_z=self.z, delta_a=self.a, delta_b=self.b, delta_out=self.o)

    @property
    def norms(self) -> dict[str, Norm]:
        return {"delta_norm": self.norm}

    @property
    def tensors(self) -> dict[str, str]:
        names = {"delta_conv": "conv1d.weight", "log_rate": "A_log", "step_bias": "dt_bias"}
        return {role: f"{self.module}.{name}" for role, name in names.items()}

    def siblings(self, norm: Norm | None) -> list[Siblings]:
        return [Siblings(norm, (self.qkv, self.z, self.a, self.b))]


class ShortConv(Recurrent):
    """`o(c * conv(b * y))`, where b, c and y are the thirds of `input(x)`."""

    products: ClassVar[tuple[str, ...]] = ("conv_in", "conv_out")

    input: Projection  # if it has a bias, so has the convolution

    @property
    def channels(self) -> int:
        return self.o.columns

    @property
    def linears(self) -> dict[str, Stack]:
        return by_role(conv_in=self.input, conv_out=self.o)

    @property
    def norms(self) -> dict[str, Norm]:
        return {}

    @property
    def tensors(self) -> dict[str, str]:
        bias = {"conv_bias": f"{self.module}.conv.bias"} if self.input.bias else {}
        return {"conv": f"{self.module}.conv.weight"} | bias

    def siblings(self, norm: Norm | None) -> list[Siblings]:
        return [Siblings(norm, (self.input,))]

    @property
    def features(self) -> frozenset[Feature]:
        return present({Feature.SHORT_CONV: True, Feature.CONV_BIAS: self.input.bias})


Mixer = Attention | SharedAttention | LatentAttention | DeltaNet | ShortConv
