"""What release 0.2.0 stored still opens: a project made by `init`, its approved goldens, and two exports.

The archive is frozen. When one of these tests fails, mend the product.
"""

import shutil
import tarfile

import numpy as np
import pytest

from pipeline.cli.main import main
from pipeline.engines.opening import open_engine
from pipeline.files import read_json, sha256
from pipeline.runtime.runner import Prompt
from tests.support.project import ROOT, Project

ARCHIVE = ROOT / "tests/released/format-2.tar.gz"


@pytest.fixture
def released(tmp_path):
    assert sha256(ARCHIVE) == "9f075b48e0a249c3d91dbfd799dcd52b524f2bc4b020225a9ae5d70a9d7a1e8a"
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "format-2"


def test_the_project_builds_as_it_is_and_replays_its_approved_goldens(released, warm_python):
    project = Project(released / "project")
    project.environment["PYTHONPATH"] = str(ROOT)
    project.use_python(warm_python)
    project.run("git", "init", "--quiet", "--initial-branch=main")
    project.repro()
    verdict = project.json("artifacts/metrics/verdict.json")
    assert verdict["passed"] and verdict["approved_replayed"]


@pytest.mark.parametrize("engine", ["openvino", "llama_cpp"])
def test_an_export_verifies_and_computes_what_peft_did(released, engine):
    """`logits.npy` is PEFT's, for the last four tokens of `ids.npy`. The engines are not quantized."""
    pytest.importorskip(engine)
    folder = released / f"export-{engine.replace('_', '-')}"
    for index in ("manifest.json", "goldens/golden.json"):
        assert read_json(folder / index)["format_version"] == 2
    assert main(["verify", "--engine_dir", str(folder)]) == 0
    # Naming the adapter makes the runner fit it to the stored description.
    adapter = shutil.copytree(folder / "lora/0", released / "adapter")
    with open_engine(folder, [adapter]) as runner:
        logits = runner.score(Prompt(np.load(released / "ids.npy").tolist(), adapter=0))
    np.testing.assert_allclose(logits[-4:], np.load(released / "logits.npy"), atol=0.05)
