"""Ranks builds. Only those of one model, timed in one way on one kind of hardware, are set against each other."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Results:
    passed: bool
    reasons: list[str]
    kl: float | None  # None with the reference switched off
    kl_low: float | None = None  # the 95% interval of `kl`
    kl_high: float | None = None
    top1: float | None
    decode_tokens_per_s: float
    prefill_tokens_per_s: float
    engine_mb: float
    peak_memory_mb: float
    hardware: str
    # With a run-time adapter `kl` and `top1` are the first adapter's, and these are the base model's.
    adapter: int | None = None
    base_kl: float | None = None
    base_top1: float | None = None
    tasks: dict[str, float] = field(default_factory=dict)  # the engine's score on each

    @property
    def measured_with(self) -> str:
        return "no run-time adapter" if self.adapter is None else f"adapter {self.adapter}"


@dataclass(frozen=True, kw_only=True)
class Run:
    name: str
    apply: str  # the command that brings it into the workspace
    params: dict[str, Any]  # by dotted key
    results: Results | None
    status: str  # `passed`, `failed`, or why there are no results


@dataclass(frozen=True, kw_only=True)
class Row:
    run: Run
    results: Results
    settings: str
    pareto: bool


@dataclass(frozen=True)
class Group:
    title: str
    rows: list[Row]  # the candidates come first
    max_mb: float | None

    @property
    def has_adapters(self) -> bool:
        return any(row.results.adapter is not None for row in self.rows)

    @property
    def tasks(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.results.tasks))

    @property
    def requirement(self) -> str:
        return "passes" if self.max_mb is None else f"passes within {self.max_mb:g} MB"

    @property
    def picks(self) -> dict[str, Row]:
        """Empty if nothing meets the requirement."""
        candidates = [row for row in self.rows if _is_candidate(row.results, self.max_mb)]
        measured = [row for row in candidates if row.results.kl is not None]
        contests = {
            "fastest": ("speed", candidates),
            "smallest": ("size", candidates),
            "most accurate": ("kl", measured),
        }
        return {
            label: min(rows, key=lambda row: ORDERS[order](row.results))
            for label, (order, rows) in contests.items()
            if rows
        }


@dataclass(frozen=True)
class Ranking:
    groups: list[Group]
    unfinished: list[tuple[Run, str]]  # with their settings


def _is_candidate(results: Results, max_mb: float | None) -> bool:
    return results.passed and (max_mb is None or results.engine_mb <= max_mb)


def _loss(results: Results) -> float:
    return float("inf") if results.kl is None else results.kl


ORDERS: dict[str, Callable[[Results], tuple[float, ...]]] = {
    "speed": lambda results: (-results.decode_tokens_per_s, _loss(results), results.engine_mb),
    "size": lambda results: (results.engine_mb, _loss(results), -results.decode_tokens_per_s),
    "kl": lambda results: (_loss(results), -results.decode_tokens_per_s, results.engine_mb),
}


def rank(runs: Sequence[Run], order: str = "speed", max_mb: float | None = None) -> Ranking:
    alike: dict[str, list[tuple[Run, Results]]] = {}
    for run in runs:
        if run.results:
            alike.setdefault(_conditions(run.params, run.results), []).append((run, run.results))
    groups = []
    for title, members in alike.items():
        members.sort(key=lambda member: ORDERS[order](member[1]))
        members.sort(key=lambda member: (not member[1].passed, not _is_candidate(member[1], max_mb)))
        peers = [run for run, _ in members]
        candidates = [results for _, results in members if _is_candidate(results, max_mb)]
        rows = [
            Row(run=run, results=results, settings=_settings(run, peers), pareto=_on_front(results, candidates))
            for run, results in members
        ]
        groups.append(Group(title, rows, max_mb))
    return Ranking(groups, [(run, _settings(run, runs)) for run in runs if not run.results])


def _conditions(params: dict[str, Any], results: Results) -> str:
    batch, prompt, new = (params.get(f"benchmark.{key}") for key in ("batch_size", "prompt_tokens", "new_tokens"))
    return f"{params.get('model.source')} on {results.hardware}; batch {batch}, {prompt} + {new} tokens"


def _on_front(results: Results, candidates: Sequence[Results]) -> bool:
    """Whether it is a candidate, and no other is at least as good in loss, speed and size, and better in one."""
    if results not in candidates:
        return False
    own = ORDERS["kl"](results)
    others = (ORDERS["kl"](rival) for rival in candidates)
    return not any(other != own and all(a <= b for a, b in zip(other, own, strict=True)) for other in others)


def _settings(run: Run, peers: Sequence[Run]) -> str:
    """Its format and engine, and each value that the peers disagree on, unless it is the usual one or unset."""
    shown = []
    for key, value in run.params.items():
        values = [peer.params[key] for peer in peers if key in peer.params]
        usual = 2 * values.count(value) > len(values)
        if not usual and key not in ("quantize.format", "engine.name") and value not in ("auto", "none", None, []):
            shown.append(f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}")
    return " ".join([str(run.params.get("quantize.format")), str(run.params.get("engine.name")), *shown])
