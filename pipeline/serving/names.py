"""What `serve` calls a model and its adapters."""

from pipeline.manifest import Manifest
from pipeline.runtime.runner import BASE


def served_names(manifest: Manifest) -> dict[str, int]:
    """The uid of each name. Adapters come first, since a client that asks for a list tends to take its first."""
    base = _short(manifest.origin.source)
    names: dict[str, int] = {}
    for uid, adapter in enumerate(manifest.adapters):
        name = _short(adapter.source)
        names[f"{name}-{uid}" if name in (base, *names) else name] = uid
    return names | {base: BASE}


def _short(source: str) -> str:
    return source.rpartition("/")[2]
