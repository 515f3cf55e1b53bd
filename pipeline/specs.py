"""The spec of each stage: its whole cache key, and its only source of settings."""

from typing import Any

from pipeline.formats import CheckpointRequirements, Quantization
from pipeline.limits import Limits
from pipeline.records import Record
from pipeline.settings import BenchmarkSettings, ConversationSettings, CorpusSettings, GoldenSettings


class Repository(Record):
    """A model or adapter, pinned: a hub repository by its commit, a folder by the hash of each file."""

    source: str
    commit: str | None
    license: str | None
    files: dict[str, str | None]


class Corpus(Record):
    """Text, pinned: a file by its hash, a hub data set by its commit and files."""

    settings: CorpusSettings
    sha256: str | None = None
    commit: str | None = None
    files: tuple[str, ...] = ()


class TokenizerSettings(Record):
    prompt_template: str | None
    end_tokens: tuple[int, ...]
    trust_remote_code: bool


class Thresholds(Record):
    max_total_kl: float | None
    min_total_top1: float | None
    max_engine_kl: float | None
    min_speedup: float | None
    equal_tokens: bool  # the goldens must equal the reference's
    # The checks of generation, adapters and far positions have limits that are multiples of these two.
    engine_noise: float = 0.0
    total_noise: float = 0.0
    require_approved: bool = False


class Spec(Record):
    code: dict[str, str]  # module: digest
    libraries: dict[str, str]
    hardware: dict[str, str]


class DownloadSpec(Spec):
    model: Repository


class AdaptersSpec(Spec):
    merged: tuple[Repository, ...]
    runtime: tuple[Repository, ...]


class QuantizeSpec(Spec):
    recipe: Quantization
    requirements: CheckpointRequirements
    calib: Corpus | None
    device: str
    tokenizer: TokenizerSettings


class ReferenceWork(Record):
    dtype: str
    device: str
    tokenizer: TokenizerSettings
    adapter_tokenizer: bool
    golden: GoldenSettings
    prompts_sha256: str
    text: Corpus


class ReferenceSpec(Spec):
    work: ReferenceWork | None  # None: switched off


class BuildSpec(Spec):
    engine: dict[str, Any]
    limits: Limits
    adapter_tokenizer: TokenizerSettings | None


class GoldenSpec(Spec):
    name: str
    golden: GoldenSettings
    prompts_sha256: str
    conversation: ConversationSettings | None
    conversation_sha256: str | None


class EvaluateSpec(Spec):
    model: dict[str, str | None] | str  # its files or its commit: the dvc.yaml of format 1 does not list it as an input
    tokenizer: TokenizerSettings
    adapter_tokenizer: bool
    simulate: bool
    reads_back: bool  # the engine's own file can be read
    requantized: bool  # and it holds other weights than the checkpoint
    far_length: int | None  # None: as far as the engine reaches
    dtype: str
    device: str


class BenchmarkSpec(Spec):
    benchmark: BenchmarkSettings
    device: str
    trust_remote_code: bool


class ReportSpec(Spec):
    name: str
    thresholds: Thresholds
    approved_folder: str  # where this target's approved goldens are, or would be
    approved_files: dict[str, str]  # name: SHA-256
    warnings: tuple[str, ...] = ()  # of approved goldens that may have been meant for this target
