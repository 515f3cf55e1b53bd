"""The few lines that end a run."""

from pathlib import Path

from pipeline.evaluation.tasks import samples_note
from pipeline.goldens.arrays import read_batches
from pipeline.reporting.page import Report
from pipeline.results import AssistantDistance, Loss, Quality, Speed, Verdict
from pipeline.tasks.pairing import Pairs


def summary(report: Report, files: dict[str, Path]) -> str:
    """With run-time adapters, the first one is what users get, so its answer and its loss come first."""
    manifest = report.manifest
    speed = report.speed
    losses = report.quality.losses
    batches = read_batches(report.golden)
    sample = next((batch for batch in batches if batch.adapter == 0), batches[0])
    rows = []
    if manifest.adapters:
        rows.append(("adapter", _one_line(manifest.adapters[0].source)))
    rows.append(("prompt", _one_line(sample.prompts[0])))
    rows.append(("answer", _one_line(sample.answers[0][0])))
    first = losses.get(0) or losses.get(None)
    rows.append(("KL", _loss(first)))
    if first and first.assistant:
        rows.append(("chat KL", _assistant_loss(first.assistant)))
    if 0 in losses:
        rows.append(("base KL", _loss(losses[None])))
    rows += [("task", _task(name, pairs, report.verdict)) for name, pairs in report.tasks.items()]
    rows.append(("speed", _speed(speed)))
    rows.append(("size", f"{speed.engine_mb:.0f} MB on disk, {speed.peak_memory_mb:.0f} MB in memory"))
    rows += [(label, path.as_posix()) for label, path in files.items()]
    rows.append(("checked", _checked(report.verdict, report.quality)))
    reasons: dict[str, list[str]] = {}
    for skipped in report.verdict.not_run:
        reasons.setdefault(skipped.reason, []).append(skipped.name)
    rows += [("not run", f"{', '.join(names)}: {reason}") for reason, names in reasons.items()]
    rows += [("note", _printable(note)) for note in manifest.notes]
    rows += [("warning", _printable(warning)) for warning in report.verdict.warnings]
    title = f"{report.name}, {manifest.recipe.format}, on {manifest.engine}"
    if report.target:
        title = f"{report.target}: {title}"
    return "\n".join([title, *(f"  {label:<8}{text}" for label, text in rows)]) + "\n"


def _loss(loss: Loss | None) -> str:
    if loss is None:
        return "not measured"
    split = ""
    if loss.quantization and loss.engine:
        split = f" (quantization {loss.quantization.kl:.2g}, engine {loss.engine.kl:.2g})"
    return f"{loss.total.kl:.2g}{split}; the same top token at {loss.total.top1:.1%} of positions"


def _assistant_loss(loss: AssistantDistance) -> str:
    return f"{loss.kl:.2g} over the assistant's {loss.tokens} tokens; the same top token at {loss.top1:.1%} of them"


def _task(name: str, pairs: Pairs, verdict: Verdict) -> str:
    score = pairs.score
    own = f"{_printable(name)}: {score.engine:.1%}"
    if score.original is None:
        return f"{own} of {score.samples} samples"
    flips = f"{len(pairs.lost)} lost and {len(pairs.gained)} gained, p = {score.p_value:.2g}"
    samples = samples_note(pairs, verdict.max_task_drop) if verdict.max_task_drop else f"{score.samples} samples"
    return f"{own}, the original {score.original:.1%} ({flips}); {samples}"


def _speed(speed: Speed) -> str:
    rate = f"{speed.decode_tokens_per_s:.0f} tokens/s"
    if speed.speedup_note:
        return f"{rate}; no ratio to transformers: {speed.speedup_note}"
    return rate if speed.speedup is None else f"{rate}, {speed.speedup:.1f} times transformers"


def _checked(verdict: Verdict, quality: Quality) -> str:
    """The kinds of check that ran."""
    words = {"total": "fidelity", "engine": "fidelity", "speedup": "speed", "approved": "approved goldens"}
    if quality.positions:
        words["far"] = f"{quality.positions.checked} positions"
    kinds = [check.name.partition(".")[0] for check in verdict.checks]
    ran = (kind for kind in kinds if kind != "approved" or verdict.approved_replayed)
    return ", ".join(dict.fromkeys(words.get(kind, kind) for kind in ran))


def _printable(text: str) -> str:
    """Model output and names may hold control characters, which a terminal would obey."""
    return "".join(char if char.isprintable() else " " for char in text)


def _one_line(text: str) -> str:
    plain = " ".join(_printable(text).split())
    return plain if len(plain) <= 100 else plain[:97] + "..."
