"""What the report draws of the search of `quantize=auto`."""

from dataclasses import dataclass
from typing import Self

from pipeline.budget import Choice, Search
from pipeline.reporting.charts import Axis
from pipeline.results import Quality, Speed


@dataclass(frozen=True, kw_only=True)
class Widths:
    search: Search
    ends: list[Choice]
    layers: range
    by_role: dict[str, dict[int, Choice]]  # and then by layer
    sizes: Axis
    losses: Axis

    @classmethod
    def of(cls, search: Search, quality: Quality, speed: Speed) -> Self:
        by_role: dict[str, dict[int, Choice]] = {}
        for choice in search.choices:
            if choice.layer is not None:
                by_role.setdefault(choice.role, {})[choice.layer] = choice
        measured = [quality.quantization.kl] if quality.quantization else []
        return cls(
            search=search,
            ends=[choice for choice in search.choices if choice.layer is None],
            layers=range(1 + max(max(layers) for layers in by_role.values())),
            by_role=by_role,
            sizes=Axis.around("size (MB)", [speed.engine_mb, *(point.mb for point in search.curve)]),
            losses=Axis.decades("KL from quantization (nats)", [*measured, *(point.kl for point in search.curve)]),
        )
