"""The recording of the original model, and its own answers to the golden prompts."""

from dataclasses import replace
from pathlib import Path

from pipeline.evaluation.reference import record_answers
from pipeline.files import link_files
from pipeline.sources.locations import locate
from pipeline.specs import ReferenceSpec, ReferenceWork
from pipeline.stages.original import open_original
from pipeline.text.prompts import read_prompts
from pipeline.text.tokenizer_import import configured_tokenizer, end_ids
from pipeline.workspace import MODEL, RECORDING, REFERENCE, first_adapter, output

_BATCH = 4  # decoding reads every weight for each step, so a few prompts at once cost little more than one


def run(spec: ReferenceSpec) -> None:
    with output(REFERENCE) as folder:
        link_files(RECORDING, folder)
        if spec.work:
            _answer(spec.work, folder)


def _answer(work: ReferenceWork, folder: Path) -> None:
    tokenizer = configured_tokenizer(MODEL, work.tokenizer)
    ends = end_ids(MODEL, tokenizer, work.tokenizer.end_tokens)
    if work.adapter_tokenizer:
        tokenizer = configured_tokenizer(first_adapter(), work.tokenizer)
    prompts = read_prompts(locate(work.golden.prompts), ends[0])
    runner = open_original(work.original, ends)
    runner.limits = replace(runner.limits, max_batch_size=_BATCH)
    record_answers(runner, tokenizer, prompts, work.golden, folder)
