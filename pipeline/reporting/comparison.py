"""A ranking as a terminal table, as CSV and as an HTML page."""

import csv
import io
from collections.abc import Sequence
from dataclasses import asdict, fields

from pipeline.reporting.charts import Axis
from pipeline.reporting.ranking import Group, Ranking, Results
from pipeline.reporting.rendering import number, percent, render

_HEADINGS = ("", "experiment", "verdict", "KL", "top-1", "tokens/s", "MB", "settings")
_RIGHT = range(3, 7)


def comparison_text(ranking: Ranking) -> str:
    blocks = [_group_text(group) for group in ranking.groups]
    if ranking.groups:
        blocks.append("* is on the Pareto front: no other build in its table beats it in KL, speed and size at once.")
    if ranking.unfinished:
        lines = [f"  {run.name} ({settings}): {run.status}" for run, settings in ranking.unfinished]
        blocks.append("\n".join(["Without results:", *lines]))
    return "\n\n".join(blocks)


def _group_text(group: Group) -> str:
    table: list[Sequence[str]] = [_HEADINGS]
    for row in group.rows:
        found = row.results
        figures = number(found.kl), percent(found.top1), number(found.decode_tokens_per_s), number(found.engine_mb)
        table.append(("*" * row.pareto, row.run.name, row.run.status, *figures, row.settings))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join((cell.rjust if at in _RIGHT else cell.ljust)(widths[at]) for at, cell in enumerate(cells)).rstrip()
        for cells in table
    ]
    picks = [f"The {label} that passes is {row.run.name}: {row.run.apply}" for label, row in group.picks.items()]
    return "\n".join([group.title, *lines, *(picks or ["None of these passes."])])


def comparison_csv(ranking: Ranking) -> str:
    measured = [field.name for field in fields(Results) if field.name not in ("passed", "reasons")]
    text = io.StringIO()
    columns = ["experiment", "status", "settings", "group", "rank", "pareto", "pick", *measured, "apply"]
    writer = csv.DictWriter(text, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for group in ranking.groups:
        for rank, row in enumerate(group.rows, 1):
            pick = " ".join(label for label, picked in group.picks.items() if picked is row)
            place = {"group": group.title, "rank": rank, "pareto": row.pareto, "pick": pick}
            named = {"experiment": row.run.name, "status": row.run.status, "apply": row.run.apply}
            writer.writerow(asdict(row.results) | place | named | {"settings": row.settings})
    for run, settings in ranking.unfinished:
        writer.writerow({"experiment": run.name, "status": run.status, "settings": settings})
    return text.getvalue()


def comparison_page(ranking: Ranking) -> str:
    return render("comparison.html", ranking=ranking, axes=[_axes(group) for group in ranking.groups])


def _axes(group: Group) -> dict[str, Axis]:
    """By the field of `Results` that each shows; none if no loss was measured."""
    found = [row.results for row in group.rows]
    if not (losses := [results.kl for results in found if results.kl is not None]):
        return {}
    return {
        "kl": Axis.decades("KL (nats); lower is better", losses),
        "decode_tokens_per_s": Axis.linear("decode (tokens/s)", [results.decode_tokens_per_s for results in found]),
        "engine_mb": Axis.linear("size (MB)", [results.engine_mb for results in found]),
    }
