"""What the stand-in's modules share: the contract, faults on demand, and a decoder."""

import importlib.metadata
import json
import os
import re
import signal
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from pipeline.models.loading import built_in_config, load_model

CONTRACT = json.loads((Path(__file__).parents[2] / "contract.json").read_text())
VERSION = importlib.metadata.version("tensorrt_llm")
RELEASE = tuple(map(int, VERSION.split(".")[:2]))


def require(condition, complaint):
    if not condition:
        raise RuntimeError(complaint)


def step(name, arguments):
    """Record a call, and fail here if the test asked for it."""
    if path := os.environ.get("STANDIN_RECORD"):
        with open(path, "a") as record:
            record.write(json.dumps({"step": name, "pid": os.getpid(), **arguments}, default=repr) + "\n")
    where, _, fault = os.environ.get("STANDIN_FAULT", "").partition(":")
    if where == name:
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        time.sleep(600 if fault == "hang" else 0)
        raise RuntimeError("CUDA out of memory" if fault == "memory" else "Assertion failed: a planted fault")


def checked(name, given):
    """Stricter than the real one, which drops some unknown keywords silently."""
    required, optional = (CONTRACT["calls"][name][kind].split() for kind in ("required", "optional"))
    if name == "LLM" and RELEASE >= (1, 3):
        optional.remove("sampler_type")
    if wrong := (given.keys() - {*required, *optional}) | (set(required) - given.keys()):
        raise TypeError(f"{name}: unknown or missing keywords {sorted(wrong)}")
    step(name, given)
    return given


def record_type(name, **defaults):
    return type(name, (), {"__init__": lambda self, **given: vars(self).update(defaults | checked(name, given))})


def inspect_model(folder):
    """The real loaders run any code that they find, choose by words in the path, and have transformers 4."""
    folder = Path(folder)
    config = json.loads((folder / "config.json").read_text())
    code = "auto_map" in config, bool(list(folder.glob("*.py")))
    if config["model_type"] == "chatglm":
        require(all(code), "ChatGLM needs its own code")
        require("--" not in str(config["auto_map"]), "auto_map points at the hub")
    else:
        require(not any(code), "remote code would be run")
    modern = config.get("rope_parameters")
    if modern and config["model_type"] == "gemma3_text":
        local = modern["sliding_attention"]["rope_theta"]
        require(config.get("rope_local_base_freq") == local, "transformers 4 would lose the local RoPE base")
        modern = modern["full_attention"]
    require(
        not modern or config.get("rope_theta") == modern.get("rope_theta"), "transformers 4 would lose the RoPE base"
    )
    return config


def load_source(folder):
    require(not re.search("mpt|vila|llava|exaone", str(folder)), "the path would choose another loader")
    config = inspect_model(folder)
    step("view", {"files": sorted(os.listdir(folder))})
    if "position_encoding_2d" in config:
        # transformers lacks the first ChatGLM. A random model of its size answers in its place, so only shapes count.
        torch.manual_seed(0)
        sizes = {key: config[key] for key in ("vocab_size", "hidden_size", "num_attention_heads")}
        blank = transformers.GlmConfig(**sizes, num_hidden_layers=1, intermediate_size=64, head_dim=16, pad_token_id=0)
        return transformers.GlmForCausalLM(blank).requires_grad_(False)
    return load_model(Path(folder), "float32")


def round_weights(model, algorithm):
    """To the nearest, row by row. It only has to differ from the original by about the right amount."""
    for name, weight in model.named_parameters():
        if algorithm and weight.dim() == 2 and re.search(r"\.\d+\.", name):
            scale = weight.abs().amax(1, keepdim=True) / (448 if algorithm == "FP8" else 7 if "4" in algorithm else 127)
            scaled = weight / scale
            weight.copy_(scale * (scaled.to(torch.float8_e4m3fn).float() if algorithm == "FP8" else scaled.round()))


def save_rank(model, folder, dtype, mapping, quantization, save_config, scaled=lambda name: False):
    """Each rank gets some of the tensors, so that an engine needs every rank's file."""
    require(mapping.world_size == mapping.tp_size * mapping.pp_size, "world_size must be tp_size * pp_size")
    share = list(model.state_dict().items())[mapping.rank :: mapping.world_size]
    tensors = {name: tensor.to(getattr(torch, dtype), copy=True) for name, tensor in share}
    # The names that modelopt/torch/export/model_config_utils.py gives to scales.
    for name, tensor in share:
        if tensor.dim() == 2 and re.search(r"\.\d+\.", name) and scaled(name):
            tensors[f"{name}s_scaling_factor"] = torch.ones(1)
    if quantization["kv_cache_quant_algo"]:
        tensors["transformer.layers.0.attention.kv_cache_scaling_factor"] = torch.ones(1)
    save_file(tensors, Path(folder) / f"rank{mapping.rank}.safetensors")
    config = {
        "architecture": type(model).__name__,
        "dtype": dtype,
        "mapping": {key: getattr(mapping, key) for key in ("world_size", "tp_size", "pp_size")},
        "quantization": quantization,
        "transformers": model.config.to_dict() | {"_name_or_path": ""},
    }
    if save_config:
        (Path(folder) / "config.json").write_text(json.dumps(config))


def load_ranks(folder, config):
    model = transformers.AutoModelForCausalLM.from_config(built_in_config(config["transformers"]), dtype=torch.float32)
    files = (load_file(folder / f"rank{rank}.engine") for rank in range(config["mapping"]["world_size"]))
    tensors = {name: tensor for file in files for name, tensor in file.items() if "scaling_factor" not in name}
    model.load_state_dict(tensors)
    return model.eval()


@torch.no_grad()
def decode(model, ids, settings, lora=None, table=None):
    """Returns (answers with their end token, context logits, generation logits) of one request."""
    end, beams, vocab = settings["end_id"], settings.get("num_beams", 1), model.config.vocab_size
    require(-1 <= end < vocab, "EndId is not within acceptable range")
    stops = [*(settings.get("stop_words") or ()), *([[end]] if end >= 0 else ())]
    tokens = torch.tensor([ids])
    inputs = {"input_ids": tokens}
    if max(ids) >= vocab:
        require(table is not None, "Token ID out of range")
        inputs = {"inputs_embeds": torch.cat([model.get_input_embeddings().weight, table])[tokens]}
    start = len(ids) if "input_ids" in inputs else 0

    def stopped(answer):  # like the real one, it looks back into the prompt
        return any((ids + answer)[-len(word) :] == word for word in stops)

    def criterion(rows, *_, **__):
        return torch.tensor([stopped(row) for row in rows[:, start:].tolist()])

    top_k, top_p = settings.get("top_k") or 0, settings.get("top_p") or 0
    drawn = beams == 1 and top_k != 1 and bool(top_k or top_p)
    config = transformers.GenerationConfig(
        max_new_tokens=settings["max_new_tokens"],
        do_sample=drawn,
        repetition_penalty=settings.get("repetition_penalty") or 1.0,
        sequence_bias={tuple(word): -float("inf") for word in settings.get("bad_words") or ()} or None,
        eos_token_id=[word[0] for word in stops if len(word) == 1] or None,
        pad_token_id=0,
        return_dict_in_generate=True,
        output_logits=True,
        **({"top_k": top_k, "top_p": top_p or 1.0, "temperature": settings.get("temperature") or 1.0} if drawn else {}),
    )
    if beams > 1:
        # The real defaults are not those of transformers.
        config.update(num_beams=beams, num_return_sequences=beams, length_penalty=settings.get("length_penalty") or 0.0)
        config.update(early_stopping=settings.get("early_stopping") != 0)
    hooks = [
        model.get_submodule(name).register_forward_hook(lambda _, x, y, update=update: y + x[0] @ update.T)
        for name, update in (lora or {}).items()
    ]
    torch.manual_seed(settings.get("seed") or 0)
    model.generation_config = transformers.GenerationConfig()
    result = model.generate(
        **inputs,
        attention_mask=torch.ones_like(tokens),
        generation_config=config,
        stopping_criteria=transformers.StoppingCriteriaList([criterion]),
    )
    context = model(**inputs).logits[0]
    for hook in hooks:
        hook.remove()
    rows = result.sequences[:, start:].tolist()
    answers = [row[: next((size for size in range(1, len(row)) if stopped(row[:size])), len(row))] for row in rows]
    return answers, context, torch.stack(result.logits, 1)[0]
