"""Nested settings, with one key for each value."""

from collections.abc import Mapping
from typing import Any

Key = tuple[str, ...]


def flatten(params: Mapping[str, Any], prefix: Key = ()) -> dict[Key, Any]:
    flat: dict[Key, Any] = {}
    for name, value in params.items():
        key = (*prefix, name)
        flat |= flatten(value, key) if isinstance(value, dict) and value else {key: value}
    return flat


def dotted(params: Mapping[str, Any]) -> dict[str, Any]:
    return {".".join(map(str, key)): value for key, value in flatten(params).items()}
