"""The original model's pass over the evaluation text, made once for every quantization and engine."""

import numpy as np

from pipeline.evaluation.reference import record_text
from pipeline.files import write_json
from pipeline.specs import RecordSpec
from pipeline.stages.original import open_original
from pipeline.workspace import ASSISTANT_MASK, EVALUATION_TOKENS, RECORDING, Workspace, output


def run(spec: RecordSpec, workspace: Workspace) -> None:
    with output(workspace.path(RECORDING)) as folder:
        write_json(folder / "reference.json", {"enabled": spec.original is not None})
        if spec.original:
            windows = np.load(workspace.path(EVALUATION_TOKENS))
            assistant = np.load(workspace.path(ASSISTANT_MASK))
            record_text(open_original(workspace, spec.original), windows, folder, assistant)
