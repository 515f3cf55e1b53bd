"""The calibration and evaluation text as token rows. Where these stay the same, nothing after them is repeated."""

from pathlib import Path

import numpy as np

from pipeline.specs import Corpus, TokenizerSettings, TokenizeSpec
from pipeline.text.corpus import read_documents
from pipeline.text.tokenizer_import import configured_tokenizer
from pipeline.text.tokenizing import pack_windows
from pipeline.workspace import CALIBRATION_TOKENS, EVALUATION_TOKENS, MODEL, Workspace


def run(spec: TokenizeSpec, workspace: Workspace) -> None:
    calibration = _windows(spec.calibration, workspace.path(MODEL), spec.tokenizer, "quantize.calib")
    reader = workspace.first_adapter() if spec.adapter_tokenizer else workspace.path(MODEL)
    evaluation = _windows(spec.evaluation, reader, spec.tokenizer, "evaluate")
    for path, windows in (
        (workspace.path(CALIBRATION_TOKENS), calibration),
        (workspace.path(EVALUATION_TOKENS), evaluation),
    ):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # it may be a link into DVC's cache
        np.save(path, np.array(windows, np.int32))


def _windows(corpus: Corpus | None, folder: Path, settings: TokenizerSettings, key: str) -> list[list[int]]:
    if corpus is None:
        return []
    return pack_windows(read_documents(corpus), configured_tokenizer(folder, settings), corpus.settings, key)
