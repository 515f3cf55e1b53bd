"""A project's targets side by side, as a terminal table and as a page."""

import os
from collections.abc import Sequence

from pipeline.reporting.ranking import Run
from pipeline.reporting.rendering import number, one_line, percent, render
from pipeline.workspace import OVERVIEW, REPORT, Workspace

_IN_TERMINAL = ("model", "format", "engine", "verdict", "KL", "tokens/s", "MB")


def overview_text(runs: Sequence[Run]) -> str:
    facts = [_facts(run) for run in runs]
    rows = [["target", *_IN_TERMINAL]]
    rows += [[run.name, *(own.get(label, "-") for label in _IN_TERMINAL)] for run, own in zip(runs, facts, strict=True)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def overview_page(runs: Sequence[Run]) -> str:
    facts = {run.name: _facts(run) for run in runs}
    labels = dict.fromkeys(label for own in facts.values() for label in own)
    reports = {run.name: _report_link(run.name) for run in runs if run.results}
    return render("overview.html", runs=runs, facts=facts, labels=labels, reports=reports)


def _report_link(name: str) -> str:
    return os.path.relpath(Workspace.named(name).path(REPORT) / "index.html", OVERVIEW.parent)


def _facts(run: Run) -> dict[str, str]:
    """By label."""
    params = run.params
    facts = {
        "verdict": run.status,
        "model": params.get("model.source"),
        "adapters": ", ".join(params.get("lora.sources") or ()),
        "format": params.get("engine.gguf_type") or params.get("quantize.format"),
        "engine": params.get("engine.name"),
    }
    if found := run.results:
        facts |= {"KL": number(found.kl), "same top token": percent(found.top1)}
        facts |= {f"task {name}": percent(score) for name, score in found.tasks.items()}
        facts |= {
            "tokens/s": number(found.decode_tokens_per_s),
            "prefill, tokens/s": number(found.prefill_tokens_per_s),
            "MB": number(found.engine_mb),
            "memory, MB": number(found.peak_memory_mb),
            "timed on": found.hardware,
        }
    return {label: one_line(str(value)) for label, value in facts.items() if value}
