"""`enginesmith init`, from a wheel that is installed outside the checkout."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv

import pytest
import yaml

from pipeline import __version__
from pipeline.cli.main import main
from pipeline.files import folder_files
from pipeline.machine import install_command
from pipeline.projects.template import COPIED
from tests.support.project import ROOT, SMALL, Project

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]
OFFLINE = ["--no-deps", "--no-index"]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The `bin` of a new environment with a wheel that pip built from a Git URL. Its libraries are borrowed."""
    top = tmp_path_factory.mktemp("installed")
    (source := top / "source").mkdir()
    for name in ("pipeline", "pyproject.toml", "README.md", "LICENSE", *COPIED):
        (source / name).parent.mkdir(exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    Project(source).run("git", "init", "--quiet")
    Project(source).commit()
    build = ["wheel", *OFFLINE, "--no-build-isolation", "--no-cache-dir", "--wheel-dir", top, f"git+{source.as_uri()}"]
    subprocess.run([*PIP, *build], check=True)
    shutil.rmtree(source)
    venv.create(top / "env", symlinks=True)
    subprocess.run([*PIP, "--python", top / "env/bin/python", "install", *OFFLINE, *top.glob("*.whl")], check=True)
    next(top.glob("env/lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return top / "env/bin"


def outsider(folder, home):
    """With nothing activated, and no Git identity."""
    project = Project(folder)
    hidden = {f"GIT_{role}_{key}" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}
    project.environment = {name: value for name, value in project.environment.items() if name not in hidden} | {
        "PATH": os.pathsep.join([os.path.dirname(shutil.which("git")), os.defpath]),
        "PYTHONPATH": "",
        "GIT_CONFIG_GLOBAL": str(home / "gitconfig"),
        "GIT_CONFIG_NOSYSTEM": "1",
    }
    (home / "gitconfig").write_text("[user]\nuseConfigOnly = true\n")
    return project


def test_a_new_project_builds_and_runs_experiments_at_once(installed, zoo, tmp_path):
    outsider(tmp_path, tmp_path).run(installed / "enginesmith", "init", "new project")
    project = outsider(tmp_path / "new project", tmp_path)
    assert project.run("git", "status", "--porcelain").output == ""
    assert project.run("git", "rev-list", "--count", "HEAD").output == "1\n"
    assert folder_files(project.root / "conf").keys() == folder_files(ROOT / "conf").keys()
    where = project.run(".venv/bin/python", "-c", "import pipeline; print(pipeline.__file__)").output
    assert where.startswith(str(installed.parent))

    project.write("conf/model/tiny.yaml", f"source: {zoo.model()}\n")
    project.run("git", "add", "conf")
    small = {key: value for key, value in SMALL.items() if not key.endswith("source")}
    project.write("conf/data/prompts.txt", "Why north.\n")
    project.configure(small | {"benchmark.baseline": False, "reference.enabled": False}, model="tiny", quantize="none")
    assert "verdict passed" in project.run(".venv/bin/dvc", "repro").output
    assert "<h1>tiny, none, on openvino" in project.read("artifacts/report/index.html")
    ran = project.run(".venv/bin/dvc", "exp", "run", "--temp", "--name", "short", "-S", "golden.max_new_tokens=2").ran
    assert "golden" in ran and "build" not in ran
    assert "short" in project.run(".venv/bin/enginesmith", "compare").output


def test_help_imports_no_library(installed, tmp_path):
    project = outsider(tmp_path, tmp_path)
    project.environment["PYTHONPROFILEIMPORTTIME"] = "1"
    output = project.run(installed / "enginesmith", "--help").output
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "sweep" in output and "pipeline.cli.main" in imported
    assert not imported & {"torch", "numpy", "dvc", "hydra", "pydantic", "ray"}


def test_the_wheel_and_init_name_the_same_files():
    targets = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]
    assert targets["wheel"]["force-include"] == {name: f"pipeline/template/{name}" for name in COPIED}
    assert set(COPIED) < set(targets["sdist"]["only-include"])


def test_init_works_from_the_checkout_and_overwrites_nothing(tmp_path, capsys):
    (tmp_path / ".venv").mkdir()
    assert main(["init", str(tmp_path)]) == 0
    assert (tmp_path / "dvc.yaml").read_text() == (ROOT / "dvc.yaml").read_text()
    assert not any((tmp_path / ".venv").iterdir())
    (tmp_path / "dvc.yaml").write_text("mine")
    assert main(["init", str(tmp_path)]) == 1
    assert "is not empty" in capsys.readouterr().err and (tmp_path / "dvc.yaml").read_text() == "mine"
    assert (tmp_path / "requirements.txt").read_text() == f"enginesmith=={__version__}\n"
    assert "dvc repro" in (tmp_path / "README.md").read_text()


def test_init_inside_a_repository_joins_it_and_commits_nothing_else(tmp_path):
    outer = Project(tmp_path)
    outer.run("git", "init", "--quiet")
    outer.commit()
    outer.write("notes.txt", "staged, and not ready")
    outer.run("git", "add", "notes.txt")
    assert main(["init", str(tmp_path / "ml/engines")]) == 0
    assert not (tmp_path / "ml/engines/.git").exists()
    assert outer.run("git", "status", "--porcelain").output == "A  notes.txt\n"
    assert "gate" in Project(tmp_path / "ml/engines").dvc("stage", "list").output


def test_the_version_is_that_of_the_wheel(installed, tmp_path):
    assert (
        outsider(tmp_path, tmp_path).run(installed / "enginesmith", "--version").output
        == f"enginesmith {__version__}\n"
    )
    assert list(installed.parent.glob(f"lib/*/site-packages/enginesmith-{__version__}.dist-info"))


def test_a_new_project_can_have_a_workflow_and_is_told_only_of_commands_that_it_has(tmp_path, monkeypatch):
    assert main(["init", "--ci", str(tmp_path / "new")]) == 0
    monkeypatch.chdir(tmp_path / "new")
    tracked = Project(tmp_path / "new").run("git", "show", "HEAD:.github/workflows/engines.yml").output
    scripts = " ".join(step.get("run", "") for step in yaml.safe_load(tracked)["jobs"]["build"]["steps"])
    assert scripts.index("dvc pull") < scripts.index("dvc repro") < scripts.index("enginesmith verify")
    assert install_command("sweep", "ray") == shlex.join([sys.executable, "-m", "pip", "install", "ray"])
    monkeypatch.chdir(ROOT)
    assert install_command("sweep", "ray") == "make install EXTRAS=sweep"
