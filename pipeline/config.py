"""The schema of the settings. Defaults and their meanings are in `conf/config.yaml`."""

import dataclasses
import difflib
import json
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self, dataclass_transform, get_type_hints

from annotated_types import Ge, Gt, Le, MinLen
from pydantic import ConfigDict, TypeAdapter, ValidationError

from pipeline.errors import ConfigError
from pipeline.formats import FLOAT, PRESETS, Format, Method, Preset, Scheme

Auto = Literal["auto"]
Count = Annotated[int, Gt(0)]
Natural = Annotated[int, Ge(0)]
Positive = Annotated[float, Gt(0)]
Share = Annotated[float, Ge(0), Le(1)]
Text = Annotated[str, MinLen(1)]
Device = Literal["auto", "cpu", "cuda"]
Dtype = Literal["float32", "float16", "bfloat16"]
HeadFormat = Literal["none", "int8", "int4", "fp8"]
KvFormat = Literal["none", "fp8"]


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Record:
    """Subclasses are frozen, keyword-only dataclasses that are read strictly from JSON-like data."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    __pydantic_config__: ClassVar[ConfigDict] = ConfigDict(extra="forbid", allow_inf_nan=False)

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    @classmethod
    def parse(cls, data: Any, prefix: str = "") -> Self:
        """Raise ConfigError naming each unknown, missing or mistyped key, as `prefix` + its path."""
        try:
            return TypeAdapter(cls).validate_json(json.dumps(data, default=repr), strict=True)
        except ValidationError as error:
            raise ConfigError(_explain(cls, error, prefix), "docs/configuration.md lists every key.") from error

    def plain(self) -> dict[str, Any]:
        """As JSON would give it back: dicts, lists and scalars."""
        return json.loads(json.dumps(dataclasses.asdict(self)))


def _explain(root: type, error: ValidationError, prefix: str) -> str:
    expected: dict[str, list[str]] = {}
    for item in error.errors():
        # Past the last field name, `loc` names a list index or a member of a union.
        path: list[str] = []
        owner, known = root, {}
        for part in item["loc"]:
            if not dataclasses.is_dataclass(owner):
                break
            known = get_type_hints(owner)
            path.append(str(part))
            owner = known.get(str(part), object)
        key = prefix + ".".join(path)
        if item["type"] == "unexpected_keyword_argument":
            close = difflib.get_close_matches(path[-1], [name for name in known if not name.startswith("_")], 1)
            expected[f"{key} is not a known key" + (f"; did you mean {close[0]}?" if close else ".")] = []
        elif item["type"] == "missing":
            expected[f"{key} is missing or incomplete."] = []
        else:
            wanted = item["msg"].removeprefix("Input should be ")
            if item["type"] == "string_type" and isinstance(item["input"], int | float):
                wanted = "text: put it in quotes, or YAML reads it as a number or a boolean"
            expected.setdefault(f"{key} is {item['input']!r}, but should be ", []).append(wanted)
    return "\n".join(line + (" or ".join(wanted) + "." if wanted else "") for line, wanted in expected.items())


class ModelSettings(Record):
    name: Text
    source: Text
    revision: Text
    trust_remote_code: bool
    prompt_template: Text | None
    end_tokens: tuple[Natural, ...]


class CorpusSettings(Record):
    source: Text
    column: Text
    size: Count
    length: Annotated[int, Ge(2)]


class EvaluateSettings(CorpusSettings):
    far_length: Natural | Auto = "auto"

    def corpus(self) -> CorpusSettings:
        return CorpusSettings(source=self.source, column=self.column, size=self.size, length=self.length)


class QuantizeSettings(Record):
    format: Format
    group_size: Count | Auto
    kv_cache: KvFormat
    head: HeadFormat | Auto
    exclude: tuple[Text, ...]
    device: Device
    calib: CorpusSettings


class EngineOptions(Record):
    """The keys that every engine has. Each engine subclasses this with its own."""

    name: str
    max_batch_size: Count
    max_input_len: Count | Auto
    max_seq_len: Annotated[int, Ge(2)] | Auto
    max_beam_width: Count
    dtype: Dtype | Auto

    @property
    def strict(self) -> bool:
        """Whether every lossy shortcut is to be off."""
        return self.dtype == "float32"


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


class GateSettings(Record):
    max_total_kl: Positive | Auto | None
    min_total_top1: Share | Auto | None
    max_engine_kl: Positive | Auto | None
    min_speedup: Positive | None
    require_approved: bool = False


class Config(Record):
    version: Literal[1]
    recipe: str
    model: ModelSettings
    quantize: QuantizeSettings
    engine: dict[str, Any]  # parsed by the engine that it names
    lora: LoraSettings
    reference: ReferenceSettings
    golden: GoldenSection
    evaluate: EvaluateSettings
    benchmark: BenchmarkSettings
    gate: GateSettings


class Recipe(Record):
    """A quantization with every `auto` resolved."""

    format: Format
    group_size: int | None = None
    kv_cache: KvFormat = "none"
    head: HeadFormat = "none"
    exclude: tuple[str, ...] = ()

    @property
    def rounds(self) -> bool:
        """Whether anything at all is quantized."""
        return not self.format == self.head == self.kv_cache == "none"

    @property
    def preset(self) -> Preset:
        return PRESETS[self.format]

    @property
    def method(self) -> Method:
        return self.preset.method

    @property
    def scheme(self) -> Scheme:
        """Of the blocks' modules, but for those that are excluded."""
        return self._grouped(self.preset.scheme)

    @property
    def head_scheme(self) -> Scheme:
        return FLOAT if self.head == "none" else self._grouped(Scheme(weights=self.head))

    @property
    def rescales_inputs(self) -> bool:
        return self.method.smoothing != "none"

    @property
    def rounds_activations(self) -> bool:
        return self.scheme.inputs != "float" or self.kv_cache != "none"

    @property
    def calibrated(self) -> bool:
        return self.preset.calibrated or self.kv_cache != "none"

    def _grouped(self, scheme: Scheme) -> Scheme:
        return dataclasses.replace(scheme, group=self.group_size) if scheme.takes_group_size else scheme


class Limits(Record):
    """An engine's sizes with every `auto` resolved. `max_seq_len` counts the prompt and the new tokens."""

    max_batch_size: int
    max_input_len: int
    max_seq_len: int
    max_beam_width: int


class Needs(Record):
    """What an engine needs of its checkpoint. Nothing else about the engine enters the key of `quantize`."""

    # "huggingface" is ModelOpt's unified checkpoint. Any other value names the engine that writes its own.
    layout: str = "huggingface"
    # The type to calibrate and export in. None leaves it to `quantize`: float32 on a CPU, 16 bits on a GPU.
    dtype: Dtype | None = None
    # Roles (see `Block.linears`) whose input the engine cannot rescale, so AWQ must leave them alone.
    unsmoothed: tuple[str, ...] = ()
    # `one`: the engine ignores calibrated scales of an FP8 cache, so the checkpoint and its simulation must have 1.
    kv_scales: Literal["calibrated", "one"] = "calibrated"
    # For an engine's own layout: parallelism, toolchain and whatever else changes the files.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
