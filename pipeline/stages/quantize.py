"""The checkpoint: the calibrated blocks, the rounded head, the tokenizer and the end tokens."""

from pipeline.quantization.finishing import finish_checkpoint
from pipeline.specs import QuantizeSpec
from pipeline.text.tokenizer_import import configured_end_ids, configured_tokenizer
from pipeline.workspace import CALIBRATED, CHECKPOINT, MODEL, adapter_folders, output


def run(spec: QuantizeSpec) -> None:
    tokenizer = configured_tokenizer(MODEL, spec.tokenizer)
    with output(CHECKPOINT) as folder:
        finish_checkpoint(
            CALIBRATED,
            folder,
            model=MODEL,
            merged_adapters=adapter_folders("merged"),
            recipe=spec.recipe,
            tokenizer=tokenizer,
            end_ids=configured_end_ids(MODEL, tokenizer, spec.tokenizer),
        )
