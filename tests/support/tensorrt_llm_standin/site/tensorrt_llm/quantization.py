import json
import os
from enum import StrEnum
from pathlib import Path

from transformers import AutoTokenizer

from tensorrt_llm import Mapping
from tensorrt_llm._standin import checked, load_source, require, round_weights, save_rank, step

QuantAlgo = StrEnum("QuantAlgo", {name: name for name in ("W8A16", "W4A16", "W4A16_AWQ", "W4A8_AWQ", "FP8", "NVFP4")})
_UNCALIBRATED = {"full_prec": None, "int8_wo": "W8A16", "int4_wo": "W4A16"}
_CALIBRATED = {
    "fp8": "FP8",
    "int8_sq": "W8A8_SQ_PER_CHANNEL",
    "int4_awq": "W4A16_AWQ",
    "w4a8_awq": "W4A8_AWQ",
    "nvfp4": "NVFP4",
}


def quantize_and_export(**given):
    checked("quantize_and_export", given)
    algorithm, cache = (_UNCALIBRATED | _CALIBRATED)[given["qformat"]], given["kv_cache_dtype"]
    require(cache in (None, "fp8", "int8") and given["awq_block_size"] in (64, 128), "no kernel takes this")
    model = load_source(given["model_dir"])
    # tests/integration/defs/examples/test_phi.py hides all GPUs but one for this reason.
    spread = given.get("device_map", "auto") == "auto" and int(os.environ.get("STANDIN_GPUS", 2)) > 1
    require(not (spread and model.config.model_type == "phi3"), "ModelOpt can't convert Phi-3 on multi GPUs")
    tokenizer = AutoTokenizer.from_pretrained(given["model_dir"], trust_remote_code=False)
    require(tokenizer.pad_token or tokenizer.eos_token, "Pad token cannot be set")
    if given["qformat"] in _CALIBRATED or cache:
        lines = Path(given["calib_dataset"], "train.jsonl").read_text().splitlines()[: given["calib_size"]]
        texts = [json.loads(line)["text"] for line in lines]
        rows = tokenizer(texts, padding=True, truncation=True, max_length=given["calib_max_seq_length"])["input_ids"]
        step("calibrate", {"rows": rows})
    round_weights(model, algorithm)
    sizes = {
        "world_size": given["tp_size"] * given["pp_size"],
        "tp_size": given["tp_size"],
        "pp_size": given["pp_size"],
    }
    # modelopt/torch/quantization/conversion.py passes over a module that it does not know, and says nothing.
    overlooked = os.environ.get("STANDIN_OVERLOOKS", "nothing")
    quantization = {
        "quant_algo": None if overlooked == "everything" else algorithm,
        "kv_cache_quant_algo": cache.upper() if cache and overlooked != "attention" else None,
        "group_size": 128 if overlooked == "group_size" else given["awq_block_size"],
    }

    def scaled(name):
        return given["qformat"] in _CALIBRATED and overlooked not in name

    for rank in range(sizes["world_size"]):
        mapping = Mapping(rank=rank, **sizes)
        save_rank(model, given["output_dir"], given["dtype"], mapping, quantization, rank == 0, scaled)
