"""Holds each task's drop to its limit, and says what so many samples can tell."""

from collections.abc import Iterator, Mapping

from pipeline.results import Blame, Check, NotRun
from pipeline.tasks.pairing import SIGNIFICANCE, Pairs

_NAMED = 5


def judge_tasks(tasks: Mapping[str, Pairs], limit: float | None, blame: Blame | None) -> Iterator[Check | NotRun]:
    for name, pairs in tasks.items():
        if not pairs.original:
            yield NotRun(name=f"tasks.{name}", reason="the reference is switched off")
        elif limit is None:
            yield NotRun(name=f"tasks.{name}", reason="gate.max_task_drop=null switches it off")
        else:
            yield task_check(name, pairs, limit, blame)


def task_warnings(tasks: Mapping[str, Pairs], limit: float | None) -> Iterator[str]:
    for name, pairs in tasks.items():
        if limit is not None and (original := pairs.score.original) is not None and original <= limit:
            yield f"The original scores {original:.1%} on {name}, so no engine could fail that task."


def task_check(name: str, pairs: Pairs, limit: float, blame: Blame | None = None) -> Check:
    score = pairs.score
    passed = pairs.drop <= limit
    sentences = [
        f"tasks.{name} goes from {score.original:.1%} to {score.engine:.1%}: a drop of {max(pairs.drop, 0):.3g}, "
        f"{'within' if passed else 'above'} {limit:.3g}"
        + (f": the {blame} is to blame" if blame and not passed else ""),
        *([] if passed else [_lost(pairs)]),
        *_certainty(pairs, limit),
    ]
    return Check(name=f"tasks.{name}", passed=passed, reason=". ".join(sentences), blame=blame)


def samples_note(pairs: Pairs, drop: float) -> str:
    samples = len(pairs.engine)
    needed = pairs.samples_needed(drop)
    if samples >= needed:
        return f"{samples} samples can tell a drop of {drop:.3g} from chance"
    return f"{samples} samples are too few to tell a drop of {drop:.3g} from chance; about {needed} could"


def _lost(pairs: Pairs) -> str:
    named = [f"{ours.sample}, {_short(ours.prompt)} got {_short(ours.text)}" for _, ours in pairs.lost[:_NAMED]]
    more = f"; and {len(pairs.lost) - _NAMED} more" if len(pairs.lost) > _NAMED else ""
    return f"Lost: {'; '.join(named)}{more}"


def _certainty(pairs: Pairs, limit: float) -> Iterator[str]:
    if (p_value := pairs.score.p_value) is not None and pairs.drop > 0:
        yield f"That drop {'is beyond' if p_value < SIGNIFICANCE else 'could be'} chance (p = {p_value:.2g})"
    if (drop := limit or pairs.drop) > 0:
        yield samples_note(pairs, drop)


def _short(text: str) -> str:
    """As a Python literal, so that no control character reaches a terminal."""
    line = " ".join(text.split())
    return repr(line if len(line) <= 60 else f"{line[:57]}...")
