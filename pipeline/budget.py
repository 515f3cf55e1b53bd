"""What `quantize=auto` is asked for, how it counts an engine's bytes, and what it found."""

from pipeline.formats import Kind, Scheme
from pipeline.records import Record


class Packaging(Record):
    """How an engine's files hold a model, as far as that decides their size. Each figure is an upper bound."""

    fused: tuple[str, ...]  # the roles that it stores as one matrix, and so in one scheme
    scale_bytes: int
    float_bytes: int  # for each number of a matrix that is not rounded
    tied_copies: int = 1  # of a head that is the embedding too
    block_bytes: int  # for each block, beside its tensors
    other_bytes: int = 0
    tokenizer_copies: int = 1
    token_bytes: int = 0  # for each token, beside those copies
    adapter_copies: float = 1

    def matrix_bytes(self, scheme: Scheme, rows: int, columns: int) -> int:
        if scheme.weights == "float":
            return rows * columns * self.float_bytes
        groups = columns // (scheme.group or columns)
        scales = groups * self.scale_bytes
        if scheme.supergroup:
            scales = groups + columns // scheme.supergroup * self.scale_bytes
        return rows * (columns * scheme.bits // 8 + scales)


class Budget(Record):
    """With neither bound, the size is that of `quantize=int4`."""

    packaging: Packaging
    fixed_bytes: int  # all of the engine folder but the matrices that `Packaging` counts
    choices: tuple[Scheme, ...]


class Choice(Record):
    layer: int | None  # None: the embedding or the head
    role: str
    kind: Kind
    bits: int


class Point(Record):
    """Both are estimates, and the KL is from the calibration text."""

    mb: float
    kl: float


class Search(Record):
    choices: tuple[Choice, ...]
    chosen: Point
    curve: tuple[Point, ...]  # the closest model of each size
