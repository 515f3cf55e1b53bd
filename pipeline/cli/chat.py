"""`enginesmith chat`: SwiftInfer's `run_conversation.py`, for every engine."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from pipeline.cli import running
from pipeline.cli.running import flag, number
from pipeline.console import log
from pipeline.errors import UnsupportedError

_DEFAULT_SINKS = 4
_DEFAULT_CACHE = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    talk = parser.add_argument_group("conversation", "Type /reset to start afresh, and /exit or Ctrl-D to leave.")
    flag(talk, "input_file", type=Path, help="replay the `turns` of this JSON Lines file as one conversation")
    flag(talk, "only_n_first", type=number(int, 1), help="stop after so many turns")
    flag(talk, "streaming_llm_start_size", type=number(int, 0), help=f"attention sinks (default: {_DEFAULT_SINKS})")
    flag(talk, "max_kv_cache_length", type=number(int, 2), help=f"tokens kept (default: up to {_DEFAULT_CACHE})")
    running.add_running_arguments(parser, new_tokens=256)


def run(arguments: argparse.Namespace) -> None:
    from pipeline.runtime.conversation import Conversation
    from pipeline.text.prompts import read_turns

    script = read_turns(arguments.input_file) if arguments.input_file else None
    loaded = running.load(arguments)
    tokenizer = loaded.tokenizer
    with loaded.runner as runner:
        sinks = arguments.streaming_llm_start_size
        if sinks and loaded.recurrent:
            raise UnsupportedError(
                "--streaming_llm_start_size asks for attention sinks, but this model has a recurrent state, from "
                "which no token can be evicted.",
                "Leave the flag out. A full cache is then computed again from the tokens that are kept.",
            )
        cache = arguments.max_kv_cache_length or min(_DEFAULT_CACHE, runner.limits.max_input_len)
        conversation = Conversation(
            runner,
            tokenizer,
            running.sampling(arguments, tokenizer),
            cache=cache,
            sinks=_DEFAULT_SINKS if sinks is None else sinks,
            adapter=running.adapter_uids(arguments, runner, 1)[0],
        )
        if conversation.mode == "reprefill":
            log.info("Note: %s. The slower reprefill mode recomputes a full cache.", conversation.eviction_obstacle)
        turns = 0
        tokens = 0
        seconds = 0.0
        for text in script or _typed():
            if text == "/reset":
                conversation.reset()
                print("[the conversation is reset]")
                continue
            if script or not sys.stdin.isatty():
                print(f"USER: {text}")
            ids = tokenizer.encode(text, special_tokens=False)
            if (kept := running.truncated(ids, arguments.max_input_length, f"Turn {turns + 1}")) != ids:
                text = tokenizer.decode(kept)
            print("ASSISTANT: ", end="", flush=True)
            printer = running.Printer(tokenizer, arguments.streaming_interval if script else 1)
            turn = conversation.say(text, printer.update if arguments.streaming or not script else None)
            printer.finish(turn.answer)
            turns += 1
            tokens += len(turn.answer)
            seconds += turn.seconds
            counts = f"{len(turn.prompt)} tokens in, {len(turn.answer)} out, cache {turn.cache_length}/{cache}"
            print(f"\n[turn {turns}: {counts}]\n")
            if turns == arguments.only_n_first:
                break
    if turns:
        print(f"{turns} turns, {tokens} new tokens in {seconds:.1f} s: {tokens / seconds:.1f} tokens/s")


def _typed() -> Iterator[str]:
    while True:
        try:
            text = input("USER: " if sys.stdin.isatty() else "").strip()
        except (EOFError, KeyboardInterrupt):
            return
        if text in ("/exit", "/quit"):
            return
        if text:
            yield text
