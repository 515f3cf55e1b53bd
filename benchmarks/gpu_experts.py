"""The speed of `engine=aoti` in FP8 beside each of transformers' expert implementations, at OLMoE-1B-7B's shape.

    python benchmarks/gpu_experts.py ../experts

The folder must not exist, and needs 45 GB. The weights are random. A step's reading counts the chosen experts alone.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from gpu_speed import BATCH, COMMON, NEW, PROMPT, copy_rate, generate, time_transformers
from gpu_workspace import Workspace, prepare_text, print_table
from transformers import AutoModelForCausalLM, OlmoeConfig

from pipeline.console import quiet_libraries
from pipeline.engines.opening import open_engine
from pipeline.evaluation.timing import time_runner
from pipeline.manifest import read_manifest
from pipeline.settings import BenchmarkSettings

OLMOE = {"hidden_size": 2048, "intermediate_size": 1024, "num_attention_heads": 16, "num_experts": 64}
OLMOE |= {"num_experts_per_tok": 8, "eos_token_id": 2, "pad_token_id": 2}
ENGINE = "aoti, fp8"
ROUNDS = 3
COMPILED = ("batched_mm", "grouped_mm")  # the shapes of `eager` depend on the routing
UNCOMPILED_NEW = 32  # these are bound by the host, at any length
STATIC: dict[str, Any] = {"cache_implementation": "static", "max_cache_len": PROMPT + NEW}  # transformers compiles it


def time_all(folder: Path, model: Any) -> tuple[dict[str, list[dict[str, Any]]], float]:
    """The rounds of each contestant, and the engine's decode rate for a batch. The fast ones take turns."""
    settings = partial(BenchmarkSettings, prompt_tokens=PROMPT, new_tokens=NEW, repeats=3, baseline=False)
    rounds: dict[str, list[dict[str, Any]]] = {ENGINE: []}
    with open_engine(folder, verify=False) as runner:
        for _ in range(ROUNDS):
            rounds[ENGINE].append(time_runner(runner, settings(batch_size=1)).plain())
            for name in COMPILED:
                model.set_experts_implementation(name)
                rounds.setdefault(f"transformers, {name}, compiled", []).append(time_transformers(model, 1, **STATIC))
        batched = time_runner(runner, settings(batch_size=BATCH)).decode_tokens_per_s
    for name in (*COMPILED, "eager"):
        model.set_experts_implementation(name)
        rounds[f"transformers, {name}"] = [time_transformers(model, 1, new=UNCOMPILED_NEW)]
    return rounds, batched


def report(folder: Path, model: Any, copy: float) -> None:
    decoder = read_manifest(folder).model.described()
    rounds, batched = time_all(folder, model)
    rates = {name: [one["decode_tokens_per_s"] for one in found] for name, found in rounds.items()}
    best = max(median(found) for name, found in rates.items() if name != ENGINE)
    # The engine has a byte for each weight, and two for the head's.
    read = dict.fromkeys(rates, 2 * decoder.active_parameters)
    read[ENGINE] = decoder.active_parameters + decoder.vocab * decoder.hidden
    print_table(
        [
            {
                "": name,
                "decode/s": round(median(found)),
                "by round": ", ".join(str(round(rate)) for rate in found),
                "over the best of transformers": f"{median(found) / best:.2f}",
                "GB a step": f"{read[name] / 1e9:.2f}",
                "of copy rate": f"{median(found) * read[name] / copy:.1%}",
                "prefill/s": round(median(one["prefill_tokens_per_s"] for one in rounds[name])),
                f"decode/s, batch {BATCH}": round(batched) if name == ENGINE else "",
            }
            for name, found in rates.items()
        ]
    )


def random_model(layers: int) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(OlmoeConfig(num_hidden_layers=layers, **OLMOE), dtype=torch.bfloat16)
    # `generate` would decode with batched_mm when it is asked for grouped_mm.
    model._optimize_model_for_decode = nullcontext
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=16)
    arguments = parser.parse_args()
    quiet_libraries()
    folder = arguments.folder.resolve()
    copy = copy_rate()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, copy rate {copy / 1e12:.2f} TB/s", flush=True)
    prepare_text(folder, 8, 4096)
    model = random_model(arguments.layers)
    model.save_pretrained(folder / "model", max_shard_size="2GB")  # DVC hashes files side by side

    workspace = Workspace(folder / "fp8", "fp8", COMMON)
    with ThreadPoolExecutor() as pool:
        built = pool.submit(workspace.repro, "build")
        for name in COMPILED:
            model.set_experts_implementation(name)
            generate(model, NEW, **STATIC)
        built.result()
    print_table([{stage: round(seconds) for stage, seconds in workspace.seconds.items()}])
    report(workspace.root / "artifacts/engine", model, copy)


if __name__ == "__main__":
    main()
