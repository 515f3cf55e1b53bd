"""Stands in for `trtllm-build`. An "engine" is its rank's weights."""

import argparse
import json
import shutil
from pathlib import Path

from tensorrt_llm._lora import DEFAULT_TABLE, PHI3_TABLE
from tensorrt_llm._standin import CONTRACT, RELEASE, VERSION, require, step

require(RELEASE < (1, 3), "trtllm-build: command not found")
parser = argparse.ArgumentParser(allow_abbrev=False)
for name, kind in CONTRACT["flags"].items():
    many = name in ("lora_dir", "lora_target_modules")
    if kind == "switch":
        parser.add_argument(f"--{name}", action="store_true")
    else:
        choices = kind if isinstance(kind, list) else None
        parser.add_argument(
            f"--{name}", type=int if kind == "int" else str, choices=choices, nargs="+" if many else None
        )
flags = {name: value for name, value in vars(parser.parse_args()).items() if value not in (None, False)}
step("trtllm-build", flags)

checkpoint, output = Path(flags.pop("checkpoint_dir")), Path(flags.pop("output_dir"))
config = json.loads((checkpoint / "config.json").read_text())
require(flags.get("streamingllm") != "enable", "StreamingLLM is not supported")
lora = flags.get("lora_plugin", "disable") != "disable"
require(lora or not flags.keys() & {"lora_dir", "lora_target_modules", "max_lora_rank"}, "LoRA needs lora_plugin")
# commands/build.py
require(flags.get("pp_reduce_scatter") != "enable", "PP reduce scatter is only supported in the mixtral model")
# layers/mlp.py
swiglu = "fp8" in (flags.get("gemm_swiglu_plugin"), flags.get("low_latency_gemm_swiglu_plugin"))
first_mlp = {"mlp_h_to_4h", "mlp_gate"} & set(flags.get("lora_target_modules", ()))
require(not (swiglu and first_mlp), "LoRA not yet implemented for gemm_swiglu_plugin")
# builder.py
flags["nccl_plugin"] = config["dtype"] if config["mapping"]["world_size"] > 1 else None
# lora_manager.py: `load_hf_lora` stores the model's own table, and does not consult it if targets are given.
table = PHI3_TABLE if config["architecture"] == "Phi3ForCausalLM" else DEFAULT_TABLE
flags["lora_config"] = {"trtllm_modules_to_hf_modules": table if lora else {}}
if "input_timing_cache" in flags:
    require(Path(flags["input_timing_cache"]).read_text() == "timings", "the timing cache is damaged")

output.mkdir(parents=True, exist_ok=True)
for rank in range(config["mapping"]["world_size"]):
    shutil.copyfile(checkpoint / f"rank{rank}.safetensors", output / f"rank{rank}.engine")
for index, folder in enumerate(flags.pop("lora_dir", ())):
    shutil.copytree(folder, output / "lora" / str(index))
Path(flags.get("output_timing_cache", "model.cache")).write_text("timings")
defaults = {"max_batch_size": 2048, "max_input_len": 1024, "max_beam_width": 1, "max_num_tokens": 8192}
engine = {"version": VERSION, "pretrained_config": config, "build_config": defaults | flags}
(output / "config.json").write_text(json.dumps(engine))
