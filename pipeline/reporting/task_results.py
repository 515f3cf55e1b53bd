"""The tasks of an export, run again, as text for a terminal and as a suite of JUnit XML."""

from collections.abc import Iterator, Mapping
from xml.etree import ElementTree

from pipeline.reporting.rendering import one_line
from pipeline.results import Check
from pipeline.tasks.answers import Answer
from pipeline.tasks.pairing import Pairs


def task_suites(tasks: Mapping[str, Pairs], checks: Mapping[str, Check]) -> Iterator[ElementTree.Element]:
    """A case for each sample, and one for the limit. A lost sample fails only if its task does."""
    for name, pairs in tasks.items():
        check = checks[name]
        title = one_line(f"tasks.{name}")
        suite = ElementTree.Element("testsuite", name=title)
        whole = ElementTree.SubElement(suite, "testcase", classname=title, name="gate.max_task_drop")
        _remark(whole, "system-out" if check.passed else "failure", one_line(check.reason))
        for theirs, ours in zip(pairs.original, pairs.engine, strict=True):
            case = ElementTree.SubElement(suite, "testcase", classname=title, name=ours.sample)
            if ours.score < theirs.score and not check.passed:
                _remark(case, "failure", "lost", describe_pair(theirs, ours))
            elif ours.score < theirs.score:
                _remark(case, "skipped", "lost, within gate.max_task_drop", describe_pair(theirs, ours))
            elif not ours.score:
                _remark(case, "skipped", "the reference is wrong too", describe_pair(theirs, ours))
        counts = {"tests": "testcase", "failures": "*/failure", "skipped": "*/skipped"}
        suite.attrib |= {key: str(len(suite.findall(path))) for key, path in counts.items()} | {"errors": "0"}
        yield suite


def describe_pair(theirs: Answer, ours: Answer) -> str:
    """Texts are shown as Python literals, so that no control character reaches a terminal or an XML file."""
    rows = {"prompt": ours.prompt, "expected": ours.expected, "reference": theirs.text, "got": ours.text}
    return "\n".join(f"  {label:<10}{text!r}" for label, text in rows.items())


def _remark(case: ElementTree.Element, tag: str, message: str, details: str | None = None) -> None:
    ElementTree.SubElement(case, tag, {} if tag == "system-out" else {"message": message}).text = details or message
