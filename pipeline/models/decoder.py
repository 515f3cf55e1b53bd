"""What a model computes, stated so that no writer or runner needs to know its family.

These records are stored in `checkpoint.json` and `manifest.json`. So a new field needs a default that means what the
stored ones meant, and it needs a `Feature`, so that engines which do not read it refuse the models that set it.
"""

from dataclasses import replace
from typing import ClassVar

from pipeline.errors import UnsupportedError
from pipeline.models.features import Feature, present
from pipeline.models.feed_forward import Experts, Mlp
from pipeline.models.mixers import Attending, Mixer, Recurrent
from pipeline.models.pieces import Activation, Norm, Projection, Rope, Siblings, Stack, by_role, given
from pipeline.models.published import Published
from pipeline.records import Record


class LayerInput(Record):
    """A block's third step: `x += norm(out(activation(gate(x)) * input))`. `LayerInputs` makes its input."""

    gate: Projection
    out: Projection
    norm: Norm
    activation: Activation


class Block(Record):
    """`x += residual_gain * mixer_post_norm(mixer(mixer_norm(x)))`, and then likewise for `ffn`."""

    mixer_norm: Norm | None
    mixer: Mixer
    ffn_norm: Norm | None
    ffn: Mlp | Experts
    mixer_post_norm: Norm | None = None
    ffn_post_norm: Norm | None = None
    residual_gain: float = 1.0
    layer_input: LayerInput | None = None
    output_gain: str | None = None  # a tensor of one number, which multiplies x at the end

    @property
    def linears(self) -> dict[str, Stack]:
        """By role, such as `q` or `down`. Some are stacks of others, such as `qkv`. Routed experts have no role.

        An engine takes the form that it multiplies by, whichever form the family stores.
        """
        return self.mixer.linears | self.ffn.linears | self._layer_input_linears

    @property
    def products(self) -> dict[str, Stack]:
        """The fewest of `linears` that cover them all."""
        linears = self.linears
        return {role: linears[role] for role in (*self.mixer.products, *self.ffn.products, *self._layer_input_linears)}

    @property
    def norms(self) -> dict[str, Norm]:
        return self.mixer.norms | given(
            mixer_norm=self.mixer_norm,
            mixer_post_norm=self.mixer_post_norm,
            ffn_norm=self.ffn_norm,
            ffn_post_norm=self.ffn_post_norm,
            layer_norm=self.layer_input.norm if self.layer_input else None,
        )

    @property
    def tensors(self) -> dict[str, str]:
        """By role, the names of those that are neither a linear layer's nor a norm's."""
        return self.mixer.tensors | self.ffn.tensors | ({"output_gain": self.output_gain} if self.output_gain else {})

    @property
    def siblings(self) -> list[Siblings]:
        return [*self.mixer.siblings(self.mixer_norm), *self.ffn.siblings(self.ffn_norm)]

    @property
    def experts(self) -> Experts | None:
        return self.ffn if isinstance(self.ffn, Experts) else None

    @property
    def dense_modules(self) -> list[Projection]:
        """Each linear module that has a role, whole."""
        return list(dict.fromkeys(part for stack in self.products.values() for part in stack.parts))

    @property
    def modules(self) -> list[Projection]:
        """Those, and the router and its experts."""
        if not self.experts:
            return self.dense_modules
        routed = (part for mlp in self.experts.routed for part in (*mlp.inputs.parts, mlp.down))
        return [*self.dense_modules, self.experts.router.scores, *routed]

    def parameters(self, *, active: bool) -> int:
        """In its linear modules. With `active`, only in those that one token passes through."""
        total = sum(module.rows * module.columns for module in self.dense_modules)
        if experts := self.experts:
            counted = experts.router.chosen if active else experts.count
            total += experts.hidden * (experts.count + 3 * counted * experts.width)
        return total

    @property
    def features(self) -> frozenset[Feature]:
        own = present(
            {
                Feature.NO_PRE_NORMS: not (self.mixer_norm and self.ffn_norm),
                Feature.POST_NORMS: bool(self.mixer_post_norm or self.ffn_post_norm),
                Feature.RESIDUAL_GAIN: self.residual_gain != 1,
                Feature.LAYER_INPUTS: self.layer_input is not None,
                Feature.OUTPUT_GAIN: self.output_gain is not None,
            }
        )
        return own.union(self.mixer.features, self.ffn.features, *(norm.features for norm in self.norms.values()))

    @property
    def _layer_input_linears(self) -> dict[str, Stack]:
        return by_role(layer_gate=self.layer_input.gate, layer_out=self.layer_input.out) if self.layer_input else {}


class LayerInputs(Record):
    """A further input of `width` numbers for each block, from a token's id and from x, the first block's input:

    (norm(projection(x) / sqrt(hidden)) + embedding(id) * sqrt(width)) / sqrt(2)
    """

    embedding: str  # [vocab, layers * width]
    projection: Projection
    norm: Norm
    width: int


class _Outline(Record):
    """What the config of every model tells."""

    family: str
    vocab: int
    hidden: int
    max_positions: int
    tied: bool  # the head is the embedding
    dtype: str  # of the stored weights
    head_outliers: bool = False  # the head's input has a few huge channels, which makes rounding it costly
    published_as: Published | None = None  # the source's weights are in this format
    left_out: tuple[str, ...] = ()  # the source's other towers

    @property
    def notes(self) -> tuple[str, ...]:
        """What a reader of any figure about this model should know."""
        notes = []
        if self.left_out:
            notes.append(f"Only the text model is built; these towers are left out: {', '.join(self.left_out)}.")
        if self.published_as:
            notes.append(f"The reference is the published {self.published_as} model, expanded exactly to floats.")
        return tuple(notes)


class Decoder(_Outline):
    """A model of a described family: `head(final_norm(blocks(embedding + positions)))`."""

    embedding: str
    positions: str | None = None  # the module of learned positions
    blocks: tuple[Block, ...]
    final_norm: Norm
    head: str
    embedding_gain: float = 1.0  # on the rows that are looked up
    input_gain: float = 1.0  # on those, and on the virtual tokens of a prompt table too
    layer_inputs: LayerInputs | None = None
    logit_gain: float = 1.0
    logit_softcap: float | None = None  # logits become `softcap * tanh(logit / softcap)`

    @property
    def notes(self) -> tuple[str, ...]:
        ignored = ", ".join(sorted({name for rope in self.ropes for name in rope.ignored or ()}))
        own = [f"These RoPE parameters are ignored, as transformers ignores them: {ignored}."] if ignored else []
        return (*super().notes, *own)

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def attentions(self) -> list[Attending]:
        return [block.mixer for block in self.blocks if isinstance(block.mixer, Attending)]

    @property
    def recurrent(self) -> bool:
        return any(isinstance(block.mixer, Recurrent) for block in self.blocks)

    @property
    def eviction_obstacle(self) -> str | None:
        """Why no token can leave the middle of its cache, with the later ones moving back. None if one can."""
        if self.recurrent:
            return "this model has a recurrent state, from which no token can be taken back"
        return "this model has learned positions, which cannot be shifted" if self.positions else None

    @property
    def ropes(self) -> list[Rope]:
        """Each distinct RoPE. There is at most one, unless the blocks are uneven."""
        return list(dict.fromkeys(block.mixer.rope for block in self.blocks if block.mixer.rope))

    @property
    def kinds_of_block(self) -> int:
        """How many differ in more than their weights."""
        return len({(_pattern(block), block.mixer.window, block.mixer.rope) for block in self.blocks})

    @property
    def smallest_window(self) -> int | None:
        return min((block.mixer.window for block in self.blocks if block.mixer.window), default=None)

    @property
    def input_widths(self) -> set[int]:
        """The column counts of the linear layers, which a quantization group must divide."""
        dense = {module.columns for block in self.blocks for module in block.dense_modules if not module.keep_float}
        return dense | {block.experts.width for block in self.blocks if block.experts}

    @property
    def parameters(self) -> int:
        """About how many weights there are; norms and biases are left out."""
        body = sum(block.parameters(active=False) for block in self.blocks)
        if self.layer_inputs:
            body += (self.vocab + self.hidden) * self.layer_inputs.projection.rows
        return body + (1 if self.tied else 2) * self.vocab * self.hidden

    @property
    def active_parameters(self) -> int:
        """About how many weights one token is multiplied by."""
        return sum(block.parameters(active=True) for block in self.blocks) + self.vocab * self.hidden

    @property
    def cache_width(self) -> int:
        """How many numbers the KV cache holds for one token."""
        return sum(block.mixer.cache_width for block in self.blocks)

    @property
    def features(self) -> frozenset[Feature]:
        own = present(
            {
                Feature.LEARNED_POSITIONS: self.positions is not None,
                Feature.NOPE: self.positions is None and not all(mixer.rope for mixer in self.attentions),
                Feature.EMBEDDING_GAIN: self.embedding_gain * self.input_gain != 1,
                Feature.LOGIT_GAIN: self.logit_gain != 1,
                Feature.LOGIT_SOFTCAP: self.logit_softcap is not None,
                Feature.UNEVEN_BLOCKS: len(set(map(_pattern, self.blocks))) > 1 or len(self.ropes) > 1,
            }
        )
        return own.union(self.final_norm.features, *(block.features for block in self.blocks))

    def only(self, layer: int | None) -> "Decoder":
        """With that block alone, or with none."""
        return replace(self, blocks=() if layer is None else (self.blocks[layer],))

    def described(self) -> "Decoder":
        """For code that reads blocks. Planning sends it no opaque model."""
        return self


class Opaque(_Outline):
    """A dense model of a family that is not described. Only its sizes are known, and those by their usual names."""

    blocks: ClassVar[tuple[Block, ...]] = ()
    ropes: ClassVar[tuple[Rope, ...]] = ()
    features: ClassVar[frozenset[Feature]] = frozenset({Feature.OPAQUE})
    recurrent: ClassVar[bool] = False
    eviction_obstacle: ClassVar[str] = "this model's family is not described, so its positions cannot be shifted"

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int

    @property
    def input_widths(self) -> set[int]:
        return {self.hidden, self.heads * self.head_dim, self.ffn}

    @property
    def parameters(self) -> int:
        attention = 2 * self.hidden * self.head_dim * (self.heads + self.kv_heads)
        gated_mlp = 3 * self.hidden * self.ffn
        return self.layers * (attention + gated_mlp) + (1 if self.tied else 2) * self.vocab * self.hidden

    @property
    def cache_width(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim

    def only(self, layer: int | None) -> "Opaque":
        return self

    def described(self) -> Decoder:
        raise UnsupportedError(f"The {self.family} family is not described.", "docs/engines.md lists those that are.")


Model = Decoder | Opaque


def _pattern(block: Block) -> tuple[object, ...]:
    """What the blocks of a model have in common, unless they are uneven. Engines may then read it from the first."""
    shapes = tuple((module.rows, module.columns, module.bias) for module in block.dense_modules)
    norms = tuple((role, norm.kind) for role, norm in block.norms.items())
    return type(block.mixer), type(block.ffn), block.ffn.activation, shapes, norms
