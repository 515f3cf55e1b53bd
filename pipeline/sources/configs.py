"""A model's config.json, with what some publishers keep elsewhere put in its usual place."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from pipeline.files import read_object

QUANTIZER_FILE = "hf_quant_config.json"  # older exports of ModelOpt say nowhere else that they are quantized
TOKEN_KEYS = ("bos_token_id", "eos_token_id")


def model_config(names: Collection[str], read: Callable[[str], Any]) -> dict[str, Any]:
    """`read` gives the JSON in one of the repository's files, `names`."""
    config = read("config.json")
    if QUANTIZER_FILE in names and not config.get("quantization_config"):
        config = config | {"quantization_config": read(QUANTIZER_FILE).get("quantization")}
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    return config | {key: text[key] for key in TOKEN_KEYS if key in text and config.get(key) is None}


def local_config(folder: Path) -> dict[str, Any]:
    return model_config([path.name for path in folder.glob(QUANTIZER_FILE)], lambda name: read_object(folder / name))
