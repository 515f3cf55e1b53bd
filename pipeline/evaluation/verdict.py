"""Judges the measurements against the limits, and says which step is to blame."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pipeline.evaluation.findings import Blame, Finding, NotRun
from pipeline.records import Record
from pipeline.specs import Thresholds

_NO_REFERENCE = "the reference is switched off"


class Check(Record):
    name: str
    passed: bool
    reason: str
    blame: Blame | None = None  # on failure, where that can be told


def judge(
    quality: dict[str, Any],
    speed: dict[str, Any],
    limits: Thresholds,
    approved: Check | None = None,
    warnings: Sequence[str] = (),
) -> dict[str, Any]:
    """The content of `verdict.json`. `reasons` are the failures if there are any, else every check."""
    measured = "total" in quality
    findings = [_judged(Finding.parse(finding), limits) for finding in quality["findings"]]
    results = [*_fidelity(quality, limits, findings), *findings, *map(NotRun.parse, quality["not_run"])]
    results += _speed(speed, limits)
    results.append(approved or _no_approved(limits))
    checks = [result for result in results if isinstance(result, Check)]
    failed = [check for check in checks if not check.passed]
    notes = [] if measured else [f"Fidelity was not measured: {_NO_REFERENCE}"]
    return {
        "passed": not failed,
        "fidelity_measured": measured,
        "approved_replayed": approved is not None,
        "blame": sorted({check.blame for check in failed if check.blame}),
        "reasons": [check.reason for check in failed or checks] + notes,
        "checks": [(replace(check, blame=None) if check.passed else check).plain() for check in checks],
        "not_run": [result.plain() for result in results if isinstance(result, NotRun)],
        "warnings": list(warnings),
    }


def finding_limit(finding: Finding, limits: Thresholds) -> float:
    """Multiples of the limits on the two mean KLs."""
    return {
        "faults": 0.0,
        "share": 1.0,
        "long_kl": 1.5 * limits.engine_noise,
        "short_kl": 6 * limits.engine_noise,
        "total_kl": 2 * limits.total_noise,
        # A KL of k is what noise of sqrt(2 k) in each logit causes.
        "logits": 5 * (2 * limits.engine_noise) ** 0.5,
    }[finding.measure]


def _judged(finding: Finding, limits: Thresholds) -> Check:
    if finding.measure != "faults":
        return _bound(finding.name, finding.value, finding_limit(finding, limits), finding.blame, finding.detail)
    passed = not finding.value
    reason = f"{finding.name}: {finding.detail}{_culprit(passed, finding.blame)}"
    return Check(name=finding.name, passed=passed, reason=reason, blame=finding.blame)


def _fidelity(quality: dict[str, Any], limits: Thresholds, findings: list[Check]) -> Iterator[Check | NotRun]:
    if "total" not in quality:
        yield from (NotRun(name=name, reason=_NO_REFERENCE) for name in ("total", "engine", "weights", "far"))
        return
    for key in ("max_total_kl", "min_total_top1", "max_engine_kl"):
        if getattr(limits, key) is None:
            yield NotRun(name=key[4:].replace("_", "."), reason=f"gate.{key}=null switches it off")
    # Wrong weights move the simulation too, so the split of the loss says nothing of who made them wrong.
    weights = next((check.blame for check in findings if check.name.startswith("weights") and not check.passed), None)
    for uid, metrics in quality.get("adapters", {}).items():
        yield from _means(metrics, limits, f"adapters.{uid}.", weights)
    yield from _means(quality, limits, "", weights)
    goldens = quality["goldens"]
    if limits.equal_tokens and goldens["compared"]:
        passed = not goldens["differences"]
        reason = f"{goldens['equal']} of {goldens['compared']} golden answers equal transformers'; at float32 all must"
        yield Check(name="goldens", passed=passed, reason=reason, blame=weights or "engine")
    positions = quality.get("positions")
    if positions and positions["checked"] < positions["built"]:
        reason = f"the checks reached {positions['checked']} of the engine's {positions['built']} positions"
        yield NotRun(name="far.end", reason=reason)


def _means(metrics: dict[str, Any], limits: Thresholds, prefix: str, blame: Blame | None) -> Iterator[Check]:
    if "engine" in metrics:
        if limits.max_engine_kl is not None:
            yield _bound(f"{prefix}engine.kl", metrics["engine"]["kl"], limits.max_engine_kl, "engine")
        # An engine that is beyond its own noise explains the total, however much the recipe adds.
        engine_first = metrics["engine"]["kl"] > min(metrics["quantization"]["kl"], limits.engine_noise)
        blame = blame or ("engine" if engine_first else "quantization")
    total = metrics["total"]
    if limits.max_total_kl is not None:
        yield _bound(f"{prefix}total.kl", total["kl"], limits.max_total_kl, blame)
    if limits.min_total_top1 is not None:
        yield _bound(f"{prefix}total.top1", total["top1"], limits.min_total_top1, blame, at_least=True)


def _speed(speed: dict[str, Any], limits: Thresholds) -> Iterator[Check]:
    if limits.min_speedup is None:
        return
    if speed["speedup"] is None:
        again = "To time it again: dvc repro --force --single-item benchmark && dvc repro"
        reason = f"gate.min_speedup cannot be checked: {speed['speedup_note']}. {again}"
        yield Check(name="speedup", passed=False, reason=reason)
    else:
        yield _bound("speedup", speed["speedup"], limits.min_speedup, "engine", at_least=True)


def _no_approved(limits: Thresholds) -> Check | NotRun:
    if not limits.require_approved:
        return NotRun(name="approved", reason="no approved goldens apply to this build")
    reason = "gate.require_approved is on, and no approved goldens apply. `enginesmith approve` keeps this build's"
    return Check(name="approved", passed=False, reason=reason)


def _bound(
    name: str, value: float, limit: float, blame: Blame | None, detail: str = "", *, at_least: bool = False
) -> Check:
    passed = value >= limit if at_least else value <= limit
    relation = ("at least" if at_least else "within") if passed else ("below" if at_least else "above")
    detail = f" ({detail})" if detail else ""
    reason = f"{name} is {value:.3g}, {relation} {limit:.3g}{detail}{_culprit(passed, blame)}"
    return Check(name=name, passed=passed, reason=reason, blame=blame)


def _culprit(passed: bool, blame: Blame | None) -> str:
    return f": the {blame} is to blame" if blame and not passed else ""
