"""The recording of the original model, and its own answers to the golden prompts."""

from pathlib import Path

from pipeline.evaluation.reference import record_answers
from pipeline.files import link_files
from pipeline.specs import ReferenceSpec, ReferenceWork
from pipeline.stages.original import open_original
from pipeline.stages.original_text import original_tokenizer
from pipeline.text.prompts import read_prompts
from pipeline.workspace import RECORDING, REFERENCE, Workspace, output


def run(spec: ReferenceSpec, workspace: Workspace) -> None:
    with output(workspace.path(REFERENCE)) as folder:
        link_files(workspace.path(RECORDING), folder)
        if spec.work:
            _answer(workspace, spec.work, folder)


def _answer(workspace: Workspace, work: ReferenceWork, folder: Path) -> None:
    tokenizer, ends = original_tokenizer(workspace, work.tokenizer, of_adapter=work.adapter_tokenizer)
    prompts = read_prompts(work.golden.prompts, ends[0])
    record_answers(open_original(workspace, work.original, ends), tokenizer, prompts, work.golden, folder)
