"""The weights in the file of an engine that rounds them in its own way."""

from collections.abc import Mapping
from dataclasses import dataclass

from pipeline.checkpoints.allowances import Allowance
from pipeline.checkpoints.reader import Checkpoint


@dataclass(frozen=True)
class Requantized:
    weights: Checkpoint  # expanded to floats
    allowances: Mapping[str, Allowance]  # by module: the error that its type in the file allows
    asked_type: str
    file_type: str  # as the file itself has it
