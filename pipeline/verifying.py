"""Checks an engine folder against a folder of goldens, on this machine."""

from pathlib import Path

from pipeline.console import log
from pipeline.engines.opening import open_engine, running_manifest
from pipeline.engines.registry import engine, parse_options
from pipeline.goldens.approval import read_approval
from pipeline.goldens.expectations import read_expectations
from pipeline.goldens.replay import TOLERANCE, Replay, replay
from pipeline.text.tokenizer import Tokenizer


def verify_engine(
    folder: Path,
    goldens: Path,
    *,
    exact: bool = False,
    tolerance: float = TOLERANCE,
    fill: int | None = None,
    max_new_tokens: int | None = None,
) -> Replay:
    """Demands equal tokens if the goldens were made on this platform, or if `exact`."""
    manifest = running_manifest(folder)
    approval = read_approval(goldens)
    expectations = read_expectations(goldens, manifest.end_ids, fill=fill, max_new_tokens=max_new_tokens)
    with open_engine(folder) as runner:
        here = engine(manifest.engine).platform(parse_options(manifest.options))
        if approval and approval.platform != here:
            there = approval.platform
            keys = [key for key in there | here if there.get(key) != here.get(key)]
            changes = "; ".join(f"{key} was {there.get(key, 'absent')}, is {here.get(key, 'absent')}" for key in keys)
            log.info("The goldens are from another platform: %s.", changes)
        exact = exact or (approval is not None and approval.platform == here)
        return replay(runner, Tokenizer.read(folder), expectations, None if exact else tolerance)
