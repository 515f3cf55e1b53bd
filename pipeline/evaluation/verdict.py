"""Judges the measurements against the limits, and says which step is to blame."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from pipeline.evaluation.tasks import judge_tasks, task_warnings
from pipeline.results import Blame, Check, Finding, Loss, NotRun, Quality, Speed, Verdict
from pipeline.specs import Thresholds
from pipeline.tasks.pairing import Pairs

_NO_REFERENCE = "the reference is switched off"
_FROM_THE_SIMULATION = ("engine.kl", ".stretches", "far.engine", "goldens.logits")


def judge(
    quality: Quality,
    speed: Speed,
    limits: Thresholds,
    approved: Check | None = None,
    warnings: Sequence[str] = (),
    tasks: Mapping[str, Pairs] | None = None,
) -> Verdict:
    tasks = tasks or {}
    measured = quality.total is not None
    findings = [_judged(finding, limits) for finding in quality.findings]
    results = [*_fidelity(quality, limits, findings), *findings, *quality.not_run, *_speed(speed, limits)]
    results += _budget(quality, speed, limits)
    results += judge_tasks(tasks, limits.max_task_drop, _task_blame(quality, results))
    results.append(approved or _no_approved(limits))
    checks = [result for result in results if isinstance(result, Check)]
    failed = [check for check in checks if not check.passed]
    notes = [] if measured else [f"Fidelity was not measured: {_NO_REFERENCE}"]
    return Verdict(
        passed=not failed,
        fidelity_measured=measured,
        approved_replayed=approved is not None,
        blame=tuple(sorted({check.blame for check in failed if check.blame})),
        reasons=(*(check.reason for check in failed or checks), *notes),
        checks=tuple(replace(check, blame=None) if check.passed else check for check in checks),
        not_run=tuple(result for result in results if isinstance(result, NotRun)),
        warnings=(*warnings, *task_warnings(tasks, limits.max_task_drop), *_hints(failed, limits)),
        max_task_drop=limits.max_task_drop if tasks else None,
    )


def _hints(failed: Sequence[Check], limits: Thresholds) -> Iterator[str]:
    if limits.could_be_strict and any(check.name.endswith(_FROM_THE_SIMULATION) for check in failed):
        yield "The engine holds some numbers in 16 bits, which a few models cannot bear. Try engine.dtype=float32."


def _task_blame(quality: Quality, results: Sequence[Check | NotRun]) -> Blame | None:
    """An engine that fails another check; otherwise the step that causes most of the loss."""
    if any(isinstance(result, Check) and not result.passed and result.blame == "engine" for result in results):
        return "engine"
    loss = next(iter(quality.losses.values()), None)
    if not (loss and loss.quantization and loss.engine):
        return None
    return "quantization" if loss.quantization.kl > loss.engine.kl else "engine"


def finding_limit(finding: Finding, limits: Thresholds) -> float:
    """Multiples of the limits on the two mean KLs: the worst of many short stretches lies well above their mean.

    They rest on `benchmarks/tolerances.py`. docs/benchmarks.md has the share of each that sound builds use.
    """
    return {
        "faults": 0.0,
        "share": 1.0,
        "long_kl": 1.5 * limits.engine_noise,
        "short_kl": 6 * max(limits.engine_noise, limits.stretch_noise),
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


def _fidelity(quality: Quality, limits: Thresholds, findings: list[Check]) -> Iterator[Check | NotRun]:
    if quality.total is None:
        yield from (NotRun(name=name, reason=_NO_REFERENCE) for name in ("total", "engine", "weights", "far"))
        return
    for key in ("max_total_kl", "min_total_top1", "max_engine_kl"):
        if getattr(limits, key) is None:
            yield NotRun(name=key[4:].replace("_", "."), reason=f"gate.{key}=null switches it off")
    # Wrong weights move the simulation too, so the split of the loss says nothing of who made them wrong.
    weights = next((check.blame for check in findings if check.name.startswith("weights") and not check.passed), None)
    for uid, loss in quality.losses.items():
        yield from _means(loss, limits, "" if uid is None else f"adapters.{uid}.", weights)
    goldens = quality.goldens
    if limits.equal_tokens and goldens and goldens.compared:
        reason = f"{goldens.equal} of {goldens.compared} golden answers equal transformers'; at float32 all must"
        yield Check(name="goldens", passed=not goldens.differences, reason=reason, blame=weights or "engine")
    positions = quality.positions
    if positions and positions.checked < positions.built:
        reason = f"the checks reached {positions.checked} of the engine's {positions.built} positions"
        yield NotRun(name="far.end", reason=reason)


def _means(loss: Loss, limits: Thresholds, prefix: str, blame: Blame | None) -> Iterator[Check]:
    if loss.engine and loss.quantization:
        if limits.max_engine_kl is not None:
            yield _bound(f"{prefix}engine.kl", loss.engine.kl, limits.max_engine_kl, "engine")
        # An engine that is beyond its own noise explains the total, however much the recipe adds.
        engine_first = loss.engine.kl > min(loss.quantization.kl, limits.engine_noise)
        blame = blame or ("engine" if engine_first else "quantization")
    if limits.max_total_kl is not None:
        yield _bound(f"{prefix}total.kl", loss.total.kl, limits.max_total_kl, blame)
    if limits.min_total_top1 is not None:
        yield _bound(f"{prefix}total.top1", loss.total.top1, limits.min_total_top1, blame, at_least=True)


def _budget(quality: Quality, speed: Speed, limits: Thresholds) -> Iterator[Check]:
    if limits.max_mb is not None:
        yield _bound("budget.mb", speed.engine_mb, limits.max_mb, "quantization", "engine_mb against quantize.max_mb")
    if limits.max_quantization_kl is None:
        return
    if quality.quantization is None:
        yield Check(name="budget.kl", passed=False, reason="quantize.max_kl cannot be checked without a simulation")
    else:
        detail = "quantization.kl on the evaluation text, against quantize.max_kl"
        yield _bound("budget.kl", quality.quantization.kl, limits.max_quantization_kl, "quantization", detail)


def _speed(speed: Speed, limits: Thresholds) -> Iterator[Check]:
    if limits.min_speedup is None:
        return
    if speed.speedup is None:
        again = "To time it again: dvc repro --force --single-item benchmark && dvc repro"
        reason = f"gate.min_speedup cannot be checked: {speed.speedup_note}. {again}"
        yield Check(name="speedup", passed=False, reason=reason)
    else:
        yield _bound("speedup", speed.speedup, limits.min_speedup, "engine", at_least=True)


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
