"""Measures the build: its text, its weights, its fidelity to the original and its generation."""

import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from pipeline.checkpoints.info import CheckpointInfo
from pipeline.checkpoints.reader import Checkpoint
from pipeline.console import working
from pipeline.engines.opening import open_engine, running_manifest
from pipeline.engines.registry import engine, parse_options
from pipeline.evaluation import text
from pipeline.evaluation.findings import Result
from pipeline.evaluation.quality import Fidelity, measure_quality
from pipeline.files import write_json
from pipeline.formats import UNIFIED
from pipeline.goldens.arrays import Batch, read_batches
from pipeline.goldens.conversation import read_conversation
from pipeline.manifest import Manifest
from pipeline.models.layered_original import LayeredOriginal
from pipeline.results import NotRun
from pipeline.specs import EvaluateSpec, Original
from pipeline.text.source_tokenizer import source_end_ids, source_tokenizer
from pipeline.text.tokenizer import Tokenizer
from pipeline.workspace import CHECKPOINT, ENGINE, KL_PLOT, LAYER_PLOT, MODEL, QUALITY, REFERENCE, WORK, Workspace

_SCRATCH = WORK / "simulation"


def run(spec: EvaluateSpec, workspace: Workspace) -> None:
    manifest = running_manifest(workspace.path(ENGINE), spec.run_time)
    tokenizer = Tokenizer.read(workspace.path(ENGINE))
    golden = workspace.golden_folder()
    batches = read_batches(golden)
    fidelity = _fidelity(workspace, spec.original, spec.far_length, manifest) if spec.original else None
    open_runner = partial(open_engine, workspace.path(ENGINE), run_time=spec.run_time)
    ways = engine(manifest.engine).other_ways(parse_options(manifest.options), manifest.model)
    others = {name: partial(open_runner, run_time=spec.run_time | way, verify=False) for name, way in ways.items()}
    try:
        measured = measure_quality(open_runner, tokenizer, batches, fidelity, others)
    finally:
        shutil.rmtree(_SCRATCH, ignore_errors=True)
    with working("Checking the tokenizer"):
        measured.results += _check_text(spec, workspace, manifest, tokenizer, batches, measured.end_ids)
    if conversation := read_conversation(golden):
        measured.note(conversation=conversation["metrics"])
    write_json(workspace.path(KL_PLOT), measured.kl_plot)
    write_json(workspace.path(LAYER_PLOT), measured.layer_plot)
    measured.quality().write(workspace.path(QUALITY))


def _fidelity(workspace: Workspace, original: Original, far_length: int | None, manifest: Manifest) -> Fidelity:
    def load_original(dtype: str, device: str, merged: Sequence[Path], attached: Sequence[Path]) -> LayeredOriginal:
        trusted = original.trust_remote_code
        return LayeredOriginal(
            workspace.path(MODEL), dtype, device, merged=merged, attached=attached, trust_remote_code=trusted
        )

    declared = engine(manifest.engine)
    checkpoint = workspace.path(CHECKPOINT)
    own_format = declared.own_format(manifest.options)
    longest = max(manifest.limits.max_input_len, manifest.limits.max_seq_len - 1)
    return Fidelity(
        reference=workspace.path(REFERENCE),
        load_original=load_original,
        merged_adapters=workspace.adapter_folders("merged"),
        checkpoint=Checkpoint(checkpoint) if CheckpointInfo.read(checkpoint).layout == UNIFIED else None,
        requantized=declared.requantized(checkpoint, workspace.path(ENGINE)) if own_format else None,
        adapters=workspace.adapter_folders("runtime"),
        far_length=longest if far_length is None else min(far_length, longest),
        dtype=original.dtype,
        device=original.device,
        scratch=_SCRATCH,
    )


def _check_text(
    spec: EvaluateSpec,
    workspace: Workspace,
    manifest: Manifest,
    tokenizer: Tokenizer,
    batches: list[Batch],
    end_ids: tuple[int, ...],
) -> Iterator[Result]:
    model = workspace.path(MODEL)
    source = source_tokenizer(model, spec.tokenizer)
    expected_ends = source_end_ids(model, source, spec.tokenizer)
    if spec.adapter_tokenizer:
        source = source_tokenizer(workspace.first_adapter(), spec.tokenizer)
        expected_ends |= source_end_ids(workspace.first_adapter(), source, spec.tokenizer)
    yield text.check_end_ids(end_ids, expected_ends)
    yield from text.check_text(tokenizer, source, batches)
    if opening := engine(manifest.engine).embedded_text(workspace.path(ENGINE)):
        with opening as embedded:
            if embedded:
                yield text.check_embedded(embedded, source, end_ids)
            else:
                yield NotRun(name="text.embedded", reason="the engine's file has no vocabulary for other programs")
