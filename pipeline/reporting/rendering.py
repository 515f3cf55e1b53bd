"""Fills the templates. In an HTML one every value is escaped, so a prompt or an answer is only ever text."""

import shlex
from pathlib import Path
from typing import Any

import jinja2


def number(value: float | None) -> str:
    """Three significant digits, and no exponent for a large value."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"number": number, "percent": percent, "quote": shlex.quote}
    return environment.get_template(template).render(values)
