"""A copy of the tasks, and the original model's answers to them. All variants of a model share these."""

from pathlib import Path

from pipeline.files import write_json
from pipeline.specs import TaskReferenceSpec, TaskWork
from pipeline.tasks.layout import INDEX, ORIGINAL_ANSWERS
from pipeline.workspace import TASK_REFERENCE, Workspace, output


def run(spec: TaskReferenceSpec, workspace: Workspace) -> None:
    with output(workspace.path(TASK_REFERENCE)) as folder:
        write_json(folder / INDEX, {"count": len(spec.work.suite.sources) if spec.work else 0})
        if spec.work:
            _answer(workspace, spec.work, folder)


def _answer(workspace: Workspace, work: TaskWork, folder: Path) -> None:
    """A run without tasks imports none of this."""
    from pipeline.stages.original import open_original
    from pipeline.stages.original_text import original_tokenizer
    from pipeline.tasks.answers import write_answers
    from pipeline.tasks.suite import answer_suite, write_suite

    write_suite(work.suite, folder)
    if work.original:
        tokenizer, ends = original_tokenizer(workspace, work.tokenizer, of_adapter=work.adapter_tokenizer)
        runner = open_original(workspace, work.original, ends)
        write_answers(folder / ORIGINAL_ANSWERS, answer_suite(folder, runner, tokenizer))
