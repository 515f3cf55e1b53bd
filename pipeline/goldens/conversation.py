"""A conversation as a golden: one row for each turn."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pipeline.console import track
from pipeline.files import read_json, write_json
from pipeline.goldens.arrays import Case, case_sampling
from pipeline.runtime.conversation import Conversation
from pipeline.runtime.runner import Runner
from pipeline.settings import ConversationSettings, GoldenSettings
from pipeline.text.tokenizer import Tokenizer

FOLDER = "conversation"
SUMMARY = "conversation.json"


def make_conversation_golden(
    runner: Runner,
    tokenizer: Tokenizer,
    turns: list[str],
    golden: GoldenSettings,
    settings: ConversationSettings,
    folder: Path,
) -> None:
    """Row i holds the tokens that turn i added, then its answer. Each row continues the one before."""
    sampling = replace(case_sampling(golden, 1), max_new_tokens=settings.max_new_tokens)
    conversation = Conversation(runner, tokenizer, sampling, cache=settings.cache, sinks=settings.sinks)
    done = [conversation.say(text) for text in track(turns, "Conversation")]
    Case([turn.prompt for turn in done], [[turn.answer] for turn in done]).write(folder / FOLDER, runner.end_ids[0])
    summary = {
        "mode": conversation.mode,
        "cache": settings.cache,
        "sinks": settings.sinks,
        "turns": len(done),
        "tokens": sum(len(turn.prompt) + len(turn.answer) for turn in done),
        "evicted_tokens": conversation.window.evicted,
        "longest_cache": max(turn.cache_length for turn in done),
    }
    texts = {"questions": turns, "answers": [tokenizer.decode(turn.answer) for turn in done]}
    write_json(folder / FOLDER / SUMMARY, {"metrics": summary, "sampling": asdict(sampling), **texts})


def read_conversation(golden: Path) -> dict[str, Any] | None:
    """The questions, answers and metrics, if these goldens have a conversation."""
    path = golden / FOLDER / SUMMARY
    return read_json(path) if path.exists() else None
