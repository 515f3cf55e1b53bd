"""The few lines that end a run."""

from pathlib import Path
from typing import Any

from pipeline.goldens.arrays import read_batches
from pipeline.reporting.page import Findings


def summary(findings: Findings, files: dict[str, Path]) -> str:
    """With run-time adapters, the first one is what users get, so its answer and its loss come first."""
    manifest, quality, speed, verdict = findings.manifest, findings.quality, findings.speed, findings.verdict
    batches = read_batches(findings.golden)
    sample = next((batch for batch in batches if batch.adapter == 0), batches[0])
    rows = []
    if manifest.adapters:
        rows.append(("adapter", _one_line(manifest.adapters[0].source)))
    rows.append(("prompt", _one_line(sample.prompts[0])))
    rows.append(("answer", _one_line(sample.answers[0][0])))
    adapted = quality.get("adapters", {}).get("0")
    rows.append(("KL", _loss(adapted or quality)))
    if adapted:
        rows.append(("base KL", _loss(quality)))
    rows.append(("speed", _speed(speed)))
    rows.append(("size", f"{speed['engine_mb']:.0f} MB on disk, {speed['peak_memory_mb']:.0f} MB in memory"))
    rows += [(label, path.as_posix()) for label, path in files.items()]
    rows.append(("checked", _checked(verdict, quality)))
    reasons: dict[str, list[str]] = {}
    for skipped in verdict["not_run"]:
        reasons.setdefault(skipped["reason"], []).append(skipped["name"])
    rows += [("not run", f"{', '.join(names)}: {reason}") for reason, names in reasons.items()]
    rows += [("warning", _printable(warning)) for warning in verdict["warnings"]]
    title = f"{findings.name}, {manifest.recipe.format}, on {manifest.engine}"
    return "\n".join([title, *(f"  {label:<8}{text}" for label, text in rows)]) + "\n"


def _loss(metrics: dict[str, Any]) -> str:
    if "total" not in metrics:
        return "not measured"
    total = metrics["total"]
    parts = [f"{part} {metrics[part]['kl']:.2g}" for part in ("quantization", "engine") if part in metrics]
    split = f" ({', '.join(parts)})" if parts else ""
    return f"{total['kl']:.2g}{split}; the same top token at {total['top1']:.1%} of positions"


def _speed(speed: dict[str, Any]) -> str:
    rate = f"{speed['decode_tokens_per_s']:.0f} tokens/s"
    if speed.get("speedup_note"):
        return f"{rate}; no ratio to transformers: {speed['speedup_note']}"
    return f"{rate}, {speed['speedup']:.1f} times transformers" if "speedup" in speed else rate


def _checked(verdict: dict[str, Any], quality: dict[str, Any]) -> str:
    """The kinds of check that ran."""
    words = {"total": "fidelity", "engine": "fidelity", "speedup": "speed", "approved": "approved goldens"}
    if "positions" in quality:
        words["far"] = f"{quality['positions']['checked']} positions"
    kinds = [check["name"].partition(".")[0] for check in verdict["checks"]]
    ran = (kind for kind in kinds if kind != "approved" or verdict["approved_replayed"])
    return ", ".join(dict.fromkeys(words.get(kind, kind) for kind in ran))


def _printable(text: str) -> str:
    """Model output and names may hold control characters, which a terminal would obey."""
    return "".join(char if char.isprintable() else " " for char in text)


def _one_line(text: str) -> str:
    plain = " ".join(_printable(text).split())
    return plain if len(plain) <= 100 else plain[:97] + "..."
