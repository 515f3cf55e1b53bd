"""Makes the findings of a check."""

from pipeline.results import Blame, Finding, Measure, NotRun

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
