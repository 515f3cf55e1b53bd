"""What each format costs on a model, simulated from its exported checkpoint. The gate's defaults come from this.

    python benchmarks/formats.py [FORMAT ...]

Run it in a project after `dvc repro reference`. It needs no engine, so it covers the formats that only a GPU runs.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from pipeline.console import quiet_libraries
from pipeline.formats import Quantization
from pipeline.planning.composition import load_yaml
from pipeline.results import Distance
from pipeline.settings import CalibrationSettings
from pipeline.specs import Corpus
from pipeline.workspace import MODEL, PARAMS, REFERENCE

RECIPES = {
    "int4_awq": Quantization(format="int4_awq", group_size=64, head="int8"),
    "fp8": Quantization(format="fp8"),
    "fp8_cache": Quantization(format="none", kv_cache="fp8"),
    "int8_sq": Quantization(format="int8_sq"),
    "w4a8_awq": Quantization(format="w4a8_awq", group_size=64),
    "nvfp4": Quantization(format="nvfp4"),
}


def measure(recipe: Quantization, folder: Path) -> Distance:
    from pipeline.checkpoints.reader import Checkpoint
    from pipeline.checkpoints.simulation import simulate
    from pipeline.evaluation.fidelity import Recorded, score
    from pipeline.evaluation.recording import Head
    from pipeline.evaluation.reference import WINDOWS
    from pipeline.quantization.job import CalibrateJob
    from pipeline.quantization.standalone import make_checkpoint
    from pipeline.runtime.original import OriginalRunner
    from pipeline.runtime.runner import BASE
    from pipeline.text.corpus import read_documents
    from pipeline.text.tokenizer_import import end_ids, import_tokenizer
    from pipeline.text.tokenizing import pack_windows

    tokenizer = import_tokenizer(MODEL)
    ends = end_ids(MODEL, tokenizer)
    calib = CalibrationSettings.parse(load_yaml(PARAMS)["quantize"]["calib"]).corpus(*recipe.calibration_shape)
    windows = pack_windows(read_documents(Corpus(settings=calib)), tokenizer, calib, "calib").ids.tolist()
    make_checkpoint(CalibrateJob(model=MODEL, output=folder, recipe=recipe, windows=windows), tokenizer, ends)
    runner = OriginalRunner(simulate(Checkpoint(folder)), ends)
    original = Recorded(REFERENCE, Head(REFERENCE, "cpu"))
    return score(runner, BASE, np.load(REFERENCE / WINDOWS), {"original": original}).loss().total


if __name__ == "__main__":
    quiet_libraries()
    for name in sys.argv[1:] or RECIPES:
        with tempfile.TemporaryDirectory() as scratch:
            found = measure(RECIPES[name], Path(scratch))
        print(f"{name}: KL {found.kl:.3g}, top-1 {found.top1:.3f}", flush=True)
