"""Builds tiny artifacts through the library, without DVC, and remembers them."""

import json
from pathlib import Path

import pytest
import yaml
from transformers import AutoTokenizer

from pipeline.engines import registry
from pipeline.engines.base import Target
from pipeline.engines.building import build_engine
from pipeline.files import read_json
from pipeline.formats import PRESETS, CheckpointRequirements, Quantization
from pipeline.limits import Limits
from pipeline.models.adapting import attach_adapters
from pipeline.models.family import describe
from pipeline.models.loading import load_model
from pipeline.models.stored import stored_config
from pipeline.planning.budgets import resolve_budget
from pipeline.planning.pins import Pins
from pipeline.planning.presets import DEFAULTS, PACKAGED
from pipeline.quantization.export import calibrate
from pipeline.quantization.job import CalibrateJob
from pipeline.quantization.standalone import make_checkpoint
from pipeline.runtime.original import OriginalRunner
from pipeline.settings import Config
from pipeline.text.tokenizer_import import end_ids, import_tokenizer
from tests.support import tiny

CONF = Path(__file__).parents[2] / "conf"
LIMITS = Limits(max_batch_size=3, max_input_len=96, max_seq_len=128, max_beam_width=3)


def engine_options(name, **changes):
    defaults = yaml.safe_load(DEFAULTS.read_text())["engine"]
    return registry.parse_options(defaults | yaml.safe_load((PACKAGED / f"engine/{name}.yaml").read_text()) | changes)


def recipe_for(format="none", **changes):
    return Quantization(
        **{"format": format, "group_size": 32 if PRESETS[format].scheme.takes_group_size else None} | changes
    )


def target_for(model, options, recipe, limits=LIMITS, adapters=()):
    settings = yaml.safe_load(DEFAULTS.read_text())
    settings["quantize"]["format"] = recipe.format
    model_config = stored_config(model)
    return Target(
        config=Config.parse(settings | {"version": 2, "recipe": "none", "engine": options.plain()}),
        options=options,
        model=describe(model_config),
        recipe=recipe,
        limits=limits,
        runtime_adapters=tuple(read_json(folder / "adapter_config.json") for folder in adapters),
    )


class Zoo:
    def __init__(self, root, **defaults):
        """`defaults` are for `tiny.make_model`."""
        self.root = root
        self._defaults = defaults
        self._made = {}
        self._count = 0

    def _once(self, kind, key, make):
        key = kind + json.dumps(key, sort_keys=True, default=repr)
        if key not in self._made:
            self._count += 1
            folder = self.root / f"{kind}-{self._count}"
            folder.mkdir()
            make(folder)
            self._made[key] = folder
        return self._made[key]

    def model(self, family="llama", **changes):
        changes = self._defaults | changes
        return self._once("model", (family, changes), lambda folder: tiny.make_model(folder, family, **changes))

    def with_familys_tokenizer(self, family):
        """A model whose tokenizer.json has the rules of the family's class in transformers, as published ones do."""

        def make(folder):
            tiny.make_model(folder, family, **self._defaults)
            AutoTokenizer.from_pretrained(folder).save_pretrained(folder)

        return self._once("model", family, make)

    def adapter(self, model, **options):
        return self._once("adapter", (model, options), lambda folder: tiny.make_adapter(folder, model, **options))

    def original(self, model, adapters=()):
        """The oracle: transformers, with unmerged PEFT adapters."""
        loaded = attach_adapters(load_model(model, "float32"), adapters)
        return OriginalRunner(loaded, end_ids(model, import_tokenizer(model)))

    def checkpoint(self, model, recipe, requirements=None, merged=(), budget=None):
        requirements = requirements or CheckpointRequirements()

        def make(folder):
            tokenizer = import_tokenizer(model)
            job = CalibrateJob(
                model=model,
                output=folder,
                recipe=recipe,
                windows=tiny.token_rows([32] * 4, seed=7),
                merged_adapters=merged,
                requirements=requirements,
                dtype=requirements.dtype
                or ("float32" if recipe.without_head().rounds or recipe.importance or merged else "auto"),
            )
            step = calibrate if requirements.unified else registry.engine(requirements.layout).calibrate
            make_checkpoint(job, tokenizer, end_ids(model, tokenizer), step, budget)

        return self._once("checkpoint", (model, recipe, requirements.plain(), merged, budget), make)

    def budget(self, target, model, adapters=()):
        pins = Pins({}, self.root / "memo")
        runtime = [pins.repository(str(folder), None, "adapter_model").repository for folder in adapters]
        return resolve_budget(target, pins.repository(str(model), None, "model").repository, (), runtime, pins)

    def build(self, engine, model, recipe=None, adapters=(), merged=(), limits=LIMITS, **changes):
        """Returns (engine folder, checkpoint folder). Strict precision unless `dtype` is given."""
        recipe, declared = recipe or recipe_for(), registry.engine(engine)
        options = engine_options(engine, **{"dtype": "float32"} | changes)
        if missing := declared.missing(options):
            pytest.skip(f"{missing[0].problem} {missing[0].remedy}")
        target = target_for(model, options, recipe, limits, adapters)
        takes = declared.capabilities_with(options)
        assert options.dtype in ("auto", *takes.dtypes), "configure would refuse this engine.dtype"
        declared.check_model(target.model, limits, takes)
        declared.check(target)
        budget = self.budget(target, model, adapters) if recipe.method.search else None
        checkpoint = self.checkpoint(model, recipe, declared.requirements(target), merged, budget)
        key = (checkpoint, options, limits, adapters)
        folder = self._once("engine", key, lambda out: build_engine(checkpoint, out, options, limits, adapters))
        return folder, checkpoint
