"""Fills the templates. A prompt, a name or an answer is only ever text.

In an HTML template every value is escaped. A Markdown one passes each through `text`, `code` or `fenced`.
"""

import html
import re
import shlex
from pathlib import Path
from typing import Any

import jinja2

# Each match ends in a character that would begin markup. An underscore inside a word does not.
_MARKDOWN = re.compile(r"[\\`*\[\]|#~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|^[-+=]|^\d+[.)](?= |$)")


def number(value: float | None) -> str:
    """Three significant digits, and no exponent for a large value."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def interval(low: float | None, high: float | None) -> str:
    return "-" if low is None else f"{number(low)} to {number(high)}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def one_line(value: str) -> str:
    """Without line ends or control characters, which a terminal, a table or a heading would obey."""
    return "".join(char if char.isprintable() else " " for char in value)


def markdown_text(value: str) -> str:
    return html.escape(_MARKDOWN.sub(lambda match: match[0][:-1] + "\\" + match[0][-1], one_line(value).strip()), False)


def markdown_code(value: str) -> str:
    """A code span where every renderer agrees on its end, and otherwise plain text."""
    return f"`{value}`" if value.isprintable() and re.fullmatch(r"[^`<>|]+", value) else markdown_text(value)


def markdown_block(value: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", value))])
    return f"{fence}{language}\n{value.rstrip()}\n{fence}"


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"number": number, "interval": interval, "percent": percent, "quote": shlex.quote}
    environment.filters |= {"text": markdown_text, "code": markdown_code, "fenced": markdown_block}
    return environment.get_template(template).render(values)
