"""The parts that most families share, read from config.json under the names that transformers gave Llama's."""

from collections.abc import Callable, Sequence
from typing import Any

from pipeline.errors import InputError, UnsupportedError
from pipeline.models.decoder import Block, Decoder
from pipeline.models.feed_forward import Experts, Mlp, Router
from pipeline.models.mixers import Attention, Mixer
from pipeline.models.opaque import stored_dtype
from pipeline.models.pieces import Activation, Norm, Projection, Rope, RopeKind
from pipeline.models.rope import describe_rope, rope_parameters

FULL = "full_attention"
SLIDING = "sliding_attention"
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


class Parts:
    """`config` includes the family's defaults: what transformers assumes for a field that config.json lacks."""

    def __init__(
        self, family: str, config: dict[str, Any], *, norm_offset: float = 0.0, activation_key: str = "hidden_act"
    ) -> None:
        self.family = family
        self.norm_offset = norm_offset
        self.activation_key = activation_key
        self.config = config
        self.hidden: int = config["hidden_size"]
        self.heads: int = config["num_attention_heads"]
        self.kv_heads: int = config.get("num_key_value_heads") or self.heads
        self.head_dim: int = config.get("head_dim") or self.hidden // self.heads
        self.ffn: int = config.get("intermediate_size") or 4 * self.hidden
        self.require(is_causal=True, per_layer_config=None)

    def require(self, **fixed: object) -> None:
        """Refuse any other value of fields that change the arithmetic, and are not described."""
        for key, value in fixed.items():
            if self.config.get(key) not in (value, None):
                raise UnsupportedError(
                    f"config.json: {key}={self.config[key]!r} is not supported for {self.family} models."
                )

    def activation(self) -> Activation:
        key = self.activation_key
        name = self.config.get(key, "silu")
        if name not in _ACTIVATIONS:
            raise UnsupportedError(
                f"config.json: {key}={name!r} is not supported.", f"Supported: {', '.join(_ACTIVATIONS)}."
            )
        return _ACTIVATIONS[name]

    def rope(
        self,
        given: dict[str, Any] | None = None,
        *,
        interleaved: bool = False,
        partial: bool = False,
        aliases: dict[str, RopeKind] | None = None,
    ) -> Rope:
        """`given` replaces the config's own parameters. `partial` says whether the family obeys
        `partial_rotary_factor`. `aliases` rename kinds of scaling."""
        given = rope_parameters(self.config) if given is None else given
        return describe_rope(
            self.config, given, self.head_dim, interleaved=interleaved, partial=partial, aliases=aliases or {}
        )

    def typed_rope(self, layer_type: str, theta: float) -> Rope:
        """For families with a RoPE for each type of layer. The old `rope_scaling` concerns full attention alone."""
        given = {"rope_theta": theta} | ((self.config.get("rope_parameters") or {}).get(layer_type) or {})
        if layer_type == FULL:
            given |= self.config.get("rope_scaling") or {}
        return self.rope(given)

    def layer_type(self, layer: int, default: str, known: Sequence[str] = (FULL, SLIDING)) -> str:
        """`default` is the family's rule for a config.json that does not list the types."""
        types = self.config.get("layer_types")
        if not types:
            return default
        if types[layer] not in known:
            raise UnsupportedError(f"config.json: layer_types has {types[layer]!r}, which {self.family} models lack.")
        return types[layer]

    def window(self, layer: int, *, slides: bool) -> int | None:
        """For families with `layer_types`. `slides` is their rule for a config.json that does not list them."""
        slides = self.layer_type(layer, SLIDING if slides else FULL) == SLIDING
        return self.config["sliding_window"] if slides else None

    def norm(self, module: str) -> Norm:
        return Norm(module=module, kind="rms", eps=self.config.get("rms_norm_eps", 1e-6), offset=self.norm_offset)

    def attention(
        self,
        layer: int,
        rope: Rope | None,
        *,
        window: int | None = None,
        qkv_bias: bool = False,
        o_bias: bool = False,
        qk_norm: bool = False,
        fused: bool = False,
    ) -> Attention:
        module = f"model.layers.{layer}.self_attn"
        queries = self.heads * self.head_dim
        keys = self.kv_heads * self.head_dim
        names = ["qkv_proj"] * 3 if fused else ["q_proj", "k_proj", "v_proj"]
        q, k, v = projections([f"{module}.{name}" for name in names], [queries, keys, keys], self.hidden, qkv_bias)
        return Attention(
            module=module,
            q=q,
            k=k,
            v=v,
            o=Projection(module=f"{module}.o_proj", rows=self.hidden, columns=queries, bias=o_bias),
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            scale=self.head_dim**-0.5,
            window=window,
            rope=rope,
            q_norm=self.norm(f"{module}.q_norm") if qk_norm else None,
            k_norm=self.norm(f"{module}.k_norm") if qk_norm else None,
        )

    def mlp(self, layer: int, *, bias: bool = False, fused: bool = False, name: str = "mlp", width: int = 0) -> Mlp:
        module = f"model.layers.{layer}.{name}"
        width = width or self.ffn
        names = ["gate_up_proj"] * 2 if fused else ["gate_proj", "up_proj"]
        gate, up = projections([f"{module}.{name}" for name in names], [width, width], self.hidden, bias)
        down = Projection(module=f"{module}.down_proj", rows=self.hidden, columns=width, bias=bias)
        return Mlp(gate=gate, up=up, down=down, activation=self.activation())

    def steering(self, module: str, rows: int, *, bias: bool = False) -> Projection:
        """A small projection of the hidden state that stays in floats, such as a router."""
        return Projection(module=module, rows=rows, columns=self.hidden, bias=bias, keep_float=True)

    def experts(
        self, layer: int, count: int, width: int, *, normalize: bool, name: str = "mlp", router: str = "gate"
    ) -> Experts:
        module = f"model.layers.{layer}.{name}"
        chosen = self.config["num_experts_per_tok"]
        if not 0 < chosen <= count:
            raise InputError(f"config.json: num_experts_per_tok={chosen}, but there are {count} experts.", "Mend it.")
        return Experts(
            module=f"{module}.experts",
            router=Router(scores=self.steering(f"{module}.{router}", count), chosen=chosen, normalize=normalize),
            width=width,
            activation=self.activation(),
        )

    def block(self, layer: int, mixer: Mixer, ffn: Mlp | Experts) -> Block:
        return Block(
            mixer_norm=self.norm(f"model.layers.{layer}.input_layernorm"),
            mixer=mixer,
            ffn_norm=self.norm(f"model.layers.{layer}.post_attention_layernorm"),
            ffn=ffn,
        )

    def post_normed_block(self, layer: int, mixer: Mixer, ffn: Mlp, *, pre_norms: bool) -> Block:
        prefix = f"model.layers.{layer}"
        return Block(
            mixer_norm=self.norm(f"{prefix}.input_layernorm") if pre_norms else None,
            mixer=mixer,
            mixer_post_norm=self.norm(f"{prefix}.post_attention_layernorm"),
            ffn_norm=self.norm(f"{prefix}.pre_feedforward_layernorm") if pre_norms else None,
            ffn=ffn,
            ffn_post_norm=self.norm(f"{prefix}.post_feedforward_layernorm"),
        )

    def decoder(self, block: Callable[[int], Block]) -> Decoder:
        """`block` makes the block of a layer."""
        config = self.config
        blocks = tuple(block(layer) for layer in range(config["num_hidden_layers"]))
        ropes = (block.mixer.rope for block in blocks if block.mixer.rope)
        # These scalings lengthen the context, whether or not `max_position_embeddings` was raised with them.
        stretched = [int(rope.factor * rope.original_length) for rope in ropes if rope.kind in ("linear", "yarn")]
        return Decoder(
            family=self.family,
            vocab=config["vocab_size"],
            hidden=self.hidden,
            max_positions=max([config["max_position_embeddings"], *stretched]),
            tied=bool(config.get("tie_word_embeddings")),
            dtype=stored_dtype(config),
            embedding="model.embed_tokens",
            blocks=blocks,
            final_norm=self.norm("model.norm"),
            head="lm_head",
        )


def projections(modules: Sequence[str], heights: Sequence[int], columns: int, bias: bool) -> list[Projection]:
    """Projections of one input. Those that name the same module lie in it one below the other."""
    found: list[Projection] = []
    for module, rows in zip(modules, heights, strict=True):
        first_row = sum(earlier.rows for earlier in found if earlier.module == module)
        found.append(Projection(module=module, first_row=first_row, rows=rows, columns=columns, bias=bias))
    return found
