"""ModelOpt's unified layout: the tensors of each block, and then one account of how they are all quantized."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from modelopt.torch.export import quant_utils, unified_export_hf

_JOINING_STEPS = ("_prepare_moe_inputs", "requantize_resmooth_fused_llm_layers")
_KV_LAYERS = "kv_cache_quantized_layers"


def pack(model: Any, *, join: bool) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The tensors, and a record for `write_account`. The model is of no use afterwards.

    `join` lets ModelOpt find the modules that read one input, by running the model.
    """
    with torch.no_grad(), ExitStack() as undo:
        for step in () if join else _JOINING_STEPS:
            undo.enter_context(patch.object(unified_export_hf, step, lambda *_: None))
        # What it makes of the modules' formats holds only within this block, so they are taken as they go in.
        summary = quant_utils.process_layer_quant_config
        formats = undo.enter_context(patch.object(quant_utils, summary.__name__, wraps=summary))
        tensors, account = unified_export_hf._export_transformers_checkpoint(model)
    return tensors, {"formats": formats.call_args.args[0], "account": account}


def with_smoothed_integers(record: dict[str, Any], modules: Collection[str], group: int | None) -> dict[str, Any]:
    """A record of `pack` in which these modules are 4-bit integers. Readers know that layout by AWQ's name."""
    formats = {f"{name}.quantization": quant_utils.QUANTIZATION_INT4_AWQ for name in modules}
    groups = {f"{name}.awq_block_size": group for name in modules}
    return record | {"formats": record["formats"] | formats | groups}


def write_account(model: Any, blocks: Sequence[dict[str, Any]], floats: Collection[str], folder: Path) -> None:
    """Write hf_quant_config.json, and add it to config.json. `floats` are the modules outside the blocks."""
    formats = {key: value for block in blocks for key, value in block["formats"].items()}
    formats |= {f"{name}.quantization": quant_utils.QUANTIZATION_NONE for name in floats}
    whole = quant_utils.process_layer_quant_config(formats)
    for own in (block["account"]["quantization"] for block in blocks):
        whole["kv_cache_quant_algo"] = whole["kv_cache_quant_algo"] or own["kv_cache_quant_algo"]
        if _KV_LAYERS in own and not whole["quant_algo"]:
            whole |= own | {_KV_LAYERS: whole.get(_KV_LAYERS, {}) | own[_KV_LAYERS]}
    unified_export_hf._write_hf_export_config(model, blocks[0]["account"] | {"quantization": whole}, folder)
