import logging
import shutil

import pytest

from pipeline.console import log
from tests.support.configured import Configured
from tests.support.project import ROOT, SMALL


@pytest.fixture
def here(zoo, tmp_path, monkeypatch, caplog):
    """The working directory is a configured project, with its model in `models/tiny`."""
    shutil.copytree(ROOT / "conf", tmp_path / "conf")
    shutil.copytree(zoo.model(), tmp_path / "models/tiny")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, "pipeline")
    project = Configured(tmp_path)
    project.write("conf/model/tiny.yaml", "source: models/tiny\n")
    for name in ("calibration", "evaluation"):
        project.write(f"conf/data/tiny-{name}.txt", name)
    project.configure(SMALL, model="tiny", quantize="int4_awq")
    project.run_configure()
    return project
