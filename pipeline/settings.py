"""The schema of the user's settings. Their defaults and meanings are in `conf/enginesmith.yaml`, in this package."""

import dataclasses
from typing import Annotated, Any, Literal

from annotated_types import Ge, MinLen

from pipeline.formats import Format, HeadFormat, KvFormat
from pipeline.records import Auto, Count, Device, Dtype, Natural, Positive, Record, Share, Text


class ModelSettings(Record):
    name: Text
    source: Text
    revision: Text
    trust_remote_code: bool
    prompt_template: Text | None
    template_vars: dict[str, Any] | None
    end_tokens: tuple[Natural, ...]


class CorpusSettings(Record):
    source: Text
    column: Text
    size: Count
    length: Annotated[int, Ge(2)]


class EvaluateSettings(CorpusSettings):
    far_length: Natural | Auto

    def corpus(self) -> CorpusSettings:
        return CorpusSettings(source=self.source, column=self.column, size=self.size, length=self.length)


class CalibrationSettings(Record):
    source: Text
    column: Text
    size: Count | Auto
    length: Annotated[int, Ge(2)] | Auto

    def corpus(self, size: int, length: int) -> CorpusSettings:
        """The arguments are the values of `auto`."""
        return CorpusSettings(
            source=self.source,
            column=self.column,
            size=size if self.size == "auto" else self.size,
            length=length if self.length == "auto" else self.length,
        )


class QuantizeSettings(Record):
    format: Format
    group_size: Count | Auto
    kv_cache: KvFormat
    head: HeadFormat | Auto
    exclude: tuple[Text, ...]
    max_mb: Positive | None
    max_kl: Positive | None
    device: Device
    calib: CalibrationSettings


class LoraSettings(Record):
    sources: tuple[Text, ...]
    mode: Literal["runtime", "merged"]
    tokenizer: Literal["model", "adapter"]


class ReferenceSettings(Record):
    enabled: bool
    dtype: Dtype
    device: Device


class ConversationSettings(Record):
    source: Text | None
    turns: Count
    max_new_tokens: Count
    cache: Count
    sinks: Natural


class GoldenSettings(Record):
    prompts: Text
    chat_template: bool | Auto
    max_new_tokens: Count
    cases: Annotated[tuple[tuple[Count, Count], ...], MinLen(1)]
    temperature: Positive
    top_k: Natural
    top_p: Share
    length_penalty: float
    repetition_penalty: Positive
    seed: Natural


class GoldenSection(GoldenSettings):
    """`golden` in the config. The conversation is kept apart, since the reference does not depend on it."""

    conversation: ConversationSettings

    def arrays(self) -> GoldenSettings:
        return GoldenSettings(**{field.name: getattr(self, field.name) for field in dataclasses.fields(GoldenSettings)})


class BenchmarkSettings(Record):
    batch_size: Count
    prompt_tokens: Count
    new_tokens: Annotated[int, Ge(2)]
    repeats: Count
    baseline: bool


class TaskSettings(Record):
    sources: tuple[Text, ...]
    limit: Count | None
    max_new_tokens: Count | Auto


class ResourceSettings(Record):
    max_memory_gb: Positive | Auto


class GateSettings(Record):
    max_total_kl: Positive | Auto | None
    min_total_top1: Share | Auto | None
    max_engine_kl: Positive | Auto | None
    max_task_drop: Share | Auto | None
    min_speedup: Positive | None
    require_approved: bool


class Config(Record):
    version: Literal[1, 2]
    recipe: str
    vars: dict[str, Any] | None  # the user's own, for interpolation
    model: ModelSettings
    quantize: QuantizeSettings
    engine: dict[str, Any]  # parsed by the engine that it names
    lora: LoraSettings
    reference: ReferenceSettings
    golden: GoldenSection
    evaluate: EvaluateSettings
    tasks: TaskSettings
    benchmark: BenchmarkSettings
    gate: GateSettings
    resources: ResourceSettings
