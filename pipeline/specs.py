"""The spec of each stage: its whole cache key, and its only source of settings."""

from collections.abc import Collection
from dataclasses import field, replace
from pathlib import Path
from typing import Any, Literal, Self

from pipeline.budget import Budget
from pipeline.files import read_json
from pipeline.formats import CheckpointRequirements, Quantization
from pipeline.limits import Limits
from pipeline.records import Record, optional
from pipeline.settings import BenchmarkSettings, ConversationSettings, CorpusSettings, GoldenSettings
from pipeline.workspace import ADAPTERS, CALIBRATION_TOKENS, EVALUATION_TOKENS, TEXT_WARNINGS, UNNAMED, Workspace


class Repository(Record):
    """A model or adapter, pinned: a hub repository by its commit, a folder by the hash of each file."""

    source: str
    commit: str | None
    license: str | None
    files: dict[str, str | None]
    subfolder: str | None = optional()  # of a hub repository

    @property
    def name(self) -> str:
        return f"{self.source}/{self.subfolder}" if self.subfolder else self.source


class Corpus(Record):
    """Text, pinned: files by their hashes, a hub data set by its commit and files."""

    settings: CorpusSettings
    sha256: str | None = None
    commit: str | None = None
    files: tuple[str, ...] = ()


class CalibrationDemand(Record):
    tokens: int  # that the method wants, whatever the settings ask for
    takes_fewer: bool  # a text that is too short for `size` samples is used as far as it goes


class TaskSource(Record):
    """An entry of `tasks.sources`, pinned. It is copied to a folder of its own, from which it is run."""

    kind: Literal["file", "yaml", "name"]  # our JSON Lines, a YAML file of the harness, or one of its own tasks
    name: str
    yaml: str | None = None  # with its includes resolved, and the paths of the copy
    files: dict[str, tuple[str, str]] = field(default_factory=dict)  # by path in the copy: the user's, and its SHA-256


class TaskSuite(Record):
    format_version: Literal[1] = 1
    sources: tuple[TaskSource, ...]
    limit: int | None
    max_new_tokens: int | None  # None: each task's own
    positions: int  # how many the model has


class TokenizerSettings(Record):
    prompt_template: str | None
    end_tokens: tuple[int, ...]
    trust_remote_code: bool
    template_vars: dict[str, Any] | None = optional()


class Thresholds(Record):
    max_total_kl: float | None
    min_total_top1: float | None
    max_engine_kl: float | None
    min_speedup: float | None
    equal_tokens: bool  # the goldens must equal the reference's
    # The checks of generation, adapters and far positions have limits that are multiples of these two.
    engine_noise: float = 0.0
    total_noise: float = 0.0
    stretch_noise: float = 0.0  # for a short stretch, where that is more than `engine_noise`
    require_approved: bool = False
    max_task_drop: float | None = None
    max_quantization_kl: float | None = optional()  # this and the next are the budget of `quantize=auto`
    max_mb: float | None = optional()
    could_be_strict: bool = False  # the engine takes shortcuts that engine.dtype=float32 would switch off


class Original(Record):
    """How a stage loads the original model."""

    dtype: str
    device: str
    trust_remote_code: bool


class Spec(Record):
    code: dict[str, str] = field(default_factory=dict)  # module: digest
    libraries: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, str] = field(default_factory=dict)
    # The specs of earlier stages that this project's dvc.yaml does not have. This stage runs them first.
    runs: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def read(cls, stage: str, workspace: Workspace = UNNAMED) -> Self:
        return cls.parse(read_json(workspace.spec(stage)))

    def only_for(self, paths: Collection[Path]) -> Self:
        """Without what concerns other outputs of its stage than these."""
        return self

    def loads(self) -> Original | None:
        """The original model, if the stage runs it."""
        return None


class DownloadSpec(Spec):
    model: Repository


class AdaptersSpec(Spec):
    merged: tuple[Repository, ...]
    runtime: tuple[Repository, ...]

    def only_for(self, paths: Collection[Path]) -> Self:
        return self if ADAPTERS in paths else replace(self, runtime=())


class TokenizeSpec(Spec):
    tokenizer: TokenizerSettings
    calibration: Corpus | None
    demand: CalibrationDemand | None = optional()  # with `calibration`
    evaluation: Corpus | None
    adapter_tokenizer: bool  # for the evaluation text

    def only_for(self, paths: Collection[Path]) -> Self:
        if TEXT_WARNINGS in paths and self.calibration:
            return self
        spec = self if CALIBRATION_TOKENS in paths else replace(self, calibration=None, demand=None)
        return spec if EVALUATION_TOKENS in paths else replace(spec, evaluation=None, adapter_tokenizer=False)


class CalibrateSpec(Spec):
    recipe: Quantization  # without the head
    requirements: CheckpointRequirements
    original: Original

    def loads(self) -> Original | None:
        return self.original


class QuantizeSpec(Spec):
    recipe: Quantization
    tokenizer: TokenizerSettings
    budget: Budget | None = optional()


class RecordSpec(Spec):
    original: Original | None  # None: the reference is switched off

    def loads(self) -> Original | None:
        return self.original


class ReferenceWork(Record):
    original: Original
    tokenizer: TokenizerSettings
    adapter_tokenizer: bool
    golden: GoldenSettings
    prompts_sha256: str


class ReferenceSpec(Spec):
    work: ReferenceWork | None  # None: switched off

    def loads(self) -> Original | None:
        return self.work.original if self.work else None


class BuildSpec(Spec):
    engine: dict[str, Any]  # without the options for run time
    limits: Limits
    adapter_tokenizer: TokenizerSettings | None


class RunningSpec(Spec):
    """Of a stage that opens the engine."""

    run_time: dict[str, Any] = field(default_factory=dict)  # the options in which it differs from its manifest


class GoldenSpec(RunningSpec):
    name: str
    golden: GoldenSettings
    prompts_sha256: str
    conversation: ConversationSettings | None
    conversation_sha256: str | None


class EvaluateSpec(RunningSpec):
    model: dict[str, str | None] | str  # its files or its commit: the dvc.yaml of format 1 does not list it as an input
    original: Original | None  # None: the reference is switched off
    tokenizer: TokenizerSettings
    adapter_tokenizer: bool
    far_length: int | None  # None: as far as the engine reaches

    def loads(self) -> Original | None:
        return self.original


class TaskWork(Record):
    suite: TaskSuite
    original: Original | None  # None: the reference is switched off
    tokenizer: TokenizerSettings
    adapter_tokenizer: bool


class TaskReferenceSpec(Spec):
    work: TaskWork | None  # None: there are no tasks

    def loads(self) -> Original | None:
        return self.work.original if self.work else None


class TasksSpec(RunningSpec):
    any_tasks: bool


class BenchmarkSpec(RunningSpec):
    benchmark: BenchmarkSettings
    baseline: Original | None
    machine: str  # as the report names it
    baseline_too_large: bool = False  # it was asked for, and is left out

    def loads(self) -> Original | None:
        return self.baseline


class ReportSpec(RunningSpec):
    name: str
    target: str | None = optional()  # the summary names its folders
    thresholds: Thresholds
    approved_folder: str  # where this target's approved goldens are, or would be
    approved_files: dict[str, str]  # name: SHA-256
    warnings: tuple[str, ...] = ()  # of approved goldens that may have been meant for this target
