"""The engine's answers to the tasks, beside the original's."""

from pathlib import Path
from typing import Any

from pipeline.files import link_files, write_json
from pipeline.specs import TasksSpec
from pipeline.tasks.answers import write_answers
from pipeline.tasks.layout import ENGINE_ANSWERS
from pipeline.tasks.pairing import read_pairs
from pipeline.workspace import ENGINE, TASK_REFERENCE, TASK_SCORES, TASKS, Workspace, output


def run(spec: TasksSpec, workspace: Workspace) -> None:
    with output(workspace.path(TASKS)) as folder:
        link_files(workspace.path(TASK_REFERENCE), folder)
        if spec.any_tasks:
            _answer(workspace.path(ENGINE), folder, spec.run_time)
        scores = {name: pairs.score.plain() for name, pairs in read_pairs(folder).items()}
    write_json(workspace.path(TASK_SCORES), scores)


def _answer(engine: Path, folder: Path, run_time: dict[str, Any]) -> None:
    """A run without tasks imports none of this."""
    from pipeline.engines.opening import open_engine
    from pipeline.tasks.suite import answer_suite
    from pipeline.text.tokenizer import Tokenizer

    with open_engine(engine, run_time=run_time) as runner:
        write_answers(folder / ENGINE_ANSWERS, answer_suite(folder, runner, Tokenizer.read(engine)))
