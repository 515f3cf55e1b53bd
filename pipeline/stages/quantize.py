"""Calibration and export, in the layout that the engine reads."""

import os

from pipeline.engines.registry import engine_module
from pipeline.quantization.export import QuantizeJob, export_checkpoint
from pipeline.specs import QuantizeSpec
from pipeline.text.corpus import read_documents
from pipeline.text.tokenizer_import import configured_tokenizer, end_ids
from pipeline.text.tokenizing import pack_windows
from pipeline.workspace import CHECKPOINT, MODEL, adapter_folders, output, read_spec


def run() -> None:
    # ModelOpt wraps a function that we never call in torch.compile, and so would import all of Inductor.
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    spec = read_spec("quantize", QuantizeSpec)
    tokenizer, calib, layout = configured_tokenizer(MODEL, spec.tokenizer), spec.calib, spec.requirements.layout
    export = export_checkpoint if layout == "huggingface" else engine_module(layout, "checkpoint").export_checkpoint
    with output(CHECKPOINT) as folder:
        job = QuantizeJob(
            model=MODEL,
            output=folder,
            recipe=spec.recipe,
            tokenizer=tokenizer,
            end_ids=end_ids(MODEL, tokenizer, spec.tokenizer.end_tokens),
            windows=pack_windows(read_documents(calib), tokenizer, calib.settings, "quantize.calib") if calib else (),
            merged_adapters=adapter_folders("merged"),
            requirements=spec.requirements,
            device=spec.device,
            trust_remote_code=spec.tokenizer.trust_remote_code,
        )
        export(job)
