"""Quantizes the model's blocks, in the layout that the engine reads."""

import numpy as np

from pipeline.engines.registry import engine
from pipeline.quantization.export import CalibrateJob, calibrate
from pipeline.specs import CalibrateSpec
from pipeline.workspace import CALIBRATED, CALIBRATION_TOKENS, MODEL, adapter_folders, output


def run(spec: CalibrateSpec) -> None:
    with output(CALIBRATED) as folder:
        job = CalibrateJob(
            model=MODEL,
            output=folder,
            recipe=spec.recipe,
            windows=np.load(CALIBRATION_TOKENS).tolist(),
            merged_adapters=adapter_folders("merged"),
            requirements=spec.requirements,
            dtype=spec.original.dtype,
            device=spec.original.device,
            trust_remote_code=spec.original.trust_remote_code,
        )
        if spec.requirements.unified:
            calibrate(job)
        else:
            engine(spec.requirements.layout).calibrate(job)
