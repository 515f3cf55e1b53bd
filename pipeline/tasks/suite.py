"""Writes a folder of tasks, and puts its tasks to a model. `layout.py` says what it holds."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from pipeline.console import log
from pipeline.errors import InputError, NoLogitsError
from pipeline.files import folder_files, read_json, write_json, write_text
from pipeline.runtime.runner import BASE, Runner
from pipeline.sources.locations import locate
from pipeline.specs import TaskSource, TaskSuite
from pipeline.tasks.answers import Answers, drawn
from pipeline.tasks.candidate import Candidate, RunnerCandidate
from pipeline.tasks.harness_yaml import YAML_FILE
from pipeline.tasks.layout import SUITE, require_harness
from pipeline.tasks.own import OnUnscored, answer_records
from pipeline.tasks.records import read_records
from pipeline.text.tokenizer import Tokenizer


def write_suite(suite: TaskSuite, folder: Path) -> None:
    for number, source in enumerate(suite.sources):
        copy = _copy(folder, number)
        for name, (path, _) in source.files.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(locate(path), copy / name)
        if source.yaml:
            write_text(copy / YAML_FILE, source.yaml)
    # An export says nothing of where its files came from.
    sources = [replace(source, yaml=None, files={}) for source in suite.sources]
    write_json(folder / SUITE, replace(suite, sources=tuple(sources)).plain())


def answer_suite(folder: Path, runner: Runner, tokenizer: Tokenizer) -> Answers:
    """Under each run-time adapter, or else the base model."""
    positions = read_suite(folder).positions
    uids = range(runner.adapters) or [BASE]
    return answer_with(folder, {uid: RunnerCandidate.of(runner, tokenizer, uid, positions) for uid in uids})


def answer_with(folder: Path, candidates: Mapping[int, Candidate], on_unscored: OnUnscored | None = None) -> Answers:
    """`candidates` are by the uid of their adapter. Tasks keep their own names under the first."""
    suite = read_suite(folder)
    answers: Answers = {}
    for adapter, candidate in candidates.items():
        for number, source in enumerate(suite.sources):
            for task, given in _answer(source, _copy(folder, number), suite, candidate, on_unscored).items():
                name = task if adapter < 1 else f"{task}/lora-{adapter}"
                if name in answers:
                    raise InputError(f"tasks.sources has {name} twice.", "Remove it, or the group that holds it.")
                answers[name] = given
    return answers


def read_suite(folder: Path) -> TaskSuite:
    return TaskSuite.parse(read_json(folder / SUITE))


def _answer(
    source: TaskSource, copy: Path, suite: TaskSuite, candidate: Candidate, on_unscored: OnUnscored | None
) -> Answers:
    log.info("Task %s", source.name)
    if source.kind != "file":
        require_harness(source.name)
        from pipeline.tasks.harness import answer_harness

        try:
            return answer_harness(source, copy, suite, candidate)
        except NoLogitsError as error:
            if not on_unscored:
                raise
            on_unscored(source.name, error.problem)
            return {}
    records = [record for name, file in folder_files(copy).items() for record in read_records(file, Path(name))]
    chosen = [records[index] for index in drawn(len(records), suite.limit)]
    return {source.name: answer_records(chosen, candidate, suite.max_new_tokens, source.name, on_unscored)}


def _copy(folder: Path, number: int) -> Path:
    return folder / "sources" / str(number)
