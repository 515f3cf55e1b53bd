"""The sizes that an engine is built for."""

from pipeline.records import Record


class Limits(Record):
    """An engine's sizes with every `auto` resolved. `max_seq_len` counts the prompt and the new tokens."""

    max_batch_size: int
    max_input_len: int
    max_seq_len: int
    max_beam_width: int
