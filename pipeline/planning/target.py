"""Resolves every `auto`, and refuses what cannot be built, from the config and `config.json` alone."""

from contextlib import suppress
from typing import Any

from pipeline.engines.base import Capabilities, Target
from pipeline.engines.options import EngineOptions
from pipeline.engines.registry import ENGINES, engine
from pipeline.errors import ConfigError, UnsupportedError
from pipeline.formats import INT4, INT8, PRESETS, HeadFormat, Quantization
from pipeline.limits import Limits
from pipeline.models.decoder import Model
from pipeline.models.family import describe
from pipeline.models.features import Feature
from pipeline.settings import Config

_DEFAULT_SEQ_LEN = 2048
# The simulation of a rounded cache is plain attention on each layer's own keys and values.
_NO_ROUNDED_CACHE = (Feature.ATTENTION_SOFTCAP, Feature.LEARNED_SINKS, Feature.LATENT_ATTENTION, Feature.SHARED_KV)


def resolve_target(
    config: Config, options: EngineOptions, model_config: dict[str, Any], runtime_adapters: tuple[dict[str, Any], ...]
) -> Target[Any]:
    model = describe(model_config)
    limits = _limits(options, model)
    declared = engine(options.name)
    capabilities = declared.capabilities_with(options)
    _check_model(options, model, limits, capabilities)
    if options.dtype not in ("auto", *capabilities.dtypes):
        raise UnsupportedError(
            f"engine={options.name} does not take engine.dtype={options.dtype}.",
            f"Use auto, {', '.join(capabilities.dtypes)}.",
        )
    if runtime_adapters and (not capabilities.runtime_lora or Feature.OPAQUE in model.features):
        raise UnsupportedError(
            f"engine={options.name} cannot apply LoRA at run time to {model.family}.", "Set lora.mode=merged."
        )
    target = Target(
        config=config,
        options=options,
        model=model,
        recipe=_recipe(config, options, model, limits, capabilities),
        limits=limits,
        runtime_adapters=runtime_adapters,
    )
    _check_workloads(config, target.limits, capabilities)
    declared.check_threads(options)
    declared.check(target)
    return target


def _check_model(options: EngineOptions, model: Model, limits: Limits, capabilities: Capabilities) -> None:
    try:
        engine(options.name).check_model(model, limits, capabilities)
    except UnsupportedError as error:
        others = _other_engines(options, model, limits)
        if not others:
            remedy = error.remedy or "No other engine builds this model. docs/engines.md lists what each builds."
        else:
            remedy = f"{error.remedy} Or use {others}." if error.remedy else f"Use {others}."
        raise UnsupportedError(error.problem, remedy) from error


def _other_engines(options: EngineOptions, model: Model, limits: Limits, **wanted: str) -> str:
    """Those that agree to build the model. `wanted` names a value that a field of their capabilities must have."""
    able = []
    for name in ENGINES:
        capabilities = engine(name).capabilities
        if name == options.name or any(value not in getattr(capabilities, field) for field, value in wanted.items()):
            continue
        with suppress(UnsupportedError):
            engine(name).check_model(model, limits, capabilities)
            able.append(f"engine={name}")
    return " or ".join(able)


def _recipe(
    config: Config, options: EngineOptions, model: Model, limits: Limits, capabilities: Capabilities
) -> Quantization:
    asked = config.quantize
    name = options.name
    preset = PRESETS[asked.format]
    if asked.format not in capabilities.formats:
        nearest = next((near for near in preset.nearest if near in capabilities.formats), "none")
        others = _other_engines(options, model, limits, formats=asked.format)
        raise UnsupportedError(
            f"engine={name} does not take quantize={asked.format}; it takes {', '.join(capabilities.formats)}.",
            f"The nearest is quantize={nearest}" + (f"; or keep the format with {others}." if others else "."),
        )
    safe = preset.scheme in (INT8, INT4) and not model.head_outliers
    automatic: HeadFormat = "int8" if safe and "int8" in capabilities.heads else "none"
    _check_method(config, model)
    head = automatic if asked.head == "auto" else asked.head
    for key, field, value in (("head", "heads", head), ("kv_cache", "kv_caches", asked.kv_cache)):
        if value not in getattr(capabilities, field):
            others = _other_engines(options, model, limits, **{field: value})
            raise UnsupportedError(
                f"engine={name} does not take quantize.{key}={value}.",
                f"Use {' or '.join(getattr(capabilities, field))}"
                + (f"; or keep it with {others}." if others else "."),
            )
    if asked.kv_cache != "none" and (odd := [one for one in _NO_ROUNDED_CACHE if one in model.features]):
        raise UnsupportedError(
            f"quantize.kv_cache={asked.kv_cache} is not built for a model with {odd[0].value}.",
            "Set quantize.kv_cache=none.",
        )
    if head == "int4" and model.vocab % 2:
        raise UnsupportedError(
            f"quantize.head=int4 packs pairs of rows, and this model's head has {model.vocab}.",
            "Use quantize.head=int8.",
        )
    if asked.format == "none" and asked.exclude:
        raise ConfigError("quantize.exclude is set, but quantize=none quantizes nothing.", "Set quantize.exclude=[].")
    fixed_group = preset.scheme.group
    if fixed_group and any(width % fixed_group for width in model.input_widths):
        raise UnsupportedError(f"{asked.format} needs layer widths that {fixed_group} divides.", "Use quantize=fp8.")
    grouped = preset.scheme.takes_group_size or head == "int4"
    return Quantization(
        format=asked.format,
        group_size=_group_size(asked.group_size, name, model, capabilities) if grouped else None,
        kv_cache=asked.kv_cache,
        head="auto" if preset.method.search and asked.head == "auto" and safe else head,
        exclude=tuple(sorted(set(asked.exclude))),
        max_mb=asked.max_mb,
        max_kl=asked.max_kl,
        importance=engine(name).reads_importance(options) or None,
    )


def _check_method(config: Config, model: Model) -> None:
    asked = config.quantize
    method = PRESETS[asked.format].method
    if method.compensate and Feature.OPAQUE in model.features:
        raise UnsupportedError(
            f"quantize={asked.format} needs a described family, and {model.family} is not.", "Use quantize=int4_awq."
        )
    if method.search and asked.head == "fp8":
        raise ConfigError("quantize=auto chooses among integers, and quantize.head is fp8.", "Set it to auto.")
    for key in ("max_mb", "max_kl"):
        if getattr(asked, key) and not method.search:
            raise ConfigError(
                f"quantize.{key} is set, but quantize={asked.format} has no budget.",
                f"Set quantize=auto, or quantize.{key}=null.",
            )


def _group_size(asked: int | str, name: str, model: Model, capabilities: Capabilities) -> int:
    widths = sorted(model.input_widths)
    fitting = [size for size in capabilities.group_sizes if not any(width % size for width in widths)]
    if (size := next((size for size in fitting if asked in ("auto", size)), None)) is not None:
        return size
    raise UnsupportedError(
        f"quantize.group_size={asked} does not fit: this model's layers have {', '.join(map(str, widths))} columns, "
        f"and engine={name} takes groups of {', '.join(map(str, capabilities.group_sizes))}.",
        f"These fit: {', '.join(map(str, fitting))}." if fitting else "No group size fits; use quantize=int8.",
    )


def _limits(options: EngineOptions, model: Model) -> Limits:
    longest = model.max_positions
    reason = "max_position_embeddings"
    for rope in model.ropes:
        if rope.valid_up_to and rope.valid_up_to < longest:
            longest = rope.valid_up_to
            reason = f"{rope.kind} RoPE changes its frequencies there"
    sequence = min(_DEFAULT_SEQ_LEN, longest) if options.max_seq_len == "auto" else options.max_seq_len
    if sequence > longest:
        raise UnsupportedError(
            f"engine.max_seq_len={sequence} is more than this model's {longest} ({reason}).",
            f"Set engine.max_seq_len={longest} or less.",
        )
    prompt = sequence - 1 if options.max_input_len == "auto" else options.max_input_len
    if prompt > sequence:
        raise ConfigError(
            f"engine.max_input_len={prompt} is more than engine.max_seq_len={sequence}.", "Lower it, or set it to auto."
        )
    return Limits(
        max_batch_size=options.max_batch_size,
        max_input_len=prompt,
        max_seq_len=sequence,
        max_beam_width=options.max_beam_width,
    )


def _check_workloads(config: Config, limits: Limits, capabilities: Capabilities) -> None:
    """What later stages will ask of the engine has to fit it."""
    golden = config.golden
    bench = config.benchmark
    beams = max(beams for _, beams in golden.cases)
    if beams > 1 and not capabilities.beams:
        raise UnsupportedError("golden.cases has a beam search, which this engine cannot do.", "Remove that case.")
    demands = [
        ("the batch size in golden.cases", max(batch for batch, _ in golden.cases), "max_batch_size"),
        ("the beam width in golden.cases", beams, "max_beam_width"),
        ("golden.max_new_tokens + 1", golden.max_new_tokens + 1, "max_seq_len"),
        ("benchmark.batch_size", bench.batch_size, "max_batch_size"),
        ("benchmark.prompt_tokens", bench.prompt_tokens, "max_input_len"),
        ("benchmark.prompt_tokens + benchmark.new_tokens", bench.prompt_tokens + bench.new_tokens, "max_seq_len"),
    ]
    if config.reference.enabled:
        demands.append(("evaluate.length", config.evaluate.length, "max_input_len"))
    if golden.conversation.source:
        demands.append(("golden.conversation.cache", golden.conversation.cache, "max_input_len"))
    for what, value, limit in demands:
        if value > getattr(limits, limit):
            raise ConfigError(
                f"{what} is {value}, but engine.{limit} is {getattr(limits, limit)}.",
                "Lower the one, or raise the other.",
            )
