import contextlib
import logging
import shutil

import pytest

from pipeline.console import log
from tests.support.configured import Configured
from tests.support.project import ROOT, SMALL


@pytest.fixture(scope="session")
def configured_once(zoo, tmp_path_factory):
    """A first `configure` parses every module of the package, which takes seconds. Copies of this remember that."""
    root = tmp_path_factory.mktemp("configured")
    shutil.copytree(ROOT / "conf", root / "conf")
    shutil.copytree(zoo.model(), root / "models/tiny")
    project = Configured(root)
    project.write("conf/model/tiny.yaml", "source: models/tiny\n")
    for name in ("calibration", "evaluation"):
        project.write(f"conf/data/tiny-{name}.txt", name)
    project.configure(SMALL, model="tiny", quantize="int4_awq")
    with contextlib.chdir(root):
        project.run_configure()
    return root


@pytest.fixture
def here(configured_once, tmp_path, monkeypatch, caplog):
    """The working directory is a configured project, with its model in `models/tiny`."""
    shutil.copytree(configured_once, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, "pipeline")
    return Configured(tmp_path)
