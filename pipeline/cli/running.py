"""The flags that `generate` and `chat` share, named as in TensorRT-LLM's and SwiftInfer's scripts."""

import argparse
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.cli.choosing import add_engine_arguments, chosen_engine
from pipeline.console import log
from pipeline.errors import InputError

if TYPE_CHECKING:
    from pipeline.runtime.runner import Runner, Sampling
    from pipeline.text.tokenizer import Tokenizer

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_LEVELS = {
    **dict.fromkeys(("internal_error", "error"), logging.ERROR),
    "warning": logging.WARNING,
    "info": logging.INFO,
    **dict.fromkeys(("verbose", "debug", "trace"), logging.DEBUG),
}


def flag(parser: Any, *names: str, **options: Any) -> None:
    """Add `--some_name`, and `--some-name` too."""
    spellings = (f"--{spelling}" for name in names for spelling in (name, name.replace("_", "-")))
    parser.add_argument(*dict.fromkeys(spellings), **options)


def number(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not least <= (value := kind(text)) <= most or math.isinf(value):
            raise argparse.ArgumentTypeError(f"{text} is not between {least:g} and {most:g}")
        return value

    parse.__name__ = kind.__name__
    return parse


def add_running_arguments(parser: argparse.ArgumentParser, *, new_tokens: int) -> None:
    what = parser.add_argument_group("what to run")
    either = what.add_mutually_exclusive_group()
    add_engine_arguments(either)
    flag(either, "model_dir", type=Path, help="run this original model under transformers instead")
    flag(what, "data_type", choices=[*_DTYPES, *_DTYPES.values()], metavar="fp32|fp16|bf16", help="for --model_dir")
    flag(what, "tokenizer_dir", "tokenizer", type=Path, help="a folder with another tokenizer")
    flag(what, "vocab_file", type=Path, help="a SentencePiece model to use as the tokenizer")
    flag(what, "prompt_template", help="vicuna, chatml, chatglm2, chatglm3, a text around {input_text}, or Jinja")
    flag(what, "lora_dir", type=Path, nargs="+", default=[], help="PEFT adapters, in place of the engine's own")
    flag(what, "lora_task_uids", type=int, nargs="+", help="the adapter for each prompt; -1 is the base model")
    flag(what, "threads", type=number(int, 1), help="for an engine on a CPU (default: its engine.threads)")
    flag(what, "max_input_length", type=number(int, 1), help="keep only the last so many tokens of a longer prompt")

    decoding = parser.add_argument_group("decoding")
    flag(decoding, "max_output_len", type=number(int, 1), default=new_tokens, help="new tokens (default: %(default)s)")
    flag(decoding, "num_beams", type=number(int, 1), default=1)
    flag(decoding, "temperature", type=number(float, 1e-6), default=1.0)
    flag(decoding, "top_k", type=number(int, 0), default=1, help="1, the default, is greedy; 0 is off")
    flag(decoding, "top_p", type=number(float, 0, 1), default=0.0, help="0, the default, is off")
    flag(decoding, "length_penalty", type=number(float, -100, 100), default=1.0)
    flag(decoding, "repetition_penalty", type=number(float, 1e-6), default=1.0)
    flag(decoding, "random_seed", type=number(int, 0), default=0)
    flag(decoding, "stop_words", nargs="+", default=[], help="matched as tokens, so a leading blank counts")
    flag(decoding, "bad_words", nargs="+", default=[], help="likewise")
    flag(decoding, "streaming", action="store_true", help="print the answer as it grows")
    flag(decoding, "streaming_interval", type=number(int, 1), default=5, help="tokens between prints (default: 5)")

    flag(parser, "log_level", choices=_LEVELS, default="info", type=str.lower)
    flag(parser, "use_py_session", action="store_true", help="accepted; changes nothing")
    flag(parser, "debug_mode", action="store_true", help="accepted; changes nothing")


@dataclass(frozen=True)
class Loaded:
    runner: "Runner"
    tokenizer: "Tokenizer"
    hidden_size: int
    recurrent: bool = False  # the engine keeps a state, and not only a KV cache


def load(arguments: argparse.Namespace) -> Loaded:
    """Open what the flags name. The caller closes the runner."""
    log.setLevel(_LEVELS[arguments.log_level])
    for name in ("use_py_session", "debug_mode"):
        if getattr(arguments, name):
            log.info("Note: --%s changes nothing here.", name)
    loaded = _load_original(arguments) if arguments.model_dir else _load_engine(arguments)
    loaded.tokenizer.today = None
    return loaded


def _load_original(arguments: argparse.Namespace) -> Loaded:
    from pipeline.machine import torch_device
    from pipeline.models.adapting import attach_adapters
    from pipeline.models.loading import load_model
    from pipeline.runtime.original import OriginalRunner
    from pipeline.text.tokenizer_import import end_ids, import_tokenizer

    if arguments.threads:
        raise InputError("--threads is for an engine.", "For --model_dir, set OMP_NUM_THREADS.")
    folder = arguments.model_dir
    dtype = _DTYPES.get(arguments.data_type, arguments.data_type or "float32")
    model = attach_adapters(load_model(folder, dtype, torch_device("auto", "device")), arguments.lora_dir)
    tokenizer = import_tokenizer(arguments.tokenizer_dir or folder, vocab_file=arguments.vocab_file)
    runner = OriginalRunner(model, end_ids(folder, tokenizer))
    return Loaded(runner, tokenizer.with_template(arguments.prompt_template), model.config.hidden_size)


def _load_engine(arguments: argparse.Namespace) -> Loaded:
    from pipeline.engines.opening import open_engine
    from pipeline.manifest import check_files, read_manifest
    from pipeline.text.tokenizer import Tokenizer
    from pipeline.text.tokenizer_import import import_tokenizer

    if arguments.data_type:
        raise InputError("--data_type is for --model_dir.", "An engine's type is set when it is built: engine.dtype.")
    folder = chosen_engine(arguments)
    manifest = read_manifest(folder)
    check_files(folder, manifest)
    if arguments.tokenizer_dir or arguments.vocab_file:
        tokenizer = import_tokenizer(arguments.tokenizer_dir or folder, vocab_file=arguments.vocab_file)
    else:
        tokenizer = Tokenizer.read(folder)
    tokenizer = tokenizer.with_template(arguments.prompt_template)
    runner = open_engine(folder, arguments.lora_dir, verify=False, threads=arguments.threads)
    return Loaded(runner, tokenizer, manifest.model.hidden, manifest.model.recurrent)


def sampling(arguments: argparse.Namespace, tokenizer: "Tokenizer") -> "Sampling":
    from pipeline.runtime.runner import Sampling

    def encoded(words: list[str]) -> tuple[tuple[int, ...], ...]:
        if "" in words:
            raise InputError("A stop word or bad word is empty.", "Remove it.")
        return tuple(tuple(tokenizer.encode_within(word)) for word in words)

    chosen = Sampling(
        max_new_tokens=arguments.max_output_len,
        num_beams=arguments.num_beams,
        temperature=arguments.temperature,
        top_k=arguments.top_k,
        top_p=arguments.top_p,
        length_penalty=arguments.length_penalty,
        repetition_penalty=arguments.repetition_penalty,
        seed=arguments.random_seed,
        stop_words=encoded(arguments.stop_words),
        bad_words=encoded(arguments.bad_words),
    )
    if chosen.greedy and (chosen.temperature != 1 or chosen.top_p):
        log.warning("Decoding is greedy, so --temperature and --top_p change nothing. Set --top_k above 1 to sample.")
    return chosen


def adapter_uids(arguments: argparse.Namespace, runner: "Runner", prompts: int) -> list[int]:
    """Without uids, the base model runs, unless --lora_dir names an adapter."""
    uids = arguments.lora_task_uids or [0 if arguments.lora_dir else -1]
    if runner.adapters and not arguments.lora_task_uids and not arguments.lora_dir:
        log.info("Note: running the base model; --lora_task_uids 0 applies the engine's first adapter.")
    return one_each(uids, prompts, "--lora_task_uids")


def truncated(ids: list[int], limit: int | None, where: str) -> list[int]:
    if limit and len(ids) > limit:
        log.warning("%s has %d tokens; --max_input_length keeps the last %d.", where, len(ids), limit)
    return ids[-limit:] if limit else ids


def one_each(values: list[int], prompts: int, name: str) -> list[int]:
    if len(values) not in (1, prompts):
        raise InputError(f"{name} has {len(values)} values for {prompts} prompts.", "Give one each, or one for all.")
    return values * prompts if len(values) == 1 else values


class Printer:
    """Prints an answer as it grows, every `interval` tokens, and never part of a character."""

    def __init__(self, tokenizer: "Tokenizer", interval: int) -> None:
        from tokenizers.decoders import DecodeStream

        self._tokenizer = tokenizer
        self._interval = interval
        self._stream = DecodeStream(skip_special_tokens=True)
        self._tokens = 0
        self._characters = 0

    def update(self, tokens: list[int]) -> None:
        if len(tokens) >= self._tokens + self._interval:
            self._show(self._stream.step(self._tokenizer.backend, tokens[self._tokens :]) or "")
            self._tokens = len(tokens)

    def finish(self, tokens: list[int]) -> None:
        """The rest, with any part of a character that the stream has held back."""
        self._show(self._tokenizer.decode(tokens)[self._characters :])

    def _show(self, text: str) -> None:
        print(text, end="", flush=True)
        self._characters += len(text)
