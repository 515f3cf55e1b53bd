"""A model's licence: as its card names it, and the files that state it."""

from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

LICENCE_PATTERNS = ("licen[cs]e*", "model_license*", "notice*", "use_policy*")  # in lower case


def licence_files(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir() if path.is_file() and is_licence(path.name))


def is_licence(name: str) -> bool:
    return any(fnmatchcase(name.rpartition("/")[2].lower(), pattern) for pattern in LICENCE_PATTERNS)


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
