"""A real Git and DVC project around a tiny model."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import yaml

from pipeline.files import folder_files, sha256
from pipeline.graph import STAGES
from tests.support import tiny

ROOT = Path(__file__).parents[2]
SHIPPED = ("pipeline", "conf", "dvc.yaml", ".dvcignore", ".gitignore", ".dvc/config", ".dvc/stage", ".dvc/.gitignore")
SMALL = {
    "quantize.calib.source": "conf/data/tiny-calibration.txt",
    "quantize.calib.size": 4,
    "quantize.calib.length": 32,
    "evaluate.source": "conf/data/tiny-evaluation.txt",
    "evaluate.size": 4,
    "evaluate.length": 64,
    "golden.max_new_tokens": 8,
    "benchmark.prompt_tokens": 16,
    "benchmark.new_tokens": 4,
    "benchmark.repeats": 1,
}
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "DVC_NO_ANALYTICS": "1",
    **{
        f"GIT_{role}_{key}": value
        for role in ("AUTHOR", "COMMITTER")
        for key, value in (("NAME", "tests"), ("EMAIL", "tests@localhost"))
    },
}


@dataclass(frozen=True)
class Result:
    status: int
    output: str

    @property
    def ran(self):
        """The stages that really ran, apart from the two that always do."""
        return set(re.findall(r"Running stage '([\w-]+)'", self.output)) - {"configure", "gate"}


class Project:
    def __init__(self, root):
        self.root, self.environment = root, dict(ENVIRONMENT)

    @classmethod
    def create(cls, root, model, warm_python=None):
        """The model is copied to `models/tiny`, which Git ignores. Nothing is built yet."""
        for name in (*SHIPPED, "artifacts/.gitignore"):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            if (ROOT / name).is_dir():
                shutil.copytree(ROOT / name, root / name)
            else:
                shutil.copy(ROOT / name, root / name)
        project = cls(root)
        shutil.copytree(model, root / "models/tiny")
        project.write(".gitignore", project.read(".gitignore") + "/models\n")
        project.write("conf/model/tiny.yaml", "source: models/tiny\n")
        project.write("conf/data/tiny-calibration.txt", "\n\n".join(tiny.sentences(40, seed=1)))
        project.write("conf/data/tiny-evaluation.txt", "\n\n".join(tiny.sentences(60, seed=2)))
        project.write("conf/data/prompts.txt", "\n".join(tiny.sentences(3, seed=3)))
        project.configure(SMALL, model="tiny")
        project.use_python(warm_python)
        project.run("git", "init", "--quiet", "--initial-branch=main")
        project.run(sys.executable, "-m", "pipeline", "stage", "configure")
        project.commit()
        return project

    def use_python(self, warm_python=None):
        """Give the project the `.venv/bin/python` that dvc.yaml looks for. Without a server it is the plain one."""
        python, script = shlex.quote(sys.executable), shlex.quote(str(ROOT / "tests/support/warm_python.py"))
        heavy = "|".join(name for name, stage in STAGES.items() if stage.warm)
        warm = (
            f'case "$4" in {heavy}) exec {python} -S {script} call {warm_python} "$@";; esac\n' if warm_python else ""
        )
        self.write(".venv/bin/python", f'#!/bin/sh\n{warm}exec {python} "$@"\n')
        (self.root / ".venv/bin/python").chmod(0o755)

    def copy(self, root):
        shutil.copytree(self.root, root, symlinks=True)
        return Project(root)

    def start(self, *command, **options):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = os.environ | {"PATH": path} | self.environment
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, cwd=self.root, env=environment, text=True, **streams | options)

    def run(self, *command, ok=True):
        process = self.start(*command)
        output = process.communicate(timeout=900)[0]
        assert (process.returncode == 0) == ok, output
        return Result(process.returncode, output)

    def dvc(self, *arguments, ok=True):
        return self.run(sys.executable, "-m", "dvc", *arguments, ok=ok)

    def repro(self, *arguments, ok=True):
        return self.dvc("repro", *arguments, ok=ok)

    def enginesmith(self, *arguments, ok=True):
        return self.run(sys.executable, "-m", "pipeline", *arguments, ok=ok)

    def commit(self):
        self.run("git", "add", "--all")
        self.run("git", "commit", "--quiet", "--allow-empty", "--message", "Save")

    def configure(self, values=None, **groups):
        """Edit conf/config.yaml: `values` by dotted key, and the default option of `groups`."""
        config = yaml.safe_load(self.read("conf/config.yaml"))
        for dotted, value in (values or {}).items():
            *parents, name = dotted.split(".")
            node = config
            for parent in parents:
                node = node.setdefault(parent, {})
            node[name] = value
        for entry in config["defaults"]:
            if isinstance(entry, dict):
                entry.update({group: groups[group] for group in entry if group in groups})
        self.write("conf/config.yaml", yaml.safe_dump(config, sort_keys=False))

    def read(self, name):
        return (self.root / name).read_text()

    def json(self, name):
        return json.loads(self.read(name))

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def hashes(self, *folders):
        found = (folder_files(self.root / "artifacts" / folder).values() for folder in folders)
        return {str(path.relative_to(self.root)): sha256(path) for paths in found for path in paths}
