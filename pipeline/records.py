"""Typed records that are read strictly from JSON or YAML, and the types that their fields share."""

import dataclasses
import difflib
import json
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, cast, dataclass_transform, get_type_hints

from annotated_types import Ge, Gt, Le, MinLen

from pipeline.errors import ConfigError

if TYPE_CHECKING:
    from pydantic import TypeAdapter, ValidationError

Auto = Literal["auto"]
Count = Annotated[int, Gt(0)]
Natural = Annotated[int, Ge(0)]
Positive = Annotated[float, Gt(0)]
Share = Annotated[float, Ge(0), Le(1)]
Text = Annotated[str, MinLen(1)]
Device = Literal["auto", "cpu", "cuda"]
Dtype = Literal["float32", "float16", "bfloat16"]


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Record:
    """Subclasses are frozen, keyword-only dataclasses that are read strictly from JSON-like data."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid", "allow_inf_nan": False}

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    @classmethod
    def parse(cls, data: Any, prefix: str = "") -> Self:
        """Raise ConfigError naming each unknown, missing or mistyped key, as `prefix` + its path."""
        from pydantic import ValidationError  # slow to import, and some commands parse nothing

        try:
            return _validator(cast(type, cls)).validate_json(json.dumps(data, default=repr), strict=True)
        except ValidationError as error:
            raise ConfigError(_explain(cls, error, prefix), "docs/configuration.md lists every key.") from error

    def plain(self) -> dict[str, Any]:
        """As JSON would give it back: dicts, lists and scalars."""
        return json.loads(json.dumps(self, default=_stored_fields))


def optional() -> Any:
    """A field that is None by default, and is then left out of `plain`."""
    return dataclasses.field(default=None, metadata={"optional": True})


@cache
def _validator(record: type) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    return TypeAdapter(record)


def _stored_fields(record: Any) -> dict[str, Any]:
    values = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {field.name: value for field, value in values if value is not None or "optional" not in field.metadata}


def _explain(root: type, error: "ValidationError", prefix: str) -> str:
    expected: dict[str, list[str]] = {}
    for item in error.errors():
        # Past the last field name, `loc` names a list index or a member of a union.
        path: list[str] = []
        owner = root
        known = {}
        for part in item["loc"]:
            if not dataclasses.is_dataclass(owner):
                break
            known = get_type_hints(owner)
            path.append(str(part))
            owner = known.get(str(part), object)
        key = prefix + ".".join(path)
        if item["type"] == "unexpected_keyword_argument":
            close = difflib.get_close_matches(path[-1], [name for name in known if not name.startswith("_")], 1)
            expected[f"{key} is not a known key" + (f"; did you mean {close[0]}?" if close else ".")] = []
        elif item["type"] == "missing":
            expected[f"{key} is missing or incomplete."] = []
        else:
            wanted = item["msg"].removeprefix("Input should be ")
            if item["type"] == "string_type" and isinstance(item["input"], int | float):
                wanted = "text: put it in quotes, or YAML reads it as a number or a boolean"
            expected.setdefault(f"{key} is {item['input']!r}, but should be ", []).append(wanted)
    return "\n".join(line + (" or ".join(wanted) + "." if wanted else "") for line, wanted in expected.items())
