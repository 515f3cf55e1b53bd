"""A folder of tasks, which runs without its project, and what it needs for that."""

from pipeline import machine
from pipeline.errors import UnsupportedError

INDEX = "index.json"  # all that it holds if there are no tasks, since DVC warns of an empty folder
SUITE = "suite.json"  # the settings, and the sources, whose files are copied to sources/<n>/
ORIGINAL_ANSWERS = "original.json"  # absent if the reference is switched off
ENGINE_ANSWERS = "engine.json"
HARNESS = "lm_eval"


def require_harness(task: str) -> None:
    if not machine.version(HARNESS):
        raise UnsupportedError(
            f"{task} needs lm-evaluation-harness, which is not installed.",
            f"Run `{machine.install_command('tasks', 'lm-eval==0.4.13')}`.",
        )
