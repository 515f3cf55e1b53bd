"""Judges the metrics against the thresholds, and says which step is to blame."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from pipeline.specs import Thresholds


@dataclass(frozen=True, kw_only=True)
class Check:
    name: str
    passed: bool
    reason: str
    blame: str | None = None  # on failure: `quantization` or `engine`, where that can be told


def judge(
    quality: dict[str, Any], speed: dict[str, Any], limits: Thresholds, more: tuple[Check, ...] = ()
) -> dict[str, Any]:
    """The content of `verdict.json`. `reasons` are the failures if there are any, else every check."""
    measured = "total" in quality
    checks = list(_fidelity(quality, limits, "")) if measured else []
    for uid, metrics in quality.get("adapters", {}).items():
        checks += _fidelity(metrics, limits, f"adapters.{uid}.")
    if measured and limits.equal_tokens and (goldens := quality["goldens"])["compared"]:
        reason = f"{goldens['equal']} of {goldens['compared']} golden answers equal transformers'; at float32 all must"
        checks.append(Check(name="goldens", passed=not goldens["differences"], reason=reason, blame="engine"))
    if limits.min_speedup is not None:
        checks.append(_bound("speedup", speed["speedup"], limits.min_speedup, "engine", at_least=True))
    checks += more
    failed = [check for check in checks if not check.passed]
    notes = [] if measured else ["Fidelity was not measured: the reference is switched off"]
    return {
        "passed": not failed,
        "fidelity_measured": measured,
        "blame": sorted({check.blame for check in failed if check.blame}),
        "reasons": [check.reason for check in failed or checks] + notes,
        "checks": [asdict(check) | ({"blame": None} if check.passed else {}) for check in checks],
    }


def _fidelity(metrics: dict[str, Any], limits: Thresholds, prefix: str) -> Iterator[Check]:
    total, recipe = metrics["total"], metrics.get("quantization")
    if recipe and limits.max_engine_kl is not None:
        yield _bound(f"{prefix}engine.kl", metrics["engine"]["kl"], limits.max_engine_kl, "engine")
    larger = recipe and ("quantization" if recipe["kl"] >= metrics["engine"]["kl"] else "engine")
    if limits.max_total_kl is not None:
        yield _bound(f"{prefix}total.kl", total["kl"], limits.max_total_kl, larger)
    if limits.min_total_top1 is not None:
        yield _bound(f"{prefix}total.top1", total["top1"], limits.min_total_top1, larger, at_least=True)


def _bound(name: str, value: float, limit: float, blame: str | None, *, at_least: bool = False) -> Check:
    passed = value >= limit if at_least else value <= limit
    relation = ("at least" if at_least else "within") if passed else ("below" if at_least else "above")
    culprit = f": the {blame} is to blame" if blame and not passed else ""
    return Check(name=name, passed=passed, reason=f"{name} is {value:.3g}, {relation} {limit:g}{culprit}", blame=blame)
