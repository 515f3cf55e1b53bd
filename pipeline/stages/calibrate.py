"""Quantizes the model's blocks, in the layout that the engine reads."""

import numpy as np

from pipeline.engines.registry import engine
from pipeline.quantization.export import CalibrateJob, calibrate
from pipeline.specs import CalibrateSpec
from pipeline.workspace import CALIBRATED, CALIBRATION_TOKENS, MODEL, Workspace, output


def run(spec: CalibrateSpec, workspace: Workspace) -> None:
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
        )
        if spec.requirements.unified:
            calibrate(job)
        else:
            engine(spec.requirements.layout).calibrate(job)
