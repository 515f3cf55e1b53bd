"""A config.json that transformers 4 reads as version 5 does."""

from typing import Any


def portable_config(config: dict[str, Any]) -> dict[str, Any]:
    """Add the spellings of transformers 4, which ignores `rope_parameters` and would silently use a base of 10000."""
    config = {key: value for key, value in config.items() if key not in ("_name_or_path", "auto_map")}
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" in rope:
        config["rope_theta"] = rope.pop("rope_theta")
        if "partial_rotary_factor" in rope:
            config["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
        kind = rope.get("rope_type", "default")
        if kind == "longrope" and "original_max_position_embeddings" in config:
            # Version 4 reads that length from the top level, and some of its classes refuse any key that it derives.
            derived = ("rope_type", "original_max_position_embeddings")
            rope = {key: value for key, value in rope.items() if key not in derived} | {"type": kind}
        if kind != "default":
            config["rope_scaling"] = rope
    return config | {"torch_dtype": config.get("dtype")}
