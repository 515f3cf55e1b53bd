"""CPU time and peak memory of each stage, on random weights of SmolLM2-135M's size and of ten times that.

    python benchmarks/scaling.py [OVERRIDE ...]

Run it in a project after `dvc repro download`, whose tokenizer it borrows. It needs 15 GB of disk and 10 GB of memory.
"""

import json
import multiprocessing
import shutil
import sys
import tempfile
from pathlib import Path

from scratch import Cost, Scratch, timed

from pipeline.graph import CACHED
from pipeline.models.family import describe

SHAPES = {"small": (576, 1536, 30, 9, 3), "large": (2048, 5632, 28, 32, 8)}
FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
LIGHT = ("evaluate.size=2", "golden.max_new_tokens=8", "benchmark.repeats=1", "benchmark.new_tokens=8")


def make_model(folder: Path, shape: tuple[int, ...]) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    shutil.copytree(
        "artifacts/model", folder, ignore=shutil.ignore_patterns("*.safetensors"), copy_function=shutil.copyfile
    )
    config = AutoConfig.from_pretrained(folder, **dict(zip(FIELDS, shape, strict=True)), head_dim=64)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    torch.manual_seed(0)
    for weight in model.requires_grad_(False).parameters():
        weight.uniform_(-0.03, 0.03) if weight.dim() == 2 else weight.fill_(1)
    model.save_pretrained(folder)


def measure(folder: Path, shape: tuple[int, ...]) -> tuple[int, dict[str, Cost]]:
    project = Scratch(folder)
    # In a child: on Linux a stage's peak memory would start from this process's.
    maker = multiprocessing.get_context("spawn").Process(target=make_model, args=(folder / "random", shape))
    maker.start()
    maker.join()
    project.set("model.source=./random", *LIGHT, *sys.argv[1:])
    figures = {stage: timed([sys.executable, "-m", "pipeline", "stage", stage], folder) for stage in CACHED}
    return describe(json.loads((folder / "random/config.json").read_text())).parameters, figures


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (few, small), (many, large) = (measure(Path(scratch, name), shape) for name, shape in SHAPES.items())
    print(f"{few / 1e6:.0f}M and {many / 1e6:.0f}M weights, a ratio of {many / few:.1f}")
    print(f"memory bound for the larger, 1.5 x float32 + 1 GB: {6 * many / 1e9 + 1:.1f} GB")
    for stage in CACHED:
        short = small[stage].cpu_seconds
        long = large[stage].cpu_seconds
        peak = large[stage].peak_gb
        print(f"{stage:<10} {short:6.1f} s {long:6.1f} s  x{long / short:<5.1f} peak {peak:.1f} GB")
