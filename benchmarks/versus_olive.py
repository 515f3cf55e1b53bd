"""Enginesmith beside Olive on SmolLM2-135M-Instruct, in one run: build time, an unchanged run, speed, size and KL.

    python -m venv ../olive
    ../olive/bin/pip install 'olive-ai==0.13.*' requests opentelemetry-sdk==1.39.1 onnxruntime-genai==0.14.1
    python benchmarks/versus_olive.py ../olive/bin/python

Both start from an empty hub cache. Our engine needs the llama-cpp extra.
"""

import compileall
import json
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from scratch import Scratch, empty_pipeline, timed

from pipeline.engines.opening import open_engine
from pipeline.evaluation.timing import time_runner
from pipeline.files import folder_files
from pipeline.limits import Limits
from pipeline.manifest import read_manifest
from pipeline.runtime.runner import BASE, Prompt, Runner
from pipeline.settings import BenchmarkSettings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_TELEMETRY = {"CI": "true", "ORT_DISABLE_TELEMETRY": "1"}
SHAPE = BenchmarkSettings(batch_size=1, prompt_tokens=128, new_tokens=64, repeats=3, baseline=False)
ROUNDS = 5
RUN = ("-m", "olive", "run", "--config", "workflow.json")
WORKFLOW = {
    "input_model": {"type": "HfModel", "model_path": MODEL},
    "passes": {
        "build": {
            "type": "ModelBuilder",
            "precision": "int4",
            "int4_block_size": 32,
            "int4_accuracy_level": 4,
            "extra_options": {"hf_token": "false"},
        }
    },
    "output_dir": "built",
}
# These two run under Olive's interpreter. The first prints the median decode rate; the second saves all logits.
DECODE = f"""
import statistics, sys, time, numpy as np, onnxruntime_genai as og
model, rates = og.Model(sys.argv[1]), []
for _ in range({SHAPE.repeats} + 1):
    settings = og.GeneratorParams(model)
    settings.set_search_options(do_sample=False, min_length=256, max_length=256)
    generator = og.Generator(model, settings)
    generator.append_tokens(np.random.default_rng(0).integers(49152, size={SHAPE.prompt_tokens}).tolist())
    generator.generate_next_token()
    start = time.perf_counter()
    for _ in range({SHAPE.new_tokens} - 1):
        generator.generate_next_token()
    rates.append(({SHAPE.new_tokens} - 1) / (time.perf_counter() - start))
print(statistics.median(rates[1:]))
"""
SCORE = """
import sys, numpy as np, onnxruntime as ort
session = ort.InferenceSession(sys.argv[1] + "/model.onnx")
for row, ids in enumerate(np.load(sys.argv[2]).astype(np.int64)[:, None]):
    given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    feed = {i.name: given.get(i.name, np.zeros((1, 3, 0, 64), np.float32)) for i in session.get_inputs()}
    np.save(f"logits-{row}.npy", session.run(["logits"], feed)[0][0])
"""


class SavedLogits(Runner):
    """Lets our own scoring judge Olive's model, window by window."""

    def __init__(self, folder: Path, windows: np.ndarray) -> None:
        super().__init__(Limits(max_batch_size=1, max_input_len=8192, max_seq_len=8192, max_beam_width=1), 49152, [2])
        self._files = {tuple(ids): folder / f"logits-{row}.npy" for row, ids in enumerate(windows.tolist())}

    def _score(self, prompt: Prompt) -> np.ndarray:
        return np.load(self._files[tuple(prompt.ids)])

    def _generate(self, *_: object) -> list:
        raise NotImplementedError("Saved logits can only be scored.")


def run_olive(python: str, folder: Path, *arguments: object) -> float:
    return timed([python, *map(str, arguments)], folder, HF_HOME=f"{folder}-hub", **NO_TELEMETRY).seconds


def build_both(python: str, ours: Path, theirs: Path) -> tuple[Scratch, float, float]:
    """Our project, and the seconds of each side."""
    theirs.mkdir()
    (theirs / "workflow.json").write_text(json.dumps(WORKFLOW))
    project = Scratch(ours)
    config = ours / "conf/config.yaml"
    config.write_text(config.read_text().replace(": openvino", ": llama_cpp", 1).replace(": int8", ": int4", 1))
    compileall.compile_dir(ours / "pipeline", quiet=1)  # as pip does for an install
    return project, project.repro("build", HF_HOME=f"{ours}-hub"), run_olive(python, theirs, *RUN)


def main(python: str, scratch: Path) -> None:
    from pipeline.evaluation.fidelity import Recorded, score
    from pipeline.evaluation.recording import Head

    for number in range(ROUNDS):
        theirs = scratch / f"olive-{number}"
        ours, mine, other = build_both(python, scratch / f"ours-{number}", theirs)
        print(f"download to INT4 engine: ours {mine:.1f} s, Olive {other:.1f} s, ratio {mine / other:.2f}", flush=True)

    olive = partial(run_olive, python, theirs)
    ours.repro()
    manifest = read_manifest(ours.root / "artifacts/engine")
    assert (manifest.engine, manifest.recipe.format) == ("llama_cpp", "int4")
    empty = empty_pipeline(ours.root, scratch / "empty")
    times = np.median([(ours.repro(), olive(*RUN), empty.repro()) for _ in range(ROUNDS)], axis=0)
    print("unchanged run: ours {:.2f} s, Olive {:.2f} s, an empty DVC pipeline {:.2f} s".format(*times))

    model = next(theirs.glob("built/**/genai_config.json")).parent
    reference = ours.root / "artifacts/reference"
    rates = []
    with open_engine(ours.root / "artifacts/engine") as runner:
        for _ in range(ROUNDS):
            olive("-c", DECODE, model)
            other = float((theirs / "last.log").read_text().split()[-1])
            rates.append((time_runner(runner, SHAPE).decode_tokens_per_s, other))
    ratio = statistics.median(mine / other for mine, other in rates)
    print("decode: ours {:.0f} tokens/s, Olive {:.0f}".format(*np.median(rates, axis=0)), f"ratio {ratio:.2f}")

    olive("-c", SCORE, model, reference / "windows.npy")
    windows = np.load(reference / "windows.npy")
    original = Recorded(reference, Head(reference, "cpu"))
    kl = score(SavedLogits(theirs, windows), BASE, windows, {"original": original}).loss().total.kl
    size = sum(path.stat().st_size for path in folder_files(model).values()) / 1e6
    print(f"KL: ours {ours.metrics('quality')['total']['kl']:.3f}, Olive {kl:.3f}")
    print(f"size: ours {ours.metrics('speed')['engine_mb']:.0f} MB, Olive {size:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(str(Path(sys.argv[1]).absolute()), Path(folder))
