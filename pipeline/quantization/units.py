"""The groups of modules for which `quantize=auto` chooses one scheme, and the bytes that an engine needs for them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from math import ceil

from pipeline.budget import Budget, Packaging
from pipeline.errors import ConfigError
from pipeline.formats import FLOAT, Quantization, Scheme
from pipeline.models.decoder import Block, Decoder
from pipeline.models.pieces import Projection
from pipeline.quantization.excluding import excluded_modules

_PARTS = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}
_FLOAT32 = 4


@dataclass(frozen=True)
class Unit:
    layer: int | None  # None: the embedding or the head
    role: str
    modules: tuple[str, ...]
    sizes: dict[Scheme, int]  # in bytes, for each scheme that it may have

    @property
    def usual(self) -> Scheme:
        """As `quantize=int4` would have it."""
        kind = "int8" if self.layer is None else "int4"
        return next((scheme for scheme in self.sizes if scheme.weights == kind), next(iter(self.sizes)))


def model_units(decoder: Decoder, recipe: Quantization, budget: Budget) -> list[Unit]:
    """All matrices that a format can round. One that stays in floats has only that scheme."""
    packaging = budget.packaging
    linears = [one.module for block in decoder.blocks for one in block.modules]
    excluded = set(excluded_modules(recipe.exclude, linears, decoder))

    def unit(layer: int | None, role: str, parts: list[Projection], schemes: Collection[Scheme], copies: int) -> Unit:
        fitting = [scheme for scheme in schemes if all(scheme.fits(part.rows, part.columns) for part in parts)]
        sizes = {
            scheme: copies * sum(packaging.matrix_bytes(scheme, part.rows, part.columns) for part in parts)
            for scheme in fitting or [FLOAT]
        }
        return Unit(layer, role, tuple(dict.fromkeys(part.module for part in parts)), sizes)

    def end(role: str, module: str, schemes: Collection[Scheme], copies: int = 1) -> Unit:
        table = Projection(module=module, rows=decoder.vocab, columns=decoder.hidden, bias=False)
        return unit(None, role, [table], schemes, copies)

    heads = [scheme for scheme in budget.choices if recipe.head in ("auto", scheme.weights)]
    if decoder.tied:
        units = [end("embedding and head", decoder.head, heads, packaging.tied_copies)]
    else:
        units = [end("embedding", decoder.embedding, budget.choices), end("head", decoder.head, heads)]
    for layer, block in enumerate(decoder.blocks):
        for role, parts in _fused(block, packaging):
            units.append(unit(layer, role, parts, () if parts[0].module in excluded else budget.choices, 1))
    return units


def _fused(block: Block, packaging: Packaging) -> Iterator[tuple[str, list[Projection]]]:
    """A module is never divided, and the routed experts of a layer are one tensor in every engine."""
    linears = block.linears
    for role, stack in block.products.items():
        if stack.parts[0].keep_float:
            continue
        if role in packaging.fused or len(stack.parts) == 1 or len(set(stack.modules)) < len(_PARTS[role]):
            yield role, list(stack.parts)
        else:
            yield from ((part, list(linears[part].parts)) for part in _PARTS[role])
    if experts := block.experts:
        for role in ("gate_up", "down") if "gate_up" in packaging.fused else ("gate", "up", "down"):
            yield f"experts' {role}", [part for expert in experts.routed for part in expert.linears[role].parts]


def small_tensor_bytes(decoder: Decoder, packaging: Packaging) -> int:
    """Of all but the units: norms, biases, smoothing, routers, and tables of positions or of the blocks' inputs."""
    numbers = 2 * decoder.hidden + (decoder.max_positions * decoder.hidden if decoder.positions else 0)
    for block in decoder.blocks:
        widest = max(module.rows for module in block.dense_modules)
        numbers += sum(2 if norm.kind == "layer" else 1 for norm in block.norms.values()) * decoder.hidden
        numbers += sum(module.columns for module in block.dense_modules) + 4 * widest * len(block.tensors)
        numbers += sum(module.rows * (module.bias + module.keep_float * module.columns) for module in block.modules)
    tables = (decoder.vocab + decoder.hidden) * decoder.layer_inputs.projection.rows if decoder.layer_inputs else 0
    return _FLOAT32 * numbers + packaging.float_bytes * tables


def smallest_bytes(units: Collection[Unit], budget: Budget) -> int:
    return budget.fixed_bytes + sum(min(unit.sizes.values()) for unit in units)


def require_room(units: Collection[Unit], recipe: Quantization, budget: Budget) -> None:
    smallest = smallest_bytes(units, budget)
    if recipe.max_mb and round(recipe.max_mb * 1e6) < smallest:
        least = f"{ceil(smallest / 1e4) / 100:.2f}"
        raise ConfigError(
            f"quantize.max_mb={recipe.max_mb:g} cannot be met: this model's smallest engine has {least} MB.",
            f"Set quantize.max_mb={least} or more, or choose a smaller model.",
        )
