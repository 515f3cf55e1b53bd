"""Writes the OpenVINO IR."""

from typing import Any

import openvino as ov

from pipeline.checkpoints.reader import Checkpoint
from pipeline.engines.jobs import BuildJob, load_adapters
from pipeline.engines.openvino.engine import MODEL_FILE, Options
from pipeline.engines.openvino.graph import DecoderGraph
from pipeline.engines.openvino.writer import Writer


def build(job: BuildJob[Options]) -> dict[str, Any]:
    adapters = load_adapters(job.output, job.info.model, job.adapters)
    writer = Writer(Checkpoint(job.checkpoint), adapters, strict=job.options.strict)
    ov.save_model(DecoderGraph(writer).model(), job.output / MODEL_FILE, compress_to_fp16=False)
    return {"tensor_types": dict(writer.tensor_types), "properties": job.options.properties()}
