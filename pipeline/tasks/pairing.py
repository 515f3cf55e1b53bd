"""Compares two models' answers to the same samples, pair by pair."""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist, fmean

from pipeline.errors import ArtifactError
from pipeline.results import TaskScore
from pipeline.tasks.answers import Answer, Answers, read_answers
from pipeline.tasks.layout import ENGINE_ANSWERS, ORIGINAL_ANSWERS

SIGNIFICANCE = 0.05  # two-sided
POWER = 0.8


@dataclass(frozen=True)
class Pairs:
    """Of one task."""

    original: list[Answer]  # empty if the reference is switched off
    engine: list[Answer]

    @property
    def lost(self) -> list[tuple[Answer, Answer]]:
        return [
            (theirs, ours)
            for theirs, ours in zip(self.original, self.engine, strict=False)
            if ours.score < theirs.score
        ]

    @property
    def gained(self) -> list[tuple[Answer, Answer]]:
        return [
            (theirs, ours)
            for theirs, ours in zip(self.original, self.engine, strict=False)
            if ours.score > theirs.score
        ]

    @property
    def drop(self) -> float:
        """Rounded, so that 1 of 20 is 0.05 and no more."""
        return round(_mean(self.original) - _mean(self.engine), 12)

    @property
    def score(self) -> TaskScore:
        lost = len(self.lost)
        gained = len(self.gained)
        return TaskScore(
            original=_mean(self.original) if self.original else None,
            engine=_mean(self.engine),
            samples=len(self.engine),
            flips=lost + gained if self.original else None,
            p_value=p_value(lost, gained) if self.original else None,
        )

    def samples_needed(self, drop: float) -> int:
        """To tell a true drop of that size from chance, with flips that cancel out as common as they are here."""
        flips = min(drop + 2 * min(len(self.lost), len(self.gained)) / len(self.engine), 1)
        normal = NormalDist()
        spread = normal.inv_cdf(1 - SIGNIFICANCE / 2) * flips**0.5 + normal.inv_cdf(POWER) * (flips - drop**2) ** 0.5
        # The approximation fails for a huge drop: the exact test needs six flips in any case.
        return math.ceil(max(spread**2 / drop**2, 6 / drop))


def p_value(lost: int, gained: int) -> float:
    """McNemar's exact test: how often fair coins would give flips as one-sided as these, either way."""
    flips = lost + gained
    return min(2 * sum(math.comb(flips, count) for count in range(min(lost, gained) + 1)) / 2**flips, 1.0)


def pair_up(original: Answers, engine: Answers) -> dict[str, Pairs]:
    for name in original | engine if original else ():
        if [one.digest for one in original.get(name, ())] != [one.digest for one in engine.get(name, ())]:
            raise ArtifactError(
                f"The samples of {name} are not those that the original answered: its data set has changed.",
                "In a project, run `dvc repro --force --single-item task_reference`, and then `dvc repro`.",
            )
    return {name: Pairs(original.get(name, []), answers) for name, answers in engine.items()}


def read_pairs(folder: Path) -> dict[str, Pairs]:
    return pair_up(read_answers(folder / ORIGINAL_ANSWERS), read_answers(folder / ENGINE_ANSWERS))


def _mean(answers: list[Answer]) -> float:
    return fmean(answer.score for answer in answers)
