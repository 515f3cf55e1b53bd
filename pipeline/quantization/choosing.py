"""`quantize=auto`: chooses among the candidates of a calibration, and writes the chosen ones into the checkpoint."""

import tempfile
from dataclasses import replace
from math import ceil
from pathlib import Path

import numpy as np
from safetensors.torch import save_file

from pipeline.budget import Budget, Choice, Point, Search
from pipeline.checkpoints.info import HEAD_FILE, CheckpointInfo
from pipeline.checkpoints.linear import file_tensors
from pipeline.checkpoints.shards import write_shards
from pipeline.console import log
from pipeline.errors import ConfigError
from pipeline.files import read_json
from pipeline.formats import FLOAT, Quantization, Scheme
from pipeline.models.features import Feature
from pipeline.quantization.candidates import FOLDER, LOSSES, Candidates, Losses, file_name
from pipeline.quantization.knapsack import Knapsack
from pipeline.quantization.units import Unit, model_units, require_room

# Room for other text and other models. SmolLM2 measures about its estimate; see docs/benchmarks.md.
KL_MARGIN = 1.5
# The estimate cannot see rounding tip a router. Tips grow as the noise does, and so as the root of the KL.
_TIPS = 0.15
_POINTS = 40
_SHARD_BYTES = 10e9


def write_choice(calibrated: Path, output: Path, info: CheckpointInfo, recipe: Quantization, budget: Budget) -> None:
    folder = calibrated / FOLDER
    decoder = info.model.described()
    losses: Losses = read_json(folder / LOSSES)
    units = model_units(decoder, recipe, budget)
    require_room(units, recipe, budget)
    schemes, search = _search(units, losses, recipe, budget, routed=Feature.EXPERTS in decoder.features)
    log.info("Chose widths for about %.1f MB and a KL of %.2g", search.chosen.mb, search.chosen.kl)
    chosen = [(unit, scheme) for unit, scheme in zip(units, schemes, strict=True) if scheme != FLOAT]
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        parts = [Path(scratch, file_name(layer)) for layer in range(decoder.layers)]
        for layer, path in [*enumerate(parts), (None, output / HEAD_FILE)]:
            candidates = Candidates(folder, layer)
            own = ((name, scheme) for unit, scheme in chosen if unit.layer == layer for name in unit.modules)
            stored = (file_tensors(name, candidates.linear(name, scheme.weights)) for name, scheme in own)
            save_file({key: tensor for tensors in stored for key, tensor in tensors.items()}, path)
        write_shards([*sorted(calibrated.glob("model*.safetensors")), *parts], output, _SHARD_BYTES)
    by_module = {name: scheme for unit, scheme in chosen for name in unit.modules}
    replace(info, recipe=recipe, schemes=by_module, search=search).write(output)


def _search(
    units: list[Unit], losses: Losses, recipe: Quantization, budget: Budget, *, routed: bool
) -> tuple[list[Scheme], Search]:
    own_losses = [
        [sum(losses.get(name, {}).get(scheme.weights, 0.0) for name in unit.modules) for scheme in unit.sizes]
        for unit in units
    ]
    knapsack = Knapsack([list(unit.sizes.values()) for unit in units], own_losses)
    sizes = budget.fixed_bytes + knapsack.sizes
    usual = budget.fixed_bytes + sum(unit.sizes[unit.usual] for unit in units)
    expected = KL_MARGIN * knapsack.losses + (_TIPS * np.sqrt(knapsack.losses) if routed else 0)
    place = _place(sizes, expected, recipe, usual)
    schemes = [list(unit.sizes)[option] for unit, option in zip(units, knapsack.choice(place), strict=True)]
    size = budget.fixed_bytes + sum(unit.sizes[scheme] for unit, scheme in zip(units, schemes, strict=True))

    def point(size: float, kl: float) -> Point:
        return Point(mb=round(float(size) / 1e6, 3), kl=float(f"{kl:.3g}"))

    places = np.unique(np.linspace(0, len(sizes) - 1, _POINTS).astype(int)).tolist()
    return schemes, Search(
        choices=tuple(
            Choice(layer=unit.layer, role=unit.role, kind=scheme.weights, bits=scheme.bits)
            for unit, scheme in zip(units, schemes, strict=True)
        ),
        chosen=point(size, knapsack.losses[place]),
        curve=tuple(point(sizes[at], knapsack.losses[at]) for at in places),
    )


def _place(sizes: np.ndarray, losses: np.ndarray, recipe: Quantization, usual: int) -> int:
    most = round(recipe.max_mb * 1e6) if recipe.max_mb else sizes[-1] if recipe.max_kl else usual
    last = int(np.searchsorted(sizes, most, side="right")) - 1
    if not recipe.max_kl:
        return last
    if (close := np.flatnonzero(losses[: last + 1] <= recipe.max_kl)).size:
        return int(close[0])
    least = losses[last]
    unit = 10 ** (np.floor(np.log10(least)) - 1)
    bound = f" within quantize.max_mb={recipe.max_mb:g}" if last < len(sizes) - 1 else ""
    raise ConfigError(
        f"No choice of widths{bound} is expected to reach quantize.max_kl={recipe.max_kl:g}.",
        f"Set quantize.max_kl={ceil(least / unit) * unit:.2g} or more; the calibration is kept. "
        + ("Or raise quantize.max_mb." if bound else "Or use quantize=none."),
    )
