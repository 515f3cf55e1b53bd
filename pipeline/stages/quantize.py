"""The checkpoint: the calibrated blocks, the rounded head, the tokenizer and the end tokens."""

from pipeline.quantization.finishing import finish_checkpoint
from pipeline.specs import QuantizeSpec
from pipeline.text.tokenizer_import import configured_end_ids, configured_tokenizer
from pipeline.workspace import CALIBRATED, CHECKPOINT, MODEL, Workspace, output


def run(spec: QuantizeSpec, workspace: Workspace) -> None:
    tokenizer = configured_tokenizer(workspace.path(MODEL), spec.tokenizer)
    with output(workspace.path(CHECKPOINT)) as folder:
        finish_checkpoint(
            workspace.path(CALIBRATED),
            folder,
            model=workspace.path(MODEL),
            merged_adapters=workspace.adapter_folders("merged"),
            recipe=spec.recipe,
            tokenizer=tokenizer,
            end_ids=configured_end_ids(workspace.path(MODEL), tokenizer, spec.tokenizer),
            budget=spec.budget,
        )
