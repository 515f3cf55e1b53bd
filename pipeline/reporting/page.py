"""The report of one build: a single HTML file with no scripts and nothing to fetch."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.goldens.arrays import Batch, first_difference, read_batches
from pipeline.goldens.conversation import read_conversation
from pipeline.goldens.replay import Replay
from pipeline.manifest import Manifest
from pipeline.reporting.charts import Axis
from pipeline.reporting.rendering import render
from pipeline.reporting.widths import Widths
from pipeline.results import Quality, Speed, Verdict
from pipeline.runtime.runner import BASE
from pipeline.tasks.pairing import Pairs
from pipeline.text.tokenizer import Tokenizer

_DECADES_SHOWN = 4
_LAYERS_SHOWN = 8
_LAYERS_SPARED = 3
_FLIPS_SHOWN = 100  # of each task, in each direction


@dataclass(frozen=True, kw_only=True)
class Report:
    name: str
    target: str | None = None
    manifest: Manifest
    tokenizer: Tokenizer
    verdict: Verdict
    quality: Quality
    speed: Speed
    kl_plot: list[dict[str, Any]]
    layer_plot: list[dict[str, Any]]
    golden: Path
    reference_golden: Path  # absent if the reference is switched off
    approved: Replay | None
    tasks: dict[str, Pairs] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Pair:
    """Two answers to one prompt. Each is the text before the first differing token, that token, and the rest."""

    label: str
    prompt: str
    note: str
    expected: tuple[str, str, str] | None
    actual: tuple[str, str, str]


def report_page(report: Report) -> str:
    search = report.manifest.search
    curves: dict[str, list[tuple[float, float]]] = {}
    for row in report.kl_plot:
        curves.setdefault(row["comparison"], []).append((row["percentile"], row["kl"]))
    return render(
        "report.html",
        **vars(report),
        curves=curves,
        percentiles=Axis.linear("share of tokens, best to worst (%)", [100]),
        losses=_loss_axis([row["kl"] for row in report.kl_plot]) if curves else None,
        flips_shown=_FLIPS_SHOWN,
        layers=report.layer_plot[:_LAYERS_SHOWN],
        sparing=sparing(report.layer_plot, report.manifest.recipe.exclude),
        widths=Widths.of(search, report.quality, report.speed) if search else None,
        answers=list(_answers(report)),
        changes=list(_changes(report)),
        conversation=read_conversation(report.golden),
    )


def _loss_axis(losses: list[float]) -> Axis:
    """Some tokens lose next to nothing. Their decades would leave no room for the tokens that matter."""
    least = max(losses) / 10**_DECADES_SHOWN
    return Axis.decades("KL (nats)", [max(loss, least) for loss in losses])


def sparing(layers: list[dict[str, Any]], excluded: tuple[str, ...]) -> list[tuple[str, float]]:
    """Overrides that leave the worst layers unquantized, each with the share of the loss that it concerns."""
    # Only the output head has no block number in its name, and it has a setting of its own.
    blocks = [layer for layer in layers if re.search(r"\.\d+\.", layer["layer"])]
    head = [layer for layer in layers[:_LAYERS_SHOWN] if layer not in blocks]
    overrides = []
    if worst := blocks[:_LAYERS_SPARED]:
        names = [*excluded, *(layer["layer"] for layer in worst)]
        names = [json.dumps(name) if name in excluded or "*" in name else name for name in names]
        overrides.append((f"quantize.exclude=[{','.join(names)}]", sum(layer["share"] for layer in worst)))
    return overrides + [("quantize.head=none", layer["share"]) for layer in head]


def split_at(tokenizer: Tokenizer, ids: list[int], position: int | None) -> tuple[str, str, str]:
    """Prefixes are decoded, since a token alone may lose its leading blank or be part of a character."""
    whole = tokenizer.decode(ids, special_tokens=True)
    if position is None:
        return whole, "", ""
    prefixes = (tokenizer.decode(ids[:count], special_tokens=True) for count in (position, position + 1))
    start, end = (len(os.path.commonprefix([whole, prefix])) for prefix in prefixes)  # noqa: RUF071
    end = max(end, start + 1)
    return whole[:start], whole[start:end], whole[end:]


def _answers(report: Report) -> Iterator[Pair]:
    """The best beam of each row, the adapters' first. Rows that say the same thing again are left out."""
    found = report.quality.goldens.differences if report.quality.goldens else ()
    margins = {(at.adapter, at.case, at.batch, at.row): at.margin for at in found if not at.beam}
    references = read_batches(report.reference_golden) if report.reference_golden.is_dir() else []
    originals = {batch.name: batch.case for batch in references}
    seen = set()
    for batch in sorted(read_batches(report.golden), key=lambda batch: batch.adapter == BASE):
        beams = batch.sampling.num_beams
        theirs = originals.get(batch.name)
        for row, prompt in enumerate(batch.prompts):
            actual = batch.case.answers[row][0]
            expected = theirs.answers[row][0] if theirs else None
            if (key := repr((batch.adapter, beams, prompt, actual, expected))) in seen:
                continue
            seen.add(key)
            position = first_difference(expected, actual) if expected else None
            note = "" if expected is None else "equal" if position is None else f"parts at new token {position}"
            if position is not None and not batch.sampling.greedy:
                note = "sampled, so the two draw different random numbers"
            elif (margin := margins.get((batch.adapter, batch.case.name, batch.number, row))) is not None:
                note += f", where the original's margin is {margin:.3g} logits"
            yield Pair(
                label=_how_asked(batch),
                prompt=prompt,
                note=note,
                expected=split_at(report.tokenizer, expected, position) if expected else None,
                actual=split_at(report.tokenizer, actual, position),
            )


def _how_asked(batch: Batch) -> str:
    rows = len(batch.prompts)
    parts = [] if batch.adapter == BASE else [f"under lora-{batch.adapter}"]
    parts.append("asked alone" if rows == 1 else f"in a batch of {rows}")
    if batch.sampling.num_beams > 1:
        parts.append(f"the best of {batch.sampling.num_beams} beams")
    return ", ".join(parts)


def _changes(report: Report) -> Iterator[Pair]:
    for outcome in report.approved.outcomes if report.approved else ():
        if outcome.status != "equal":
            margin = "" if outcome.margin is None else f", where the engine's margin is {outcome.margin:.3g} logits"
            yield Pair(
                label=outcome.name,
                prompt=outcome.prompt,
                note=f"{outcome.status}: {outcome.cause or f'parts at new token {outcome.position}{margin}'}",
                expected=split_at(report.tokenizer, outcome.expected, outcome.position),
                actual=split_at(report.tokenizer, outcome.actual, outcome.position),
            )
