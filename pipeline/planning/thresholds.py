"""The gate's defaults. docs/benchmarks.md has the measurements behind them."""

from typing import Any

from pipeline.engines.base import STRICT_KL, Target
from pipeline.engines.registry import engine
from pipeline.errors import ConfigError
from pipeline.formats import PRESETS
from pipeline.models.features import Feature
from pipeline.specs import Thresholds

# As in `Preset`. On SmolLM2-135M an FP8 cache costs a KL of 0.006, and bfloat16 arithmetic 0.0007.
_FP8_CACHE = (0.02, 0.92)
_16_BIT_REFERENCE = (0.01, 0.93)
# Where two experts nearly tie, any noise can tip the router, and that token then moves as if by a fault. Such tips grow
# as the noise does, and so as the root of a dense model's KL. docs/benchmarks.md has them for Granite 3.1 1B-A400M.
_TIPS_BY_ENGINE = 0.15
_TIPS_BY_ROUNDING = (0.02, 0.92)
_NOISE_OF_ONE_TIP = 0.015  # the limit on a short stretch must bear one, even at strict precision
# Tips come in runs, where the text leaves the model unsure. Granite's worst stretch has up to 25 times its mean KL.
_TIPS_IN_A_STRETCH = 2
_TASK_DROP = 0.05  # a choice, not a measurement: one lost answer fails a file of fewer than twenty


def resolve_thresholds(target: Target[Any]) -> Thresholds:
    declared = engine(target.options.name)
    recipe = target.recipe
    gate = target.config.gate
    own_format = declared.own_format(target.options.plain())
    engine_kl = declared.max_engine_kl(target)
    routed = Feature.EXPERTS in target.model.features
    least_top1 = 0.995 if engine_kl <= STRICT_KL else 0.95
    if routed:
        engine_kl = round(engine_kl + _TIPS_BY_ENGINE * engine_kl**0.5, 4)
    body = own_format or recipe.preset
    # For each step that costs accuracy: its largest KL, and its least top-1 agreement.
    costs = [(body.max_kl, body.min_top1), (engine_kl, least_top1)]
    if routed and (own_format or recipe.rounds):
        costs.append(_TIPS_BY_ROUNDING)
    if recipe.head != "none" and recipe.head != recipe.format:
        costs.append((PRESETS[recipe.head].max_kl, PRESETS[recipe.head].min_top1))
    if recipe.kv_cache != "none":
        costs.append(_FP8_CACHE)
    exact_reference = target.config.reference.dtype == "float32"
    if not exact_reference:
        costs.append(_16_BIT_REFERENCE)
        engine_kl += _16_BIT_REFERENCE[0]  # the simulation runs in that type too
    _refuse_unchecked(target)
    total_kl = round(sum(kl for kl, _ in costs), 6)
    return Thresholds(
        max_total_kl=total_kl if gate.max_total_kl == "auto" else gate.max_total_kl,
        min_total_top1=min(top1 for _, top1 in costs) if gate.min_total_top1 == "auto" else gate.min_total_top1,
        max_engine_kl=engine_kl if gate.max_engine_kl == "auto" else gate.max_engine_kl,
        min_speedup=gate.min_speedup,
        equal_tokens=target.options.strict and not (own_format or recipe.rounds) and exact_reference,
        engine_noise=_no_tighter(max(engine_kl, routed * _NOISE_OF_ONE_TIP), gate.max_engine_kl),
        total_noise=_no_tighter(max(total_kl, routed * _NOISE_OF_ONE_TIP), gate.max_total_kl),
        stretch_noise=routed * _TIPS_IN_A_STRETCH * engine_kl,
        require_approved=gate.require_approved,
        max_task_drop=_TASK_DROP if gate.max_task_drop == "auto" else gate.max_task_drop,
        max_quantization_kl=recipe.max_kl,
        max_mb=recipe.max_mb,
        could_be_strict=not (target.options.strict or own_format)
        and "float32" in declared.capabilities_with(target.options).dtypes,
    )


def _no_tighter(default: float, given: float | str | None) -> float:
    """A user who allows more noise allows it everywhere. A tight limit on a mean says nothing of the worst stretch."""
    return max(default, given) if isinstance(given, float | int) else default


def _refuse_unchecked(target: Target[Any]) -> None:
    """A limit that the user set is never passed over."""
    config = target.config
    if target.recipe.max_kl and not config.reference.enabled:
        raise ConfigError(
            "quantize.max_kl is set, but cannot be checked with reference.enabled=false.",
            "Switch the reference on, or give the budget as quantize.max_mb.",
        )
    for key in ("max_total_kl", "min_total_top1", "max_engine_kl", "max_task_drop"):
        if getattr(config.gate, key) in ("auto", None):
            continue
        if not config.reference.enabled:
            raise ConfigError(
                f"gate.{key} is set, but cannot be checked with reference.enabled=false.",
                f"Switch the reference on, or set gate.{key}=auto.",
            )
        if key == "max_task_drop" and not config.tasks.sources:
            raise ConfigError(
                "gate.max_task_drop is set, but tasks.sources is empty.", "Name a task, or set gate.max_task_drop=auto."
            )
        if key == "max_engine_kl" and not engine(target.options.name).requirements(target).unified:
            raise ConfigError(
                "gate.max_engine_kl is set, but this engine's checkpoint cannot be simulated to measure engine.kl.",
                "Set gate.max_engine_kl=auto, and bound the whole loss with gate.max_total_kl.",
            )
