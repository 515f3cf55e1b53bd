"""The time, peak memory and disk of each stage, beside what `configure` estimated.

    python benchmarks/memory.py MODEL [OVERRIDE ...] [--layers N] [--until STAGE] [--keep FOLDER]

MODEL is a hub id, or a shape: 135m, 7b or 8b. A shape gets random weights, the same in each layer. Each stage is a
process of its own, and its peak counts mapped files too. For a real cap, run the script in a container with a memory
limit. PYTORCH_CUDA_ALLOC_CONF=per_process_memory_fraction:0.15 holds torch to that share of a GPU.
"""

import argparse
import contextlib
import multiprocessing
import sys
import tempfile
from pathlib import Path
from typing import Any

from scratch import Scratch, timed

from pipeline import machine
from pipeline.files import folder_files, write_json
from pipeline.graph import CACHED
from pipeline.memory import GB, machine_bytes
from pipeline.planning.composition import load_yaml
from pipeline.planning.needs import Needs
from pipeline.planning.pins import Pins
from pipeline.planning.plan import make_plan
from pipeline.workspace import ARTIFACTS, CONF, MEMO, PARAMS, SUMMARY

FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {
    "135m": (49152, 576, 1536, 30, 9, 3),
    "7b": (32000, 4096, 11008, 32, 32, 32),
    "8b": (128256, 4096, 14336, 32, 32, 8),
}
# Runs a stage, and then writes down what torch reserved on the GPU.
STAGE = """
import pathlib, runpy, sys
try:
    runpy.run_module("pipeline", run_name="__main__")
finally:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    pathlib.Path("gpu").write_text(str(cuda.max_memory_reserved() if cuda and cuda.is_initialized() else 0))
"""
# The engine alone, on a text as long as it takes.
ENGINE_ALONE = """
from pathlib import Path
from pipeline.engines.opening import open_engine
from pipeline.runtime.runner import Prompt, Sampling
with open_engine(Path("artifacts/engine")) as runner:
    runner.generate([Prompt([5] * (runner.limits.max_seq_len - 2))], Sampling(max_new_tokens=2))
"""


def make_model(folder: Path, sizes: dict[str, int]) -> None:
    """A file for each layer, so that no more than one is in memory."""
    import torch
    from gpu_workspace import prepare_text
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    prepare_text(folder, megabytes=8, vocab=8000)
    config = LlamaConfig(**sizes, max_position_embeddings=4096, dtype="bfloat16")
    config.save_pretrained(folder / "model")
    with torch.device("meta"):
        shapes = LlamaForCausalLM(LlamaConfig(**sizes | {"num_hidden_layers": 1})).state_dict()
    torch.manual_seed(0)
    weights = {name: torch.ones(like.shape, dtype=torch.bfloat16) for name, like in shapes.items()}
    for matrix in (weight for weight in weights.values() if weight.ndim == 2):
        matrix.uniform_(-0.02, 0.02)
    block = {name: weights.pop(name) for name in list(weights) if ".layers." in name}
    layers = range(config.num_hidden_layers)
    parts = [weights, *({name.replace(".0.", f".{layer}."): one for name, one in block.items()} for layer in layers)]
    places = {}
    for number, part in enumerate(parts, 1):
        name = f"model-{number:05}-of-{len(parts):05}.safetensors"
        save_file(part, folder / "model" / name, {"format": "pt"})
        places |= dict.fromkeys(part, name)
    write_json(folder / "model/model.safetensors.index.json", {"metadata": {}, "weight_map": places})


def source(arguments: argparse.Namespace, root: Path) -> str:
    if arguments.model not in SHAPES:
        return arguments.model
    sizes = dict(zip(FIELDS, SHAPES[arguments.model], strict=True))
    sizes["num_hidden_layers"] = arguments.layers or sizes["num_hidden_layers"]
    # In a child: on Linux a stage's peak memory would start from this process's.
    maker = multiprocessing.get_context("spawn").Process(target=make_model, args=(root / "random", sizes))
    maker.start()
    maker.join()
    return "./random/model"


def disk_bytes() -> int:
    stats = (path.stat() for path in folder_files(ARTIFACTS).values())
    return sum({stat.st_ino: stat.st_size for stat in stats}.values())


def compared(measured: float, estimated: float) -> str:
    return f"{measured / GB:8.2f} ({estimated / GB:5.2f})"


def measure(arguments: argparse.Namespace, root: Path) -> None:
    Scratch(root).set(f"model.source={source(arguments, root)}", *arguments.overrides)
    needs = Needs(make_plan(load_yaml(PARAMS), CONF, Pins({}, MEMO)).target)
    print(f"{machine.cpu()}, {machine.cores()} cores, {machine_bytes() / GB:.1f} GB; estimates in brackets")
    print(f"{'stage':<16}{'seconds':>8}{'memory GB':>16}{'GPU GB':>16}{'disk GB':>16}")
    for stage in CACHED:
        before = disk_bytes()
        cost = timed([sys.executable, "-c", STAGE, "stage", stage], root)
        need = needs.of(stage)
        pairs: list[Any] = [(cost.peak_gb * GB, need.memory), (float(Path("gpu").read_text()), need.gpu)]
        pairs.append((disk_bytes() - before, need.disk))
        print(f"{stage:<16}{cost.seconds:8.1f}" + "".join(compared(*pair) for pair in pairs), flush=True)
        if stage == arguments.until:
            return
    print(f"{'engine alone':<24}{timed([sys.executable, '-c', ENGINE_ALONE], root).peak_gb:8.2f}")
    print(SUMMARY.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--layers", type=int, help="of a shape, in the place of its own")
    parser.add_argument("--until", choices=CACHED)
    parser.add_argument("--keep", type=lambda name: Path(name).resolve(), help="a new folder for the project")
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = arguments.keep or Path(scratch)
        root.mkdir(exist_ok=True)
        with contextlib.chdir(root):
            measure(arguments, root)


if __name__ == "__main__":
    main()
