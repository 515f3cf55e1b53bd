"""Everything in `quality.json`, and the rows of its plots."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.console import working
from pipeline.evaluation.fidelity import Recorded, kl_quantiles, score
from pipeline.evaluation.recording import Head, record
from pipeline.evaluation.reference import WINDOWS, compare_goldens, states_file
from pipeline.evaluation.sensitivity import layer_losses
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.lora import Adapter
from pipeline.models.simulation import apply_adapter, simulate
from pipeline.runtime.runner import BASE, Runner


@dataclass(frozen=True, kw_only=True)
class Simulation:
    checkpoint: Path
    adapters: Sequence[Adapter]
    dtype: str
    scratch: Path  # for its recorded states


@dataclass(frozen=True)
class Quality:
    metrics: dict[str, Any]
    kl_plot: list[dict[str, Any]]
    layer_plot: list[dict[str, Any]]


def measure_quality(
    open_runner: Callable[[], Runner], reference: Path, golden: Path, simulation: Simulation | None, device: str
) -> Quality:
    """The simulated model is recorded and freed before the engine opens, so the two never share the memory."""
    windows = np.load(reference / WINDOWS)
    folders, layers = {"original": reference}, []
    if simulation:
        with working("Simulating the checkpoint"):
            layers = _record_simulation(simulation, windows, device)
        folders["simulated"] = simulation.scratch
        gc.collect()
    recorded = {name: Recorded(folder, Head.read(folder, device)) for name, folder in folders.items()}
    with working("Scoring the engine"), open_runner() as runner:
        base, *adapted = (score(runner, adapter, windows, recorded) for adapter in range(BASE, runner.adapters))
    metrics = base.summary() | {
        "tokens": len(base.kl["total"]),
        "goldens": compare_goldens(reference, golden, recorded["original"].head),
    }
    if adapted:
        metrics["adapters"] = {str(uid): scores.summary() for uid, scores in enumerate(adapted)}
    return Quality(metrics, kl_quantiles(base), layers)


def _record_simulation(simulation: Simulation, windows: np.ndarray, device: str) -> list[dict[str, Any]]:
    checkpoint = Checkpoint(simulation.checkpoint)
    model = simulate(checkpoint, simulation.dtype, device)
    layers = layer_losses(model, checkpoint, windows[0].tolist())
    for uid, adapter in enumerate([None, *simulation.adapters], BASE):
        apply_adapter(model, adapter)
        record(model, windows, states_file(simulation.scratch, uid), "Simulation")
    Head.of(model).write(simulation.scratch)
    return layers
