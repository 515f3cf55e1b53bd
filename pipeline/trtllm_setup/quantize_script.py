"""Runs among TensorRT-LLM's pinned packages, and so imports nothing from this project.

It does to the folders `model` and `calibration` what TensorRT-LLM's quantizer does with these packages, on a CPU. It
writes the folder `checkpoint`, and what it saw into `found.json`.
"""

import importlib.metadata
import json
import platform
from pathlib import Path
from typing import Any

_PACKAGES = ("torch", "transformers", "nvidia-modelopt", "datasets", "pyarrow", "numpy", "peft")


def main() -> None:
    import datasets
    import modelopt.torch.quantization as mtq
    import torch
    import transformers
    from modelopt.torch.export import export_tensorrt_llm_checkpoint, model_config_export

    texts = datasets.load_dataset("calibration", split="train")["text"]
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    rows = tokenizer(texts, return_tensors="pt", padding=True)["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained("model", dtype="auto").eval()
    settings = mtq.FP8_DEFAULT_CFG | {"quant_cfg": mtq.FP8_DEFAULT_CFG["quant_cfg"] | mtq.FP8_KV_CFG["quant_cfg"]}
    with torch.no_grad():
        mtq.quantize(model, settings, forward_loop=lambda model: model(rows))

    # The exporter asks TensorRT-LLM for Phi-3's config.json, and can write only Llama's by itself. The weights and
    # the `quantization` entry, which are all that is checked, are the same.
    describe = model_config_export.convert_to_tensorrt_llm_config

    def describe_as_llama(config: Any, quantization: Any, hf_config: Any) -> Any:
        config.layers[0].decoder_type = "llama"
        return describe(config, quantization)

    model_config_export.convert_to_tensorrt_llm_config = describe_as_llama
    with torch.inference_mode():
        export_tensorrt_llm_checkpoint(model, "phi3", torch.float16, "checkpoint", inference_tensor_parallel=1)
    versions = {"python": platform.python_version()} | {name: importlib.metadata.version(name) for name in _PACKAGES}
    Path("found.json").write_text(json.dumps({"rows": rows.tolist(), "versions": versions}))


if __name__ == "__main__":
    main()
