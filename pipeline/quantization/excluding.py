"""`quantize.exclude`."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from pipeline.errors import ConfigError
from pipeline.models.decoder import Model


def excluded_modules(patterns: Sequence[str], linears: Sequence[str], model: Model) -> list[str]:
    """The layers that `quantize.exclude` spares, with their siblings.

    Engines run q, k and v as one product, and so all experts of a layer.
    """
    spared: set[str] = set()
    for pattern in patterns:
        matches = {name for name in linears if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")}
        if not matches:
            raise ConfigError(
                f"quantize.exclude: {pattern!r} matches no linear layer.",
                f"Names look like {linears[0]}, and * is a wildcard. For the output head, set quantize.head=none.",
            )
        spared |= matches
    for block in model.blocks:
        groups = [siblings.quantized for siblings in block.siblings]
        if block.experts:
            groups.append([expert.down.module for expert in block.experts.routed])
        for group in groups:
            if spared.intersection(group):
                spared.update(group)
    return sorted(spared)
