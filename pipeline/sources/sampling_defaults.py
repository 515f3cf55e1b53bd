"""How a model's makers want it sampled. Servers go by this; goldens and the gate never do."""

from pathlib import Path
from typing import Any

from pipeline.files import read_object

GENERATION_CONFIG = "generation_config.json"
_RANGES = {
    "temperature": (0, 100),
    "top_k": (0, 1e9),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
}


def sampling_defaults(folder: Path) -> dict[str, float]:
    """Of a model or an engine folder, by transformers' names. A value that makes no sense is left out."""
    path = folder / GENERATION_CONFIG
    config = read_object(path) if path.exists() else {}
    if config.get("do_sample") is False:
        config = {"repetition_penalty": config.get("repetition_penalty")}
    elif config.get("do_sample"):
        config = {"temperature": 1.0} | config
    numbers = {key: value for key, value in config.items() if key in _RANGES and type(value) in (int, float)}
    return {key: value for key, value in numbers.items() if _RANGES[key][0] <= value <= _RANGES[key][1]}


def generation_config(end_ids: tuple[int, ...], defaults: dict[str, float]) -> dict[str, Any]:
    config: dict[str, Any] = {"eos_token_id": list(end_ids)}
    config |= {key: int(value) if key == "top_k" else float(value) for key, value in defaults.items()}
    return config | ({"do_sample": True} if defaults.get("temperature") else {})
