"""Stands in for `trtllm-eval ... mmlu`: commands/eval.py and evaluate/mmlu.py. It scores nothing."""

import argparse
import sys

from tensorrt_llm._commands import load, parser_with
from transformers import AutoTokenizer

split = sys.argv.index("mmlu")
outer = parser_with("tp_size", "pp_size")
outer.add_argument("--model", required=True)
outer.add_argument("--tokenizer")
flags = outer.parse_args(sys.argv[1:split])
inner = argparse.ArgumentParser(allow_abbrev=False)
inner.add_argument("--max_input_length", type=int, default=4094)
inner.add_argument("--num_samples", type=int)
task = inner.parse_args(sys.argv[split + 1 :])

AutoTokenizer.from_pretrained(flags.tokenizer or flags.model)
# Five-shot prompts are long, and are cut to --max_input_length.
print(f"stand-in: {len(load(flags.model, flags)([5] * task.max_input_length, 2, []))} tokens")
