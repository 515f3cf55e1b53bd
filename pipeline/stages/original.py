"""The workspace's original model under transformers, for the stages that run it."""

from dataclasses import replace

from pipeline.console import working
from pipeline.models.adapting import attach_adapters, merge_adapters
from pipeline.models.loading import load_model
from pipeline.runtime.original import OriginalRunner
from pipeline.specs import Original
from pipeline.workspace import MODEL, Workspace

_BATCH = 4  # decoding reads every weight for each step, so a few prompts at once cost little more than one


def open_original(workspace: Workspace, original: Original, end_ids: tuple[int, ...] = ()) -> OriginalRunner:
    with working("Loading the original model"):
        folder = workspace.path(MODEL)
        model = load_model(folder, original.dtype, original.device, trust_remote_code=original.trust_remote_code)
        model = merge_adapters(model, workspace.adapter_folders("merged"))
        runner = OriginalRunner(attach_adapters(model, workspace.adapter_folders("runtime")), end_ids)
    runner.limits = replace(runner.limits, max_batch_size=_BATCH)
    return runner
