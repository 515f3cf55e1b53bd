"""Makes a checkpoint outside a project, where `calibrate` and `quantize` are not cached apart."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pipeline.budget import Budget
from pipeline.quantization import export
from pipeline.quantization.finishing import finish_checkpoint
from pipeline.quantization.job import CalibrateJob
from pipeline.text.tokenizer import Tokenizer


def make_checkpoint(
    job: CalibrateJob,
    tokenizer: Tokenizer,
    end_ids: tuple[int, ...],
    calibrate: Callable[[CalibrateJob], None] = export.calibrate,
    budget: Budget | None = None,
) -> None:
    """The recipe of `job` may have a head."""
    with tempfile.TemporaryDirectory(dir=job.output.parent) as scratch:
        calibrate(replace(job, output=Path(scratch), recipe=job.recipe.without_head()))
        finish_checkpoint(
            Path(scratch),
            job.output,
            model=job.model,
            merged_adapters=job.merged_adapters,
            recipe=job.recipe,
            tokenizer=tokenizer,
            end_ids=end_ids,
            budget=budget,
        )
