"""Finds a model's family: the module of `families/` that is named after the `model_type` in its config.json.

Nothing imports those modules, so only a model's own family enters the cache keys of its stages.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pipeline.errors import InputError
from pipeline.models import families
from pipeline.models.config_fields import check_values
from pipeline.models.decoder import Model
from pipeline.models.opaque import describe_opaque, require_dense
from pipeline.models.published import (
    has_towers,
    other_towers,
    published_format,
    require_language_model,
    text_config,
    text_name,
)

if TYPE_CHECKING:
    from torch import Tensor

Json = dict[str, Any]
Tensors = Iterable[tuple[str, "Tensor"]]


@dataclass(frozen=True, kw_only=True)
class Translation:
    """A model that transformers has under another name: its config there, and how its tensors become that class's."""

    config: Json
    tensors: Callable[[Tensors], Tensors]


@dataclass(frozen=True)
class Family:
    """A module of `families/` holds one of these as `FAMILY`. Neither function imports torch or transformers."""

    describe: Callable[[Json], Model]
    translate: Callable[[Json], Translation | None] | None = None


def model_types() -> list[str]:
    """Those that are described."""
    return sorted(module.name for module in pkgutil.iter_modules(families.__path__))


def family_modules(config: Json) -> list[str]:
    """The module that describes this model, if there is one."""
    return [f"{families.__name__}.{name}" for name in model_types() if name == text_config(config).get("model_type")]


def describe(config: Json) -> Model:
    """What the language model computes. Raises an EnginesmithError that names the field, if that cannot be told."""
    try:
        require_language_model(config)
        published = published_format(config)
        text = text_config(config)
        if not isinstance(text.get("model_type"), str):
            raise InputError("config.json names no model_type.", "Check that it is the config of a language model.")
        check_values(text)
        family = _family(config)
        if not family:
            require_dense(text)
        model = family.describe(text) if family else describe_opaque(text, text["model_type"])
    except KeyError as error:
        raise InputError(f"config.json lacks {error}.", "Check that it is the config of a language model.") from error
    except (TypeError, ValueError, AttributeError, ArithmeticError, IndexError) as error:
        raise InputError(
            f"config.json has a value that its family cannot have: {error}.", "Compare it with the base model's."
        ) from error
    return replace(model, published_as=published, left_out=other_towers(config))


def translation(config: Json) -> Translation | None:
    """None if the model is to be loaded as it is."""
    if has_towers(config):
        return Translation(config=text_config(config), tensors=_text_tensors)
    family = _family(config)
    return family.translate(config) if family and family.translate else None


def _text_tensors(tensors: Tensors) -> Tensors:
    return ((renamed, tensor) for name, tensor in tensors if (renamed := text_name(name)))


def _family(config: Json) -> Family | None:
    return next((importlib.import_module(name).FAMILY for name in family_modules(config)), None)
