"""The settings under `engine` that every engine has."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self, TypeVar

from annotated_types import Ge

from pipeline import machine
from pipeline.records import Auto, Count, Dtype, Record


class EngineOptions(Record):
    """Each engine subclasses this with its own keys. Manifests store them, so a new key needs a default here."""

    # The options that only the runner reads, and the value with which every build is made. None of them may change
    # the precision: a copy of the project's engine folder does not know them.
    RUN_TIME: ClassVar[dict[str, Any]] = {"threads": "auto"}

    name: str
    max_batch_size: Count
    max_input_len: Count | Auto
    max_seq_len: Annotated[int, Ge(2)] | Auto
    max_beam_width: Count
    dtype: Dtype | Auto
    threads: Count | Auto = "auto"

    def for_build(self) -> Self:
        return replace(self, **self.RUN_TIME)

    def run_time(self) -> dict[str, Any]:
        """Those in which it differs from its build."""
        built = self.for_build().plain()
        return {key: value for key, value in self.plain().items() if value != built[key]}

    @property
    def strict(self) -> bool:
        """Whether every lossy shortcut is to be off."""
        return self.dtype == "float32"

    def thread_limit(self) -> int | None:
        """None leaves the choice to the engine's library."""
        return machine.thread_limit() if self.threads == "auto" else self.threads


Options = TypeVar("Options", bound=EngineOptions)
