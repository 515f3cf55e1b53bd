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
    writer = Writer(Checkpoint(job.checkpoint), adapters, job.output, strict=job.options.strict)
    model = DecoderGraph(writer).model()
    # Other programs then run it as it was judged. The file has no place for INFERENCE_PRECISION_HINT.
    for name in ("KV_CACHE_PRECISION", "DYNAMIC_QUANTIZATION_GROUP_SIZE"):
        model.set_rt_info(job.options.properties()[name], ["runtime_options", name])
    ov.save_model(model, job.output / MODEL_FILE, compress_to_fp16=False)
    return {"tensor_types": dict(writer.tensor_types), "properties": job.options.properties()}
