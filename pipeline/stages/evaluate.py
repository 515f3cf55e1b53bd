"""Measures the build: its text, its weights, its fidelity to the original and its generation."""

import shutil
from collections.abc import Iterator
from typing import Any

from pipeline import workspace
from pipeline.checkpoints.reader import Checkpoint
from pipeline.console import working
from pipeline.engines.opening import open_engine
from pipeline.engines.registry import engine_module
from pipeline.evaluation import text
from pipeline.evaluation.findings import NotRun, Result
from pipeline.evaluation.quality import Fidelity, measure_quality
from pipeline.files import read_json, write_json
from pipeline.goldens import conversation as dialogue
from pipeline.goldens.arrays import Batch, read_batches
from pipeline.manifest import Manifest, read_manifest
from pipeline.models.loading import load_model, merge_adapters
from pipeline.specs import EvaluateSpec
from pipeline.text.source_tokenizer import source_end_ids, source_tokenizer
from pipeline.text.tokenizer import Tokenizer
from pipeline.workspace import CHECKPOINT, ENGINE, KL_PLOT, LAYER_PLOT, MODEL, QUALITY, REFERENCE, WORK

_SCRATCH = WORK / "simulation"


def run() -> None:
    spec = workspace.read_spec("evaluate", EvaluateSpec)
    manifest = read_manifest(ENGINE)
    tokenizer = Tokenizer.read(ENGINE)
    golden = workspace.golden_folder()
    batches = read_batches(golden)
    fidelity = _fidelity(spec, manifest) if read_json(REFERENCE / "reference.json")["enabled"] else None
    try:
        quality = measure_quality(lambda: open_engine(ENGINE), tokenizer, batches, fidelity)
    finally:
        shutil.rmtree(_SCRATCH, ignore_errors=True)
    with working("Checking the tokenizer"):
        quality.results += _check_text(spec, manifest, tokenizer, batches, quality.end_ids)
    if (talk := golden / dialogue.FOLDER / dialogue.SUMMARY).exists():
        quality.metrics["conversation"] = read_json(talk)["metrics"]
    write_json(KL_PLOT, quality.kl_plot)
    write_json(LAYER_PLOT, quality.layer_plot)
    write_json(QUALITY, quality.plain())


def _fidelity(spec: EvaluateSpec, manifest: Manifest) -> Fidelity:
    def load_original(dtype: str, device: str) -> Any:
        model = load_model(MODEL, dtype, device, trust_remote_code=spec.tokenizer.trust_remote_code)
        return merge_adapters(model, workspace.adapter_folders("merged"))

    requantized = None
    if spec.requantized:
        own = engine_module(manifest.engine, "read_back").OwnWeights(CHECKPOINT, ENGINE)
        requantized = (own, own.allowances)
    longest = max(manifest.limits.max_input_len, manifest.limits.max_seq_len - 1)
    return Fidelity(
        reference=REFERENCE,
        load_original=load_original,
        checkpoint=Checkpoint(CHECKPOINT) if spec.simulate else None,
        requantized=requantized,
        adapters=workspace.adapter_folders("runtime"),
        far_length=longest if spec.far_length is None else min(spec.far_length, longest),
        dtype=spec.dtype,
        device=spec.device,
        scratch=_SCRATCH,
    )


def _check_text(
    spec: EvaluateSpec, manifest: Manifest, tokenizer: Tokenizer, batches: list[Batch], end_ids: tuple[int, ...]
) -> Iterator[Result]:
    source = source_tokenizer(MODEL, spec.tokenizer)
    yield text.check_end_ids(end_ids, source_end_ids(MODEL, source, spec.tokenizer.end_tokens))
    if spec.adapter_tokenizer:
        adapters = workspace.adapter_folders("merged") + workspace.adapter_folders("runtime")
        source = source_tokenizer(adapters[0], spec.tokenizer)
    yield from text.check_text(tokenizer, source, batches)
    if spec.reads_back:
        with engine_module(manifest.engine, "read_back").embedded_text(ENGINE) as embedded:
            if embedded:
                yield text.check_embedded(embedded, source, end_ids)
            else:
                yield NotRun(name="text.embedded", reason="the engine's file has no vocabulary for other programs")
