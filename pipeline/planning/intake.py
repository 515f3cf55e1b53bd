"""Examines the model and the adapters as their tools left them: refuses what is ambiguous, and warns of what is odd."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

from pipeline.errors import ConfigError, InputError, UnsupportedError
from pipeline.models.adapter_config import check_adapter_config, known_settings, splits_base, unknown_fields
from pipeline.models.adapter_files import respelled, table_rows
from pipeline.models.adapter_fit import check_pairs, runtime_ranks
from pipeline.models.config_fields import has_stray_pad_id
from pipeline.models.family import describe
from pipeline.models.published import text_config
from pipeline.models.stored import as_stored, check_tensors, with_vocabulary
from pipeline.planning.pins import Pinned, Pins
from pipeline.settings import Config
from pipeline.sources.fetching import repository_file
from pipeline.sources.repository import VOCABULARY_FILES, holds_adapter
from pipeline.text.template_files import text_settings
from pipeline.text.templates import check_variables, prompt_template

_ENDS = re.compile(r"(.*\.)?(lm_head|embed_tokens|wte)")


class Intake:
    def __init__(self, config: Config, model: Pinned, adapters: Sequence[Pinned], pins: Pins) -> None:
        self._config = config
        self._model = model
        self._adapters = adapters
        self._pins = pins

    def model_config(self) -> dict[str, Any]:
        """Of the model that will be built, after checking its files and the adapters."""
        model = self._model
        config = model.config if model.tensors is None else as_stored(model.config, model.tensors)
        described = describe(config)
        if self._holds_other_adapter() and not model.repository.commit:
            raise InputError(
                f"{model.repository.name} holds a model and an adapter, and nothing tells whether they were merged.",
                "If they were, move the adapter_* files out of it. If not, name the folder in lora.sources as well.",
            )
        if model.tensors is not None:
            check_tensors(described, config, model.tensors, model.repository.name)
        self._check_text()
        for index, adapter in enumerate(self._adapters):
            name = adapter.repository.name
            self._check_settings(adapter, first=not index)
            if adapter.tensors is not None:
                listing = respelled(adapter.tensors, name)
                check = runtime_ranks if self._config.lora.mode == "runtime" else check_pairs
                check(known_settings(adapter.config), listing, described, name)
                config = with_vocabulary(config, rows) if (rows := table_rows(listing)) else config
        return config

    def warnings(self) -> Iterator[str]:
        model = self._model
        if has_stray_pad_id(text := text_config(model.config)):
            yield f"config.json: pad_token_id={text['pad_token_id']!r} is no row of the model, and is ignored."
        if self._holds_other_adapter():
            yield f"{model.repository.name} also holds an adapter. Unless it is merged already, add it to lora.sources."
        names = {_short_name(name) for name in (model.repository.source, model.config.get("_name_or_path"))}
        for adapter in self._adapters:
            name = adapter.repository.name
            base = adapter.config.get("base_model_name_or_path")
            if base and _short_name(base) not in names:
                yield f"Adapter {name} names {base} as its base, and model.source is {self._config.model.source}."
            if unknown := unknown_fields(adapter.config):
                yield f"Adapter {name} sets {', '.join(unknown)}, which this PEFT does not know. It is applied without."
            if adapter is not self._text_source() and (differing := self._own_text(adapter)):
                remedy = " Set lora.tokenizer=adapter." if adapter is self._adapters[0] else ""
                yield f"Adapter {name} has its own {' and '.join(differing)}, which this build does not use.{remedy}"

    def _check_settings(self, adapter: Pinned, *, first: bool) -> None:
        name = adapter.repository.name
        mode = self._config.lora.mode
        check_adapter_config(adapter.config, mode, name)
        if splits_base(adapter.config) and not first:
            raise ConfigError(
                f"Adapter {name} takes a part out of the base weights, which an adapter before it would have changed.",
                "Put it first in lora.sources.",
            )
        targets = adapter.config.get("target_modules")
        ends = [target for target in targets if _ENDS.fullmatch(str(target))] if isinstance(targets, list) else []
        if ends and mode == "runtime":
            raise UnsupportedError(
                f"Adapter {name} changes {ends[0]}, which only merging can do.", "Set lora.mode=merged."
            )

    def _check_text(self) -> None:
        settings = self._config.model
        source = self._text_source()
        if source is not self._model and source.repository.files.keys().isdisjoint(VOCABULARY_FILES):
            raise InputError(f"{source.repository.name} has no tokenizer.", "Set lora.tokenizer=model.")
        if (model := self._model.repository).files.keys().isdisjoint(VOCABULARY_FILES):
            place = "a local copy of it" if model.commit else model.name
            raise InputError(
                f"{model.name} has no tokenizer.",
                f"Copy the tokenizer's files from the model it was tuned from into {place}.",
            )
        check_variables(settings.template_vars)
        named = self._text(source)["templates"]
        if settings.prompt_template and settings.prompt_template not in named:
            prompt_template(settings.prompt_template)
        if named and "default" not in named and not settings.prompt_template:
            raise InputError(
                f"{source.repository.name} has the chat templates {', '.join(named)}, and none is called `default`.",
                f"Choose one, as with model.prompt_template={next(iter(named))}.",
            )

    def _own_text(self, adapter: Pinned) -> list[str]:
        ours = self._text(adapter)
        used = self._text(self._text_source())
        labels = {"eos_token": "end token", "templates": "chat template"}
        if self._config.model.prompt_template:
            del labels["templates"]
        return [label for key, label in labels.items() if ours[key] and ours[key] != used[key]]

    def _holds_other_adapter(self) -> bool:
        listed = {adapter.repository.name for adapter in self._adapters}
        return holds_adapter(self._model.names) and self._model.repository.name not in listed

    def _text_source(self) -> Pinned:
        return self._adapters[0] if self._config.lora.tokenizer == "adapter" else self._model

    def _text(self, pinned: Pinned) -> dict[str, Any]:
        repository = pinned.repository
        return self._pins.remember(
            ["text", repository.plain()],
            lambda: text_settings(repository.files, lambda name: repository_file(repository, name)),
        )


def _short_name(source: Any) -> str:
    """The hub's cache has a repository in `models--owner--name/snapshots/commit`."""
    path = re.sub(r".*models--.+?--([^/]+)/snapshots/.*", r"\1", str(source).replace("\\", "/"))
    return PurePosixPath(path).name.lower()
