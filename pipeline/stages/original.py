"""The workspace's original model under transformers, for the stages that run it."""

from dataclasses import replace

from pipeline.batch_sizes import ANSWERED_PROMPTS
from pipeline.files import read_json
from pipeline.memory import allowed_bytes
from pipeline.models.layered_original import LayeredOriginal
from pipeline.models.room import Room
from pipeline.runtime.original import LayeredRunner
from pipeline.specs import Original
from pipeline.workspace import MODEL, RESOURCES, Workspace


def open_original(workspace: Workspace, original: Original, end_ids: tuple[int, ...] = ()) -> LayeredRunner:
    model = LayeredOriginal(
        workspace.path(MODEL),
        original.dtype,
        original.device,
        merged=workspace.adapter_folders("merged"),
        attached=workspace.adapter_folders("runtime"),
        trust_remote_code=original.trust_remote_code,
    )
    model.room = Room(original.device, allowed_bytes(read_json(workspace.path(RESOURCES))["max_memory_gb"]))
    runner = LayeredRunner(model, end_ids)
    runner.limits = replace(runner.limits, max_batch_size=ANSWERED_PROMPTS)
    return runner
