"""The original model under transformers, recorded once for every quantization and engine."""

from dataclasses import replace
from pathlib import Path

from pipeline.console import working
from pipeline.files import write_json
from pipeline.sources.locations import locate
from pipeline.specs import ReferenceSpec, ReferenceWork
from pipeline.text.corpus import read_documents
from pipeline.text.prompts import read_prompts
from pipeline.text.tokenizer_import import configured_tokenizer, end_ids
from pipeline.text.tokenizing import pack_windows
from pipeline.workspace import MODEL, REFERENCE, adapter_folders, output, read_spec

_BATCH = 4  # decoding reads every weight for each step, so a few prompts at once cost little more than one


def run() -> None:
    work = read_spec("reference", ReferenceSpec).work
    with output(REFERENCE) as folder:
        write_json(folder / "reference.json", {"enabled": work is not None})
        if work:
            _record(work, folder)


def _record(work: ReferenceWork, folder: Path) -> None:
    from pipeline.evaluation.reference import make_reference
    from pipeline.models.loading import attach_adapters, load_model, merge_adapters
    from pipeline.runtime.original import OriginalRunner

    merged, runtime = adapter_folders("merged"), adapter_folders("runtime")
    tokenizer = configured_tokenizer(MODEL, work.tokenizer)
    ends = end_ids(MODEL, tokenizer, work.tokenizer.end_tokens)
    if work.adapter_tokenizer:
        tokenizer = configured_tokenizer((merged + runtime)[0], work.tokenizer)
    windows = pack_windows(read_documents(work.text), tokenizer, work.text.settings, "evaluate")
    prompts = read_prompts(locate(work.golden.prompts), ends[0])
    with working("Loading the original model"):
        model = load_model(MODEL, work.dtype, work.device, trust_remote_code=work.tokenizer.trust_remote_code)
        model = attach_adapters(merge_adapters(model, merged), runtime)
    runner = OriginalRunner(model, ends)
    runner.limits = replace(runner.limits, max_batch_size=_BATCH)
    make_reference(runner, tokenizer, windows, prompts, work.golden, folder)
