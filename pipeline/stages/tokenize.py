"""The calibration and evaluation text as token rows. Where these stay the same, nothing after them is repeated."""

from pathlib import Path

import numpy as np

from pipeline.console import log
from pipeline.files import write_json
from pipeline.specs import TokenizeSpec
from pipeline.text.calibration import overlap_warnings, size_warnings
from pipeline.text.corpus import read_documents
from pipeline.text.roles import Role
from pipeline.text.tokenizer_import import configured_tokenizer
from pipeline.text.tokenizing import Windows, pack_windows
from pipeline.workspace import ASSISTANT_MASK, CALIBRATION_TOKENS, EVALUATION_TOKENS, MODEL, TEXT_WARNINGS, Workspace


def run(spec: TokenizeSpec, workspace: Workspace) -> None:
    calibration = evaluation = Windows(ids=np.empty(0, np.int32), roles=np.empty(0, np.int8))
    warnings: list[str] = []
    if spec.calibration:
        assert spec.demand is not None
        tokenizer = configured_tokenizer(workspace.path(MODEL), spec.tokenizer)
        asked = spec.calibration.settings
        documents = read_documents(spec.calibration)
        calibration = pack_windows(documents, tokenizer, asked, "quantize.calib", takes_fewer=spec.demand.takes_fewer)
        warnings += size_warnings(calibration.ids.shape, asked.size, spec.demand.tokens)
    if spec.evaluation:
        folder = workspace.first_adapter() if spec.adapter_tokenizer else workspace.path(MODEL)
        reader = configured_tokenizer(folder, spec.tokenizer)
        evaluation = pack_windows(read_documents(spec.evaluation), reader, spec.evaluation.settings, "evaluate")
    if spec.calibration and spec.evaluation:
        content = evaluation.content
        if spec.adapter_tokenizer:  # which may split the same text otherwise
            content = tokenizer.encode(reader.decode(content, special_tokens=True), special_tokens=False)
        warnings += overlap_warnings(calibration.content, content)
    for warning in warnings:
        log.warning("%s", warning)
    _save(workspace.path(CALIBRATION_TOKENS), calibration.ids)
    _save(workspace.path(EVALUATION_TOKENS), evaluation.ids)
    _save(workspace.path(ASSISTANT_MASK), evaluation.roles == Role.ASSISTANT)
    write_json(workspace.path(TEXT_WARNINGS), warnings)


def _save(path: Path, array: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # it may be a link into DVC's cache
    np.save(path, array)
