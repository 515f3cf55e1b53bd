"""The part of `enginesmith verify` that talks to a server."""

import argparse
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.cli.choosing import API_KEY_VARIABLE
from pipeline.cli.running import flag, number
from pipeline.errors import InputError
from pipeline.goldens.expectations import read_expectations
from pipeline.goldens.replay import Replay
from pipeline.manifest import Manifest
from pipeline.reporting.checksums import EXPORTED_TASKS
from pipeline.reporting.rendering import one_line
from pipeline.runtime.runner import BASE
from pipeline.tasks.answers import Answers
from pipeline.tasks.pairing import Pairs, pair_up

if TYPE_CHECKING:
    from pipeline.serving.client import Server

_FLAGS = ("model", "adapter", "api_key", "concurrency", "extra_body", "no_engine")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    server = parser.add_argument_group("against a server that has the OpenAI API")
    flag(server, "url", help="such as http://127.0.0.1:8000/v1")
    flag(server, "model", help="the name to ask for (default: the one that the server lists)")
    flag(server, "adapter", type=int, help="the uid whose goldens it must give; -1 is the base model (default: 0)")
    flag(server, "api_key", help=f"(default: ${API_KEY_VARIABLE})")
    flag(server, "concurrency", type=number(int, 1, 1024), help="clients that ask at once (default: 1)")
    flag(server, "extra_body", type=_json_object, metavar="JSON", help="further fields for every request")
    flag(server, "no_engine", action="store_const", const=True, help="do not load the engine here to judge near-ties")


def connect(arguments: argparse.Namespace, folder: Path, manifest: Manifest) -> "Remote | None":
    """None without --url."""
    if arguments.url is None:
        if given := [name for name in _FLAGS if getattr(arguments, name) is not None]:
            raise InputError(f"--{given[0]} is for a server.", "Give --url, or leave it out.")
        return None
    if not arguments.url.startswith(("http://", "https://")):
        raise InputError(f"--url is {arguments.url!r}.", "Give the whole address, such as http://127.0.0.1:8000/v1")
    from pipeline.serving.client import Server
    from pipeline.serving.replay import served_models

    key = arguments.api_key or os.environ.get(API_KEY_VARIABLE)
    server = Server(arguments.url, key, arguments.extra_body or {}, arguments.concurrency or 1)
    return Remote(
        arguments, folder, manifest, server, served_models(server, manifest, arguments.model, arguments.adapter)
    )


@dataclass(frozen=True)
class Remote:
    arguments: argparse.Namespace
    folder: Path
    manifest: Manifest
    server: "Server"
    models: dict[int, str]  # by the uid of the adapter

    def replay(self, goldens: Path) -> Replay:
        from pipeline.serving.verifying import verify_server

        arguments = self.arguments
        bare = {"fill": arguments.pad_id, "max_new_tokens": arguments.max_new_tokens}
        expectations = read_expectations(goldens, self.manifest.end_ids, **bare)
        tolerance = None if arguments.exact else arguments.tolerance
        replay, speed = verify_server(
            self.server,
            self.models,
            self.folder,
            self.manifest,
            expectations,
            tolerance,
            with_engine=not arguments.no_engine,
        )
        for uid, model in self.models.items():
            print(
                f"{model!r} is held to the greedy goldens of {'the base model' if uid == BASE else f'adapter {uid}'}."
            )
        print(
            "Rule: every answer must be equal."
            if tolerance is None
            else f"Rule: near-ties within {tolerance:g} logits pass."
        )
        print(f"{speed.requests} requests, {speed.concurrency} at once: {speed.tokens_per_s:.1f} tokens/s in all.")
        print(f"Time to first token: median {speed.first_token_ms:.0f} ms, most {speed.slowest_first_token_ms:.0f} ms.")
        return replay

    def run_tasks(self, reference: Answers) -> dict[str, Pairs]:
        """Of the reference, only the samples that the server could answer count."""
        from pipeline.serving.verifying import answer_on_server

        def note(what: str, why: str) -> None:
            print(f"Not run: {one_line(what)}, since {why}.")

        answers = answer_on_server(self.server, self.models, self.folder / EXPORTED_TASKS, self.manifest, note)
        answered = {name: {answer.sample for answer in given} for name, given in answers.items() if given}
        asked = {name: [one for one in reference.get(name, ()) if one.sample in own] for name, own in answered.items()}
        return pair_up(asked, {name: answers[name] for name in answered})


def _json_object(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text).items())
    except (ValueError, AttributeError) as error:
        raise argparse.ArgumentTypeError("this is no JSON object") from error
