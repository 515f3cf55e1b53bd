"""What `trtllm-serve`, `trtllm-bench` and `trtllm-eval` share: their common flags, and a model of either backend."""

import argparse
import json
from pathlib import Path

import torch
import transformers
import yaml

from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm._lora import LoraConfig
from tensorrt_llm._standin import RELEASE, decode
from tensorrt_llm.executor.request import LoRARequest
from tensorrt_llm.llmapi import KvCacheConfig


def parser_with(*numbers):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument(
        "--backend", choices=["pytorch", *(["tensorrt"] if RELEASE < (1, 3) else [])], default="pytorch"
    )
    parser.add_argument("--extra_llm_api_options", "--config")
    for name in ("max_batch_size", "max_num_tokens", "max_seq_len", *numbers):
        parser.add_argument(f"--{name}", type=int)
    return parser


def read_config(folder):
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def end_tokens(model_folder, tokenizer):
    """llmapi/llm.py looks for generation_config.json in the model's folder, and not in the tokenizer's."""
    path = Path(model_folder, "generation_config.json")
    return [tokenizer.eos_token_id, *(json.loads(path.read_text())["eos_token_id"] if path.exists() else ())]


def load(folder, flags):
    """Returns answer(ids, new tokens, end tokens, adapter folder), which decodes greedily."""
    return _load_engine(folder) if flags.backend == "tensorrt" else _load_checkpoint(folder, flags)


def _load_engine(folder):
    from tensorrt_llm.runtime import ModelRunnerCpp

    own = sorted(Path(folder).glob("lora/*"))
    runner = ModelRunnerCpp.from_dir(folder, lora_dir=own)

    def answer(ids, count, ends, adapter=None):
        runner.generate([torch.tensor(ids)], max_new_tokens=count, end_id=-1)  # holds it to the engine's limits
        settings = {"end_id": -1, "max_new_tokens": count, "stop_words": [[end] for end in ends]}
        return decode(runner.model, ids, settings, adapter and runner.read_adapter(adapter))[0][0]

    return answer


def _load_checkpoint(folder, flags):
    arguments = yaml.safe_load(Path(flags.extra_llm_api_options).read_text())
    arguments["kv_cache_config"] = KvCacheConfig(**arguments["kv_cache_config"])
    if "lora_config" in arguments:
        arguments["lora_config"] = LoraConfig(**arguments["lora_config"])
    llm = LLM(model=folder, **arguments)

    def answer(ids, count, ends, adapter=None):
        sampling = SamplingParams(max_tokens=count, end_id=-1, stop=ends, include_stop_str_in_output=True)
        sampling._stop_word_ids = [[end] for end in ends]
        lora = adapter and LoRARequest(lora_name="served", lora_int_id=0, lora_path=adapter)
        return llm.generate_async(ids, sampling_params=sampling, lora_request=lora).result().outputs[0].token_ids

    return answer
