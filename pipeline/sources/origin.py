"""Where weights came from, as checkpoints and manifests record it."""

from pipeline.records import Record


class Origin(Record):
    """A local folder is known by its name alone, and has no commit."""

    source: str
    commit: str | None = None
    license: str | None = None
