"""A model's licence, as its card names it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml


def named_license(header: dict[str, Any]) -> str | None:
    licence = header.get("license")
    if licence == "other" and header.get("license_name"):
        link = header.get("license_link")
        return f"{header['license_name']} ({link})" if link else str(header["license_name"])
    return ", ".join(map(str, licence)) if isinstance(licence, list) else licence and str(licence)


def card_license(folder: Path) -> str | None:
    card = folder / "README.md"
    text = card.read_text("utf-8-sig", "replace") if card.exists() else ""
    with suppress(yaml.YAMLError, AttributeError):  # a card without a header of settings
        return named_license(next(yaml.safe_load_all(text))) if text.startswith("---") else None
    return None
