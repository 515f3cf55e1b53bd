"""The outcome of a replay, as text for a terminal and as JUnit XML."""

from collections.abc import Iterable
from xml.etree import ElementTree

from pipeline.goldens.replay import Outcome, Replay
from pipeline.text.tokenizer import Tokenizer


def rule(replay: Replay) -> str:
    if replay.tolerance is None:
        return "Rule: every token must be equal."
    return (
        f"Rule: near-ties pass. Fed the expected answer, the engine must score each of its tokens within "
        f"{replay.tolerance:g} logits of one that it could pick; for a beam, the mean log-probabilities of the two "
        "answers must be that close."
    )


def describe(outcome: Outcome, tokenizer: Tokenizer) -> str:
    """Texts are shown as Python literals, so that no control character reaches a terminal or an XML file."""
    rows = {"prompt": repr(outcome.prompt)}
    if outcome.cause:
        rows["cause"] = outcome.cause
    if (position := outcome.position) is not None:
        expected, actual = (_token(ids, position, tokenizer) for ids in (outcome.expected, outcome.actual))
        rows["token"] = f"new token {position}: expected {expected}, got {actual}"
    if outcome.shortfall is not None:
        there = "" if outcome.margin is None else f"{outcome.margin:.4f} logits there; "
        rows["margin"] = f"{there}the answer as a whole falls short by {outcome.shortfall:.4f}"
    rows["expected"] = repr(tokenizer.decode(outcome.expected))
    rows["got"] = repr(tokenizer.decode(outcome.actual))
    return "\n".join([f"{outcome.name}: {outcome.status}", *(f"  {label:<10}{text}" for label, text in rows.items())])


def _token(ids: list[int], position: int, tokenizer: Tokenizer) -> str:
    if position >= len(ids):
        return "nothing more"
    return f"{tokenizer.decode(ids[position : position + 1], special_tokens=True)!r} (id {ids[position]})"


def junit(replay: Replay, tokenizer: Tokenizer, further_suites: Iterable[ElementTree.Element] = ()) -> str:
    """One test case for each answer."""
    statuses = [outcome.status for outcome in replay.outcomes]
    counts = {"tests": len(statuses), "failures": statuses.count("different"), "skipped": statuses.count("not judged")}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", {key: str(count) for key, count in counts.items()})
    suite.attrib |= {"name": "enginesmith verify", "errors": "0"}
    for outcome in replay.outcomes:
        case = ElementTree.SubElement(suite, "testcase", classname="goldens", name=outcome.name)
        if outcome.status == "near-tie":
            ElementTree.SubElement(case, "system-out").text = describe(outcome, tokenizer)
        elif outcome.status != "equal":
            tag = "failure" if outcome.status == "different" else "skipped"
            message = outcome.cause or f"differs at new token {outcome.position}"
            ElementTree.SubElement(case, tag, message=message).text = describe(outcome, tokenizer)
    root.extend(further_suites)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
