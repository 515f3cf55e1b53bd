"""What a model answered to each sample of a task, and how those samples are drawn."""

import random
from pathlib import Path

from pipeline.files import read_json, write_json
from pipeline.records import Record


class Answer(Record):
    sample: str  # its line in a task file, or its number in the harness
    digest: str  # of all that the sample asks
    prompt: str
    expected: str
    text: str
    score: float  # 1 is right and 0 is wrong; a few of the harness's metrics lie between


Answers = dict[str, list[Answer]]  # by task


def drawn(count: int, limit: int | None) -> list[int]:
    """Which of `count` samples to run, in order. A larger limit keeps all those of a smaller one."""
    return sorted(random.Random(0).sample(range(count), count)[:limit])


def write_answers(path: Path, answers: Answers) -> None:
    """As a list, since the tasks' order counts."""
    write_json(path, [{"task": name, "answers": [one.plain() for one in given]} for name, given in answers.items()])


def read_answers(path: Path) -> Answers:
    """Empty if there is no such file."""
    tasks = read_json(path) if path.exists() else []
    return {task["task"]: [Answer(**one) for one in task["answers"]] for task in tasks}
