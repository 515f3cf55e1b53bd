"""The gate's defaults. docs/benchmarks.md has the measurements behind them."""

from typing import Any

from pipeline.engines.base import STRICT_KL, Target
from pipeline.engines.registry import engine
from pipeline.errors import ConfigError
from pipeline.specs import Thresholds

# The largest KL and the least top-1 agreement that a format may cost. Small models lose the most, so each is set
# at two to three times the loss of SmolLM2-135M: loose enough for a sound build, and far below what a broken one gives.
_FORMATS = {
    "none": (0.0, 1.0),
    "int8": (0.015, 0.92),
    "fp8": (0.07, 0.82),
    "int8_sq": (0.3, 0.7),
    "int4": (0.7, 0.55),
    "int4_awq": (0.4, 0.65),
    "w4a8_awq": (0.6, 0.6),
    "nvfp4": (0.9, 0.5),
}
_FP8_CACHE = (0.02, 0.92)


def resolve_thresholds(target: Target[Any]) -> Thresholds:
    declared, recipe, gate = engine(target.options.name), target.recipe, target.config.gate
    own_format = declared.quantizes_itself(target.options)
    own_format = own_format and ("int8" if own_format == "Q8_0" else "int4")
    engine_kl = declared.max_engine_kl(target)
    exact_engine = engine_kl <= STRICT_KL
    costs = [_FORMATS[own_format or recipe.format], (engine_kl, 0.995 if exact_engine else 0.95)]
    if recipe.head != "none" and recipe.head != recipe.format:
        costs.append(_FORMATS[recipe.head])
    if recipe.kv_cache != "none":
        costs.append(_FP8_CACHE)
    if target.config.reference.dtype != "float32":
        costs.append((0.01, 0.93))
    _refuse_unchecked(target)
    total_kl = round(sum(kl for kl, _ in costs), 6)
    return Thresholds(
        max_total_kl=total_kl if gate.max_total_kl == "auto" else gate.max_total_kl,
        min_total_top1=min(top1 for _, top1 in costs) if gate.min_total_top1 == "auto" else gate.min_total_top1,
        max_engine_kl=engine_kl if gate.max_engine_kl == "auto" else gate.max_engine_kl,
        min_speedup=gate.min_speedup,
        equal_tokens=target.options.strict and len(costs) == 2 and (own_format or recipe.format) == "none",
        engine_noise=_no_tighter(engine_kl, gate.max_engine_kl),
        total_noise=_no_tighter(total_kl, gate.max_total_kl),
        require_approved=gate.require_approved,
    )


def _no_tighter(default: float, given: float | str | None) -> float:
    """A user who allows more noise allows it everywhere. A tight limit on a mean says nothing of the worst stretch."""
    return max(default, given) if isinstance(given, float | int) else default


def _refuse_unchecked(target: Target[Any]) -> None:
    """A limit that the user set is never passed over."""
    config = target.config
    for key in ("max_total_kl", "min_total_top1", "max_engine_kl"):
        if getattr(config.gate, key) in ("auto", None):
            continue
        if not config.reference.enabled:
            raise ConfigError(
                f"gate.{key} is set, but cannot be checked with reference.enabled=false.",
                f"Switch the reference on, or set gate.{key}=auto.",
            )
        if key == "max_engine_kl" and engine(target.options.name).needs(target).layout != "huggingface":
            raise ConfigError(
                "gate.max_engine_kl is set, but this engine's checkpoint cannot be simulated to measure engine.kl.",
                "Set gate.max_engine_kl=auto, and bound the whole loss with gate.max_total_kl.",
            )
