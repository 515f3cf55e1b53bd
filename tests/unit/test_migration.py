"""An engine opens from its manifest's own description, and an older manifest is given one."""

import hashlib
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from pipeline.engines.opening import open_engine
from pipeline.files import read_json, sha256, write_json
from pipeline.manifest import read_manifest
from pipeline.models.decoder import Opaque
from tests.support import tiny
from tests.support.comparing import TEXT


def as_version_1(folder, **config):
    """Rewrite the manifest as the first release did, which stored no `model`."""
    data = read_json(folder / "manifest.json") | {"format_version": 1}
    del data["model"], data["checksum"]
    data["model_config"] |= config
    checksum = hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()
    write_json(folder / "manifest.json", data | {"checksum": checksum})


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "phi3", "gpt2", "chatglm"])
def test_a_version_1_manifest_gets_the_description_of_a_new_build_and_is_left_as_it_is(zoo, tmp_path, family):
    built = zoo.build("openvino", zoo.model(family))[0]
    folder = shutil.copytree(built, tmp_path / "engine")
    as_version_1(folder)
    stored = sha256(folder / "manifest.json")
    assert read_manifest(folder) == read_manifest(built)
    assert sha256(folder / "manifest.json") == stored


def test_a_version_1_engine_that_was_traced_stays_opaque(zoo, tmp_path):
    """Its family may be described by now, and refuse a field that tracing took in its stride."""
    folder = shutil.copytree(zoo.build("openvino", zoo.model())[0], tmp_path / "engine")
    as_version_1(folder, model_type="smollm3", hidden_act="mish")
    model = read_manifest(folder).model
    assert isinstance(model, Opaque) and (model.family, model.vocab) == ("smollm3", tiny.VOCAB)


@pytest.mark.parametrize("engine", ["openvino", "llama_cpp"])
def test_a_stored_engine_opens_without_its_config(zoo, tmp_path, engine):
    model = zoo.model()
    swapped = zoo.adapter(model, seed=1)
    folder = shutil.copytree(zoo.build(engine, model, adapters=(zoo.adapter(model),))[0], tmp_path / "engine")
    replace(read_manifest(folder), model_config={}).write(folder)
    prompt = replace(TEXT, adapter=0)
    with open_engine(folder, [swapped]) as runner:
        np.testing.assert_allclose(runner.score(prompt), zoo.original(model, [swapped]).score(prompt), atol=5e-3)
