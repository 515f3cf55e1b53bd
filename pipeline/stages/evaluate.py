"""Fidelity against the reference."""

import shutil
from typing import Any

from pipeline.engines.opening import load_adapters, open_engine
from pipeline.evaluation import dialogue
from pipeline.files import read_json, write_json
from pipeline.manifest import read_manifest
from pipeline.specs import EvaluateSpec
from pipeline.stages import workspace
from pipeline.stages.workspace import CHECKPOINT, ENGINE, KL_PLOT, LAYER_PLOT, QUALITY, REFERENCE, WORK


def run() -> None:
    spec, golden = workspace.read_spec("evaluate", EvaluateSpec), workspace.golden_folder()
    metrics: dict[str, Any] = {}
    kl_plot, layer_plot = [], []
    if read_json(REFERENCE / "reference.json")["enabled"]:
        from pipeline.evaluation.quality import Simulation, measure_quality

        scratch, simulation = WORK / "simulation", None
        scratch.mkdir(parents=True, exist_ok=True)
        if spec.simulate:
            adapters = load_adapters(ENGINE, read_manifest(ENGINE).model_config, workspace.adapter_folders("runtime"))
            simulation = Simulation(checkpoint=CHECKPOINT, adapters=adapters, dtype=spec.dtype, scratch=scratch)
        try:
            quality = measure_quality(lambda: open_engine(ENGINE), REFERENCE, golden, simulation, spec.device)
        finally:
            shutil.rmtree(scratch)
        metrics, kl_plot, layer_plot = quality.metrics, quality.kl_plot, quality.layer_plot
    if (talk := golden / dialogue.FOLDER / dialogue.SUMMARY).exists():
        metrics["conversation"] = read_json(talk)["metrics"]
    write_json(KL_PLOT, kl_plot)
    write_json(LAYER_PLOT, layer_plot)
    write_json(QUALITY, metrics)
