"""Lays the checkpoint out beside the tokenizer."""

from typing import Any

from pipeline.engines.jobs import BuildJob
from pipeline.engines.none.engine import Options
from pipeline.files import folder_files, link_file


def build(job: BuildJob[Options]) -> dict[str, Any]:
    """The loaders take every safetensors file for weights. These formats have no other: no rounded head, no folds."""
    for name, path in folder_files(job.checkpoint).items():
        if not (job.output / name).exists():
            link_file(path, job.output / name)
    return {}
