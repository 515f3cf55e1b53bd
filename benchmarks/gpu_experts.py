"""The speed of `engine=aoti` in FP8 beside each of transformers' expert implementations, at OLMoE-1B-7B's shape.

    python benchmarks/gpu_experts.py ../experts

The folder must not exist, and needs 40 GB. The weights are random. A step's reading counts the chosen experts alone.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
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
UNCOMPILED_NEW = 32  # these are bound by the host, at any length
STATIC = {"cache_implementation": "static", "max_cache_len": PROMPT + NEW}  # which transformers compiles


def time_engine(folder: Path) -> dict[str, Any]:
    decoder = read_manifest(folder).model.described()
    head = decoder.vocab * decoder.hidden
    settings = partial(BenchmarkSettings, prompt_tokens=PROMPT, new_tokens=NEW, repeats=3, baseline=False)
    with open_engine(folder, verify=False) as runner:
        return time_runner(runner, settings(batch_size=1)).plain() | {
            "batched": round(time_runner(runner, settings(batch_size=BATCH)).decode_tokens_per_s),
            "read": decoder.active_parameters + head,  # a byte for each weight, and two for the head's
        }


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
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = OlmoeConfig(num_hidden_layers=arguments.layers, **OLMOE)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(folder / "model")

    workspace = Workspace(folder / "fp8", "fp8", COMMON)
    with ThreadPoolExecutor() as pool:
        built = pool.submit(workspace.repro, "build")
        model.set_experts_implementation("batched_mm")
        generate(model, NEW, **STATIC)
        built.result()
    print_table([{stage: round(seconds) for stage, seconds in workspace.seconds.items()}])

    engine = workspace.root / "artifacts/engine"
    read = {"read": 2 * read_manifest(engine).model.described().active_parameters}
    results = {
        "fp8": time_engine(engine),
        "transformers, batched_mm, compiled": time_transformers(model, 3, **STATIC) | read,
    }
    print(results, flush=True)
    for implementation in ("batched_mm", "grouped_mm", "eager"):
        model.set_experts_implementation(implementation)
        results[f"transformers, {implementation}"] = time_transformers(model, 1, new=UNCOMPILED_NEW) | read
    best = max(found["decode_tokens_per_s"] for name, found in results.items() if name != "fp8")
    print_table(
        [
            {
                "": name,
                "decode/s": round(found["decode_tokens_per_s"]),
                "over the best of transformers": f"{found['decode_tokens_per_s'] / best:.2f}",
                "of copy rate": f"{found['decode_tokens_per_s'] * found['read'] / copy:.1%}",
                "prefill/s": round(found["prefill_tokens_per_s"]),
                f"decode/s, batch {BATCH}": found.get("batched", ""),
            }
            for name, found in results.items()
        ]
    )


if __name__ == "__main__":
    main()
