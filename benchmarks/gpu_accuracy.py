"""The three KL figures of `engine=aoti` for each format, on a small Llama that is trained on the spot.

    python benchmarks/gpu_accuracy.py ../accuracy

The folder must not exist. The model learns torch's Python sources for a minute, and is judged on files that it has
not seen. Each row is one `dvc repro`, whose goldens are then made again and compared byte for byte.
"""

import argparse
import math
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gpu_workspace import Workspace, prepare_text, print_table
from transformers import LlamaConfig, LlamaForCausalLM

from pipeline.console import quiet_libraries
from pipeline.engines.opening import open_engine
from pipeline.evaluation.reference import WINDOWS
from pipeline.manifest import hash_files
from pipeline.runtime.decoding import log_softmax

VARIANTS = {
    "none-float32": ("none", {"engine.dtype": "float32"}),
    "none-float16": ("none", {"engine.dtype": "float16"}),
    "none": ("none", {}),
    "int8": ("int8", {}),
    "int4": ("int4", {}),
    "int4_awq": ("int4_awq", {}),
    "int4_gptq": ("int4_gptq", {}),
    "auto": ("auto", {"quantize.max_kl": 0.004}),
    "fp8-kv": ("fp8", {"quantize.kv_cache": "fp8"}),
}
COMMON = {"quantize.calib.size": 128, "quantize.calib.length": 256, "evaluate.size": 32, "benchmark.baseline": False}
VOCAB = 4096
BATCH = 64
LENGTH = 256


def train(folder: Path, seconds: float) -> None:
    texts, tokenizer = prepare_text(folder, 30, VOCAB)
    tokens = torch.tensor([token for ids in tokenizer(texts)["input_ids"] for token in ids], device="cuda")
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "num_key_value_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB, num_hidden_layers=6, **sizes)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    start = time.monotonic()
    steps = 0
    while (done := (time.monotonic() - start) / seconds) < 1:
        steps += 1
        optimizer.param_groups[0]["lr"] = 1e-3 * min(steps / 100, 1) * (1 + math.cos(math.pi * done)) / 2
        ids = tokens[torch.randint(len(tokens) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH)]
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.bfloat16().save_pretrained(folder / "model")
    print(f"{model.num_parameters() / 1e6:.0f} M parameters, {steps} steps, last loss {loss.item():.2f}", flush=True)


def run(workspace: Workspace) -> bool:
    """Returns whether the goldens repeat."""
    workspace.repro("report")
    first = hash_files(workspace.root / "artifacts/golden")
    workspace.repro("--force", "--single-item", "golden")
    return bool(first) and first == hash_files(workspace.root / "artifacts/golden")


def decode_kl(workspace: Workspace) -> float:
    """Scoring runs the prefill program. This is how far the decode step is from it, on the same tokens."""
    losses = []
    with open_engine(workspace.root / "artifacts/engine") as runner:
        for ids in np.load(workspace.root / "artifacts/reference" / WINDOWS)[:4].tolist():
            runner.reset()
            p = log_softmax(runner.stepper.extend_scoring(ids).astype(np.float64))
            runner.reset()
            q = log_softmax(np.concatenate([runner.stepper.extend([[token]]).astype(np.float64) for token in ids]))
            losses.append((np.exp(p) * (p - q)).sum(-1).mean())
    return float(np.mean(losses))


def row(workspace: Workspace, repeats: bool) -> dict[str, Any]:
    quality = workspace.metrics("quality")
    return {
        "variant": workspace.root.name,
        **{f"{key}.kl": f"{quality[key]['kl']:.2g}" for key in ("total", "quantization", "engine") if key in quality},
        "total.top1": f"{quality['total']['top1']:.3f}",
        "decode from prefill, KL": f"{decode_kl(workspace):.2g}",
        "goldens repeat": repeats,
        "gate passed": workspace.metrics("verdict")["passed"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=60, help="of training")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    arguments = parser.parse_args()
    quiet_libraries()
    folder = arguments.folder.resolve()
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    train(folder, arguments.seconds)
    workspaces = [
        Workspace(folder / name, VARIANTS[name][0], COMMON | VARIANTS[name][1]) for name in arguments.variants
    ]
    workspaces[0].repro("reference", "quantize")
    for workspace in workspaces[1:]:
        workspace.start_from(workspaces[0])
    with ThreadPoolExecutor(len(workspaces)) as pool:
        repeats = list(pool.map(run, workspaces))
    print_table(list(map(row, workspaces, repeats)))
    print("Held-out text, last row:", workspaces[-1].metrics("quality")["total"])


if __name__ == "__main__":
    main()
