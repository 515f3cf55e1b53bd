"""What each format costs on a model, simulated from its exported checkpoint. The gate's defaults come from this.

    python benchmarks/formats.py [FORMAT ...]

Run it in a project after `dvc repro reference`. It needs no engine, so it covers the formats that only a GPU runs.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from pipeline.config import CorpusSettings, Recipe
from pipeline.console import quiet_libraries
from pipeline.planning.composition import load_yaml
from pipeline.specs import Corpus
from pipeline.stages.workspace import MODEL, PARAMS, REFERENCE

RECIPES = {
    "int4_awq": Recipe(format="int4_awq", group_size=64, head="int8"),
    "fp8": Recipe(format="fp8"),
    "fp8_cache": Recipe(format="none", kv_cache="fp8"),
    "int8_sq": Recipe(format="int8_sq"),
    "w4a8_awq": Recipe(format="w4a8_awq", group_size=64),
    "nvfp4": Recipe(format="nvfp4"),
}


def measure(recipe: Recipe, folder: Path) -> dict[str, float]:
    from pipeline.evaluation.fidelity import Recorded, score
    from pipeline.evaluation.recording import Head
    from pipeline.evaluation.reference import WINDOWS
    from pipeline.models.checkpoint import Checkpoint
    from pipeline.models.encoding import pack_windows
    from pipeline.models.simulation import simulate
    from pipeline.models.tokenizer_import import end_ids, import_tokenizer
    from pipeline.quantization.export import QuantizeJob, export_checkpoint
    from pipeline.runtime.original import OriginalRunner
    from pipeline.runtime.runner import BASE
    from pipeline.sources.corpus import read_documents

    tokenizer, calib = import_tokenizer(MODEL), CorpusSettings.parse(load_yaml(PARAMS)["quantize"]["calib"])
    windows, ends = (
        pack_windows(read_documents(Corpus(settings=calib)), tokenizer, calib, "calib"),
        end_ids(MODEL, tokenizer),
    )
    export_checkpoint(
        QuantizeJob(model=MODEL, output=folder, recipe=recipe, tokenizer=tokenizer, end_ids=ends, windows=windows)
    )
    runner, original = (
        OriginalRunner(simulate(Checkpoint(folder)), ends),
        Recorded(REFERENCE, Head.read(REFERENCE, "cpu")),
    )
    return score(runner, BASE, np.load(REFERENCE / WINDOWS), {"original": original}).summary()["total"]


if __name__ == "__main__":
    quiet_libraries()
    for name in sys.argv[1:] or RECIPES:
        with tempfile.TemporaryDirectory() as scratch:
            found = measure(RECIPES[name], Path(scratch))
        print(f"{name}: KL {found['kl']:.3g}, top-1 {found['top1']:.3f}", flush=True)
