"""`enginesmith chat`: SwiftInfer's `run_conversation.py`, for every engine."""

import argparse
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.cli import running
from pipeline.cli.running import flag, number
from pipeline.cli.terminal import stopped_by_ctrl_c, typed_lines
from pipeline.console import log
from pipeline.errors import UnsupportedError

if TYPE_CHECKING:
    from pipeline.runtime.conversation import Conversation

_DEFAULT_SINKS = 4
_DEFAULT_CACHE = 1024
_HELP = """\
/reset          start afresh
/system TEXT    start afresh with this system prompt; with no text, with the template's own
/exit           leave, as Ctrl-D does
Ctrl-C stops an answer. The arrow keys edit a line, and bring back earlier ones."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    talk = parser.add_argument_group("conversation", "Type /help for its commands.")
    flag(talk, "system", "system_prompt", help="a system prompt, in place of the template's own")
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
            system=arguments.system,
        )
        if conversation.mode == "reprefill":
            log.info("Note: %s. The slower reprefill mode recomputes a full cache.", conversation.eviction_obstacle)
        turns = 0
        tokens = 0
        seconds = 0.0
        for text in script or typed_lines():
            if (text == "/reset" or not script) and _obey(text, conversation):
                continue
            if script or not sys.stdin.isatty():
                print(f"USER: {text}")
            ids = tokenizer.encode(text, special_tokens=False)
            if (kept := running.truncated(ids, arguments.max_input_length, f"Turn {turns + 1}")) != ids:
                text = tokenizer.decode(kept)
            print("ASSISTANT: ", end="", flush=True)
            printer = running.Printer(tokenizer, arguments.streaming_interval if script else 1)
            if script:
                turn = conversation.say(text, printer.update if arguments.streaming else None)
            else:
                with stopped_by_ctrl_c(printer.update) as update:
                    turn = conversation.say(text, update)
            printer.finish(turn.answer)
            turns += 1
            tokens += len(turn.answer)
            seconds += turn.seconds
            counts = f"{len(turn.prompt)} tokens in, {len(turn.answer)} out, cache {turn.cache_length}/{cache}"
            print(f"\n[turn {turns}: {counts}]\n")
            if turns == arguments.only_n_first:
                break
    if turns:
        counted = "1 turn" if turns == 1 else f"{turns} turns"
        print(f"{counted}, {tokens} new tokens in {seconds:.1f} s: {tokens / seconds:.1f} tokens/s")


def _obey(text: str, conversation: "Conversation") -> bool:
    """Returns whether the text was a command. One that starts with a path, such as /etc/hosts, is a turn."""
    command, _, rest = text.partition(" ")
    if command == "/system":
        conversation.system = rest.strip() or None
    if command in ("/reset", "/system"):
        conversation.reset()
        print("[the conversation is reset]")
    elif re.fullmatch(r"/[a-z?]*", text):
        print(_HELP if text == "/help" else f"There is no command {text}.\n{_HELP}")
    else:
        return False
    return True
