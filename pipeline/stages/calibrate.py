"""Quantizes the model's blocks, in the layout that the engine reads."""

import hashlib
import json
from pathlib import Path

import numpy as np

from pipeline.engines.registry import engine
from pipeline.files import folder_files, remove, sha256
from pipeline.graph import STAGES
from pipeline.quantization.export import calibrate
from pipeline.quantization.job import CalibrateJob
from pipeline.specs import CalibrateSpec
from pipeline.workspace import CALIBRATED, CALIBRATION_TOKENS, MODEL, Workspace, output


def run(spec: CalibrateSpec, workspace: Workspace) -> None:
    progress = _progress_folder(spec, workspace)
    with output(workspace.path(CALIBRATED)) as folder:
        job = CalibrateJob(
            model=workspace.path(MODEL),
            output=folder,
            recipe=spec.recipe,
            windows=np.load(workspace.path(CALIBRATION_TOKENS)).tolist(),
            merged_adapters=workspace.adapter_folders("merged"),
            requirements=spec.requirements,
            dtype=spec.original.dtype,
            device=spec.original.device,
            trust_remote_code=spec.original.trust_remote_code,
            progress=progress,
        )
        if spec.requirements.unified:
            calibrate(job)
        else:
            engine(spec.requirements.layout).calibrate(job)
    remove(workspace.finished_layers)


def _progress_folder(spec: CalibrateSpec, workspace: Workspace) -> Path:
    """It is named after all that is in the stage's key. Layers that other inputs made are removed."""
    inputs = (workspace.path(path) for path in STAGES["calibrate"].reads)
    files = (folder_files(path) if path.is_dir() else {"": path} for path in inputs)
    key = [spec.plain(), *({name: sha256(path) for name, path in group.items()} for group in files)]
    folder = workspace.finished_layers / hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    if not folder.exists():
        remove(workspace.finished_layers)
    return folder
