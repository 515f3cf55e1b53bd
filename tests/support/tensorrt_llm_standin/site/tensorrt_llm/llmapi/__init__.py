import json
import os
from pathlib import Path
from types import SimpleNamespace

import torch

from pipeline.checkpoints.reader import Checkpoint
from pipeline.checkpoints.simulation import simulate
from pipeline.models.loading import load_model
from tensorrt_llm._lora import pytorch_updates, read_adapter
from tensorrt_llm._standin import RELEASE, checked, decode, inspect_model, record_type, require

KvCacheConfig = record_type("KvCacheConfig", enable_block_reuse=True)
CudaGraphConfig = record_type("CudaGraphConfig")
SamplingParams = record_type(
    "SamplingParams", max_tokens=32, n=1, best_of=1, use_beam_search=False, end_id=None, stop=None, bad=None
)
_ALGORITHMS = ("FP8", "NVFP4", "W4A16_AWQ", "W4A8_AWQ")


class _Renamed(Checkpoint):
    """Mixtral's tensors are found under its makers' names alone."""

    def has(self, name):
        return super().has(self._theirs(name))

    def tensor(self, name):
        return super().tensor(self._theirs(name))

    def _theirs(self, name):
        for ours, theirs in (("mlp", "block_sparse_moe"), ("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")):
            name = name.replace(ours, theirs)
        return name


class LLM:
    def __init__(self, **given):
        self.given, folder = checked("LLM", given), Path(given["model"])
        config = inspect_model(folder)
        require(config["model_type"] not in ("gpt2", "glm", "chatglm"), "Unknown architecture")
        require(config["model_type"] != "phi3" or "attention_bias" in config, "Phi3Config has no attention_bias")
        require(config["model_type"] != "qwen3_moe" or "num_experts" in config, "it would have 128 experts")
        require(RELEASE >= (1, 3) or not config["model_type"].startswith(("gemma4", "qwen3_5")), "Unknown architecture")
        require(all(path.name.startswith("model") for path in folder.glob("*.safetensors")), "unknown weights")
        require(isinstance(given["kv_cache_config"], KvCacheConfig), "kv_cache_config has the wrong type")
        require("OMPI_COMM_WORLD_SIZE" not in os.environ, "LLM starts its own ranks")
        ranks = given.get("tensor_parallel_size", 1) * given.get("pipeline_parallel_size", 1)
        require(ranks <= int(os.environ.get("STANDIN_GPUS", 2)), "too few GPUs")
        if (quantization := folder / "hf_quant_config.json").exists():
            algorithm = json.loads(quantization.read_text())["quantization"]["quant_algo"]
            require(algorithm in _ALGORITHMS, f"unsupported quant_algo {algorithm}")
            self.model = simulate(_Renamed(folder) if config["model_type"] == "mixtral" else Checkpoint(folder))
            # _torch/modules/linear.py keeps stored scales for an NVFP4 cache. An FP8 cache has a scale of 1.
            for module in self.model.modules():
                if hasattr(module, "kv_scales"):
                    module.kv_scales = [torch.ones(()), torch.ones(())]
        else:
            self.model = load_model(folder, "float32")

    def shutdown(self):
        self.model = None

    def generate_async(self, inputs, **given):
        checked("LLM.generate_async", given | {"inputs": inputs})
        params = given["sampling_params"]
        settings, width = dict(vars(params)), params.best_of if params.use_beam_search else 1
        require(params.end_id is not None, "tokenizer is required to reset end_id")
        require(width == self.given.get("max_beam_width", 1), "Request beam width is not equal to max_beam_width")
        require(len(inputs) <= self.given["max_num_tokens"], "the prompt should not exceed max_num_tokens")
        for kind in ("stop", "bad"):
            settings[f"{kind}_words"] = settings.get(f"_{kind}_word_ids") if settings[kind] else None
            require(not settings[kind] or settings[f"{kind}_words"], f"{kind} is not processed by tokenizer")
        if RELEASE < (1, 3) and self.given.get("sampler_type") != "TRTLLMSampler":
            settings |= dict.fromkeys(("bad_words", "repetition_penalty", "seed"))
        settings["max_new_tokens"] = min(params.max_tokens, self.given["max_seq_len"] - len(inputs))
        lora = self._lora(given.get("lora_request"))
        # _torch/pyexecutor/model_engine.py lists an adapter for each request, not for each beam, and
        # cpp/tensorrt_llm/thop/loraOp.cpp checks that count against the tokens.
        require(lora is None or width == 1, "LoraParams and input dims don't match")
        answers, context, logits = decode(self.model, inputs, settings | {"num_beams": width}, lora)
        if not settings.get("include_stop_str_in_output"):
            stops = settings["stop_words"] or ()
            answers = [next((row[: -len(word)] for word in stops if row[-len(word) :] == word), row) for row in answers]
        if self.given["kv_cache_config"].enable_block_reuse:
            context = context[-1:]
        gathers = settings.get("return_generation_logits") and self.given.get("gather_generation_logits")
        context = context if settings.get("return_context_logits") else None
        return RequestOutput(answers[: params.n], context, logits if gathers else None, given.get("streaming"))

    def _lora(self, request):
        if request is None:
            return None
        config = self.given["lora_config"]
        require(self.given.get("cuda_graph_config", True) is None, "LoRA is not supported with CUDA graphs")
        table, swap = config.trtllm_modules_to_hf_modules, config.swap_gate_up_proj_lora_b_weight
        weights = read_adapter(request.lora_path, table, config.lora_target_modules, config.max_lora_rank, swap)
        return pytorch_updates(self.model, weights)


class RequestOutput:
    """Empty until it is waited for, or iterated."""

    def __init__(self, answers, context, logits, streaming):
        self._answers, self._context, self._logits, self._streaming = answers, context, logits, streaming
        self.outputs, self.context_logits = [], None

    def result(self, steps=None):
        self.outputs = [SimpleNamespace(token_ids=row[:steps], generation_logits=self._logits) for row in self._answers]
        self.context_logits = self._context
        return self

    def __iter__(self):
        return map(self.result, range(1, len(self._answers[0]) + 1) if self._streaming else [None])
