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
    rows: list[Row]  # those that pass come first

    @property
    def has_adapters(self) -> bool:
        return any(row.results.adapter is not None for row in self.rows)

    @property
    def tasks(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.results.tasks))

    @property
    def picks(self) -> dict[str, Row]:
        """Empty if nothing passes."""
        passing = [row for row in self.rows if row.results.passed]
        orders = {"fastest": ORDERS["speed"], "smallest": ORDERS["size"]} if passing else {}
        return {label: min(passing, key=lambda row: order(row.results)) for label, order in orders.items()}


@dataclass(frozen=True)
class Ranking:
    groups: list[Group]
    unfinished: list[tuple[Run, str]]  # with their settings


def _loss(results: Results) -> float:
    return float("inf") if results.kl is None else results.kl


ORDERS: dict[str, Callable[[Results], tuple[float, ...]]] = {
    "speed": lambda results: (-results.decode_tokens_per_s, _loss(results), results.engine_mb),
    "size": lambda results: (results.engine_mb, _loss(results), -results.decode_tokens_per_s),
    "kl": lambda results: (_loss(results), -results.decode_tokens_per_s, results.engine_mb),
}


def rank(runs: Sequence[Run], order: str = "speed") -> Ranking:
    alike: dict[str, list[tuple[Run, Results]]] = {}
    for run in runs:
        if run.results:
            alike.setdefault(_conditions(run.params, run.results), []).append((run, run.results))
    groups = []
    for title, members in alike.items():
        members.sort(key=lambda member: (not member[1].passed, ORDERS[order](member[1])))
        peers = [run for run, _ in members]
        rivals = [results for _, results in members]
        rows = [
            Row(run=run, results=results, settings=_settings(run, peers), pareto=_on_front(results, rivals))
            for run, results in members
        ]
        groups.append(Group(title, rows))
    return Ranking(groups, [(run, _settings(run, runs)) for run in runs if not run.results])


def _conditions(params: dict[str, Any], results: Results) -> str:
    batch, prompt, new = (params.get(f"benchmark.{key}") for key in ("batch_size", "prompt_tokens", "new_tokens"))
    return f"{params.get('model.source')} on {results.hardware}; batch {batch}, {prompt} + {new} tokens"


def _on_front(results: Results, rivals: Sequence[Results]) -> bool:
    """Whether no other build is at least as good in loss, speed and size, and better in one of them."""
    own = ORDERS["kl"](results)
    others = (ORDERS["kl"](rival) for rival in rivals)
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
