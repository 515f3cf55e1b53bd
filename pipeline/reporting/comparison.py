"""A ranking as a terminal table, as CSV and as an HTML page."""

import csv
import io
from dataclasses import asdict, fields
from typing import Any

from pipeline.reporting.charts import Axis
from pipeline.reporting.ranking import Group, Ranking, Results, Row
from pipeline.reporting.rendering import interval, number, one_line, percent, render

_RIGHT_ALIGNED = ("KL", "top-1", "base KL", "tokens/s", "MB")
_ADAPTER_HEADINGS = ("measured with", "base KL")
# The CSV file has these after `apply`, so that its other columns keep their places.
_LATER_FIELDS = ("adapter", "base_kl", "base_top1", "kl_low", "kl_high")
_STARTS_A_FORMULA = ("=", "+", "-", "@")
_KL_RANGE = 1000  # of the charts; one build in floats would otherwise push all the others to the top


def comparison_text(ranking: Ranking) -> str:
    blocks = [_group_text(group) for group in ranking.groups]
    if ranking.groups:
        requirement = ranking.groups[0].requirement
        blocks.append(
            f"* is on the Pareto front: it {requirement}, and no other that does is better in KL, speed and size."
        )
    if ranking.unfinished:
        lines = [one_line(f"  {run.name} ({settings}): {run.status}") for run, settings in ranking.unfinished]
        blocks.append("\n".join(["Without results:", *lines]))
    return "\n\n".join(blocks)


def _group_text(group: Group) -> str:
    rows = [_cells(row, group.tasks) for row in group.rows]
    headings = [heading for heading in rows[0] if group.has_adapters or heading not in _ADAPTER_HEADINGS]
    columns = []
    for heading in headings:
        cells = [heading, *(one_line(row[heading]) for row in rows)]
        align = str.rjust if heading in (*_RIGHT_ALIGNED, *map(_task_heading, group.tasks)) else str.ljust
        width = max(map(len, cells))
        columns.append([align(cell, width) for cell in cells])
    lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
    picks = [
        f"The {label} that {group.requirement} is {row.run.name}: {row.run.apply}" for label, row in group.picks.items()
    ]
    return "\n".join([one_line(group.title), *lines, *(picks or [f"None of these {group.requirement}."])])


def _cells(row: Row, tasks: list[str]) -> dict[str, str]:
    found = row.results
    return {
        "": "*" if row.pareto else "",
        "experiment": row.run.name,
        "verdict": row.run.status,
        "KL": number(found.kl),
        "95% interval": interval(found.kl_low, found.kl_high),
        "top-1": percent(found.top1),
        "measured with": found.measured_with,
        "base KL": number(found.base_kl),
        **{_task_heading(name): percent(found.tasks.get(name)) for name in tasks},
        "tokens/s": number(found.decode_tokens_per_s),
        "MB": number(found.engine_mb),
        "settings": row.settings,
    }


def _task_heading(name: str) -> str:
    """A task may have the name of another column."""
    return f"tasks.{one_line(name)}"


def comparison_csv(ranking: Ranking) -> str:
    measured = [
        field.name for field in fields(Results) if field.name not in ("passed", "reasons", "tasks", *_LATER_FIELDS)
    ]
    text = io.StringIO()
    columns = [
        "experiment",
        "status",
        "settings",
        "group",
        "rank",
        "pareto",
        "pick",
        *measured,
        "apply",
        *_LATER_FIELDS,
        *dict.fromkeys(_task_heading(name) for group in ranking.groups for name in group.tasks),
    ]
    writer = csv.DictWriter(text, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for group in ranking.groups:
        for rank, row in enumerate(group.rows, 1):
            pick = " ".join(label.replace(" ", "_") for label, picked in group.picks.items() if picked is row)
            place = {"group": group.title, "rank": rank, "pareto": row.pareto, "pick": pick}
            named = {"experiment": row.run.name, "status": row.run.status, "apply": row.run.apply}
            scores = {_task_heading(name): score for name, score in row.results.tasks.items()}
            writer.writerow(_as_text(asdict(row.results) | scores | place | named | {"settings": row.settings}))
    for run, settings in ranking.unfinished:
        writer.writerow(_as_text({"experiment": run.name, "status": run.status, "settings": settings}))
    return text.getvalue()


def _as_text(row: dict[str, Any]) -> dict[str, Any]:
    """A spreadsheet runs a cell that looks like a formula, quoted or not, unless an apostrophe comes first."""

    def cell(text: str) -> str:
        plain = one_line(text)
        return f"'{plain}" if plain.lstrip().startswith(_STARTS_A_FORMULA) else plain

    return {column: cell(value) if isinstance(value, str) else value for column, value in row.items()}


def comparison_page(ranking: Ranking) -> str:
    return render("comparison.html", ranking=ranking, axes=[_axes(group) for group in ranking.groups])


def _axes(group: Group) -> dict[str, Axis]:
    """By the field of `Results` that each shows; none if no loss was measured."""
    found = [row.results for row in group.rows]
    if not (losses := [results.kl for results in found if results.kl is not None]):
        return {}
    least = max(losses) / _KL_RANGE
    return {
        "kl": Axis.decades("KL (nats); lower is better", [max(loss, least) for loss in losses]),
        "decode_tokens_per_s": Axis.linear("decode (tokens/s)", [results.decode_tokens_per_s for results in found]),
        "engine_mb": Axis.around("size (MB)", [results.engine_mb for results in found]),
    }
