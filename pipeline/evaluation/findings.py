"""What a check measured. `evaluate` records findings, and `report` holds them to the limits of the day."""

from typing import Literal

from pipeline.records import Record

Blame = Literal["quantization", "engine"]
# What a finding's value is. `verdict.py` has the limit of each.
Measure = Literal[
    "faults",  # how many things are plainly wrong
    "share",  # an error, as a share of what is allowed
    "short_kl",  # from what the engine should give: the worst mean over a few positions in a row, in nats
    "long_kl",  # the same, over a few hundred positions
    "total_kl",  # likewise, but from the original model
    "logits",  # the worst difference of scores
]


class Finding(Record):
    name: str  # the kind of check, a dot, and the check
    measure: Measure
    value: float
    detail: str  # what was compared and, for the worst value, where
    blame: Blame | None = "engine"  # if it fails


class NotRun(Record):
    name: str
    reason: str


Result = Finding | NotRun


def faults(name: str, found: list[str], sound: str, blame: Blame = "engine") -> Finding:
    """`sound` says what holds if nothing was found."""
    distinct = list(dict.fromkeys(found))
    more = f" (and {len(distinct) - 1} more)" if len(distinct) > 1 else ""
    detail = distinct[0] + more if distinct else sound
    return Finding(name=name, measure="faults", value=len(distinct), detail=detail, blame=blame)


def worst(name: str, measure: Measure, values: dict[str, float], blame: Blame | None = "engine") -> Finding:
    """The largest of `values`, whose keys are the details."""
    detail = max(values, key=lambda key: values[key])
    return Finding(name=name, measure=measure, value=float(f"{values[detail]:.4g}"), detail=detail, blame=blame)
