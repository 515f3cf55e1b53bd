"""The checks that a task file can make of a generated answer."""

import json
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from pipeline.errors import InputError

Test = Callable[[str], bool]
_LIMIT_S = 5


def answer_test(where: str, kind: str, value: Any) -> Test:
    """Raises an InputError for a check that cannot be made. A test is given the answer without its outer blanks."""
    test = _MAKERS[kind](where, value)

    def timed(answer: str) -> bool:
        with _time_limit(where, answer):
            return test(answer.strip())

    return timed


def as_text(where: str, key: str, value: Any) -> str:
    """A whole number reads the same with or without its quotes. 1.50 would not."""
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise InputError(
            f"{where}: `{key}` has {json.dumps(value)[:60]}, which is no text.", "Give one text, in quotes."
        )
    if not value.strip():
        raise InputError(f"{where}: `{key}` is empty.", "Write something there.")
    return value


def _contains(where: str, value: Any) -> Test:
    text = as_text(where, "contains", value)
    return lambda answer: text in f" {answer} "


def _equals(where: str, value: Any) -> Test:
    return as_text(where, "equals", value).strip().__eq__


def _regex(where: str, value: Any) -> Test:
    text = as_text(where, "regex", value)
    if "\b" in text:
        raise InputError(f"{where}: JSON reads `\\b` in `regex` as a backspace.", "Write `\\\\b`.")
    try:
        pattern = re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"{where}: `regex` is no pattern: {error}.", "Use the syntax of Python's `re`.") from error
    return lambda answer: pattern.search(answer) is not None


def _json_schema(where: str, schema: Any) -> Test:
    import jsonschema
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    if not isinstance(schema, dict):
        raise InputError(f"{where}: `json_schema` is no object.", 'Write it in place, as in {"type": "object"}.')
    try:
        kind = jsonschema.validators.validator_for(schema)
        kind.check_schema(schema)
        nothing_to_fetch: Any = Registry()
        resolver = nothing_to_fetch.resolver_with_root(DRAFT202012.create_resource(schema))
        for reference in _references(schema):
            resolver.lookup(reference)
    except jsonschema.SchemaError as error:
        raise InputError(f"{where}: `json_schema` is no valid schema: {error.message}.", "Mend it.") from error
    except (Unresolvable, AttributeError, TypeError) as error:
        raise InputError(
            f"{where}: `json_schema` refers to something that it does not hold.", "Put each definition under `$defs`."
        ) from error
    validator = kind(schema, registry=nothing_to_fetch)

    def test(answer: str) -> bool:
        try:
            value = json.loads(answer, parse_constant=_not_json)
        except (ValueError, RecursionError):
            return False
        try:
            return validator.is_valid(value)
        except RecursionError as error:
            raise InputError(f"{where}: `json_schema` refers to itself without end.", "Mend its `$ref`.") from error

    return test


def _references(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        if isinstance(node.get("$ref"), str):
            yield node["$ref"]
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from _references(child)


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


@contextmanager
def _time_limit(where: str, answer: str) -> Iterator[None]:
    """A pattern, also one inside a schema, can backtrack for years. `re` heeds signals as it runs."""

    def stop(*_: Any) -> NoReturn:
        raise InputError(
            f"{where}: the check was stopped after {_LIMIT_S} s on the answer {answer[:80]!r}.",
            "Rewrite its pattern without a repetition inside a repetition, such as (a+)+.",
        )

    earlier = signal.signal(signal.SIGALRM, stop)
    signal.alarm(_LIMIT_S)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, earlier)


_MAKERS = {"contains": _contains, "equals": _equals, "regex": _regex, "json_schema": _json_schema}
KINDS = tuple(_MAKERS)
