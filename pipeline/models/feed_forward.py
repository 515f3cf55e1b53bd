"""The part of a block that works on each token alone: an MLP, or a mixture of experts. See `decoder.py`."""

from typing import Literal

from pipeline.models.features import Feature, present
from pipeline.models.pieces import Activation, Norm, Projection, Siblings, Stack, by_role
from pipeline.records import Record


class Mlp(Record):
    """`down(activation(gate(x)) * up(x))`, or without a gate `down(activation(up(x)))`."""

    gate: Projection | None = None
    up: Projection
    down: Projection
    activation: Activation

    @property
    def inputs(self) -> Stack:
        return Stack.of(self.gate, self.up) if self.gate else Stack.of(self.up)

    @property
    def products(self) -> tuple[str, ...]:
        return "gate_up" if self.gate else "up", "down"

    @property
    def linears(self) -> dict[str, Stack]:
        fused = {"gate_up": self.inputs} if self.gate else {}
        return fused | by_role(gate=self.gate, up=self.up, down=self.down)

    @property
    def tensors(self) -> dict[str, str]:
        return {}

    def siblings(self, norm: Norm | None) -> list[Siblings]:
        return [Siblings(norm, self.inputs.parts)]

    @property
    def features(self) -> frozenset[Feature]:
        return present(
            {
                Feature.GATED_MLP: self.gate is not None,
                Feature.PLAIN_MLP: self.gate is None,
                Feature.MLP_BIAS: self.up.bias or self.down.bias,
                Feature[self.activation.upper()]: True,
            }
        )


class Clamp(Record):
    """In place of a plain gate: `g * sigmoid(slope * g) * (u + 1)`, with g at most `limit`, and u within it."""

    limit: float
    slope: float


class Router(Record):
    """Scores every expert, and chooses the best. Each chosen expert's output is weighted by its score."""

    scores: Projection
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    chosen: int  # how many
    normalize: bool  # the weights of those are scaled to a sum of 1
    gain: float = 1.0  # on the weights, after that
    choice_bias: str | None = None  # a tensor that is added to the scores for the choice, and not for the weights
    # The experts lie in equal groups. Only those of the best groups, by the sum of their two best, can be chosen.
    groups: int = 1
    chosen_groups: int = 1

    @property
    def features(self) -> frozenset[Feature]:
        plain = (self.scoring, self.gain, self.choice_bias, self.groups) == ("softmax", 1, None, 1)
        return present(
            {
                Feature.NORMALIZED_ROUTING: self.normalize,
                Feature.RAW_ROUTING: not self.normalize,
                Feature.GROUPED_ROUTING: not plain,
            }
        )


class Experts(Record):
    """Gated MLPs of one shape, of which a router chooses a few for each token. A `shared` one serves every token.

    A checkpoint holds expert i as the modules `<module>.<i>.gate_proj`, `up_proj` and `down_proj`. `linears` has only
    what every token passes through, under the roles of an `Mlp`.
    """

    module: str
    router: Router
    width: int  # of one expert
    activation: Activation
    bias: bool = False
    clamp: Clamp | None = None
    shared: Mlp | None = None
    shared_gate: Projection | None = None  # one row, whose sigmoid multiplies the shared expert's output

    @property
    def count(self) -> int:
        return self.router.scores.rows

    @property
    def hidden(self) -> int:
        return self.router.scores.columns

    def expert(self, index: int) -> Mlp:
        def projection(name: str, rows: int, columns: int) -> Projection:
            return Projection(module=f"{self.module}.{index}.{name}", rows=rows, columns=columns, bias=self.bias)

        return Mlp(
            gate=projection("gate_proj", self.width, self.hidden),
            up=projection("up_proj", self.width, self.hidden),
            down=projection("down_proj", self.hidden, self.width),
            activation=self.activation,
        )

    @property
    def routed(self) -> list[Mlp]:
        return [self.expert(index) for index in range(self.count)]

    @property
    def products(self) -> tuple[str, ...]:
        return (*(self.shared.products if self.shared else ()), *by_role(shared_gate=self.shared_gate))

    @property
    def linears(self) -> dict[str, Stack]:
        return (self.shared.linears if self.shared else {}) | by_role(shared_gate=self.shared_gate)

    @property
    def tensors(self) -> dict[str, str]:
        return {"choice_bias": self.router.choice_bias} if self.router.choice_bias else {}

    def siblings(self, norm: Norm | None) -> list[Siblings]:
        mlps = [*self.routed, self.shared] if self.shared else self.routed
        inputs = (part for mlp in mlps for part in mlp.inputs.parts)
        return [Siblings(norm, (*inputs, *filter(None, (self.router.scores, self.shared_gate))))]

    @property
    def features(self) -> frozenset[Feature]:
        own = present(
            {
                Feature.EXPERTS: True,
                Feature.SHARED_EXPERT: self.shared is not None,
                Feature.CLAMPED_GATE: self.clamp is not None,
            }
        )
        return own | self.router.features | self.expert(0).features
