"""The settings under `engine` that every engine has."""

from typing import Annotated, TypeVar

from annotated_types import Ge

from pipeline import machine
from pipeline.records import Auto, Count, Dtype, Record


class EngineOptions(Record):
    """Each engine subclasses this with its own keys. Manifests store them, so a new key needs a default here."""

    name: str
    max_batch_size: Count
    max_input_len: Count | Auto
    max_seq_len: Annotated[int, Ge(2)] | Auto
    max_beam_width: Count
    dtype: Dtype | Auto
    threads: Count | Auto = "auto"  # only the runner reads it, so a build is always made with `auto`

    @property
    def strict(self) -> bool:
        """Whether every lossy shortcut is to be off."""
        return self.dtype == "float32"

    def thread_limit(self) -> int | None:
        """None leaves the choice to the engine's library."""
        return machine.thread_limit() if self.threads == "auto" else self.threads


Options = TypeVar("Options", bound=EngineOptions)
