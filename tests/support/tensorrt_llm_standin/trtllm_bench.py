"""Stands in for `trtllm-bench throughput`: commands/bench.py and bench/benchmark/throughput.py. It times nothing."""

import argparse
import json
import sys
from pathlib import Path

from safetensors.torch import load_file
from tensorrt_llm._commands import load, parser_with, read_config
from tensorrt_llm._standin import require
from transformers import AutoTokenizer

split = sys.argv.index("throughput")
outer = argparse.ArgumentParser(allow_abbrev=False)
outer.add_argument("--model", required=True)
outer.add_argument("--model_path", type=Path)
source = outer.parse_args(sys.argv[1:split]).model_path
inner = parser_with("tp", "pp")
inner.add_argument("--dataset", type=Path, required=True)
inner.add_argument("--engine_dir")
flags = inner.parse_args(sys.argv[split + 1 :])

require(source, "without --model_path the model would be fetched from the hub")
# bench/build/dataclasses.py wants a config and counts weights there, even for an engine.
read_config(source)
require(any(load_file(path) for path in source.glob("model*.safetensors")), f"'{source}' is not a safetensors repo")
AutoTokenizer.from_pretrained(source)
engine = flags.backend == "tensorrt"
require(not (engine and flags.max_seq_len), "max_seq_len is not a runtime parameter for C++ backend")
answer = load(flags.engine_dir if engine else source, flags)
requests = [json.loads(line) for line in flags.dataset.read_text().splitlines()]
require(all({"task_id", "input_ids", "output_tokens"} <= request.keys() for request in requests), "a damaged dataset")
print(f"stand-in: {len(answer(requests[0]['input_ids'], requests[0]['output_tokens'], []))} tokens")
