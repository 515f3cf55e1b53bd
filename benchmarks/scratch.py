"""A scratch copy of this project, for benchmarks that run `dvc repro`."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from pipeline.console import quiet_libraries

ROOT = Path(__file__).parent.parent
_COPIED = ("pipeline", "conf", "dvc.yaml", "params.yaml", ".dvcignore", ".dvc/config", ".dvc/stage", ".dvc/.gitignore")


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_gb: float


def timed(command: list[Any], cwd: Path, **variables: str) -> Cost:
    quiet_libraries()
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"} | variables
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or else each stage would compile the package again
    with (cwd / "last.log").open("w") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=cwd, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed:\n{(cwd / 'last.log').read_text()[-3000:]}")
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9)


class Scratch:
    def __init__(self, root: Path) -> None:
        self.root = root
        for name in _COPIED:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, root / name)
        subprocess.run(["git", "init", "--quiet"], cwd=root, check=True)

    def set(self, *overrides: str) -> None:
        """For stages that are run by hand. `dvc repro` would take the overrides back, as those of a failed run."""
        from pipeline.planning.composition import compose_params, dump_yaml

        (self.root / "params.yaml").write_text(dump_yaml(compose_params(self.root / "conf", list(overrides))[0]))
        timed([sys.executable, "-m", "pipeline", "stage", "configure"], self.root, DVC_EXP_NAME="benchmark")

    def repro(self, *targets: str, **variables: str) -> float:
        return timed([sys.executable, "-m", "dvc", "repro", *targets], self.root, **variables).seconds

    def metrics(self, name: str) -> dict[str, Any]:
        return json.loads((self.root / f"artifacts/metrics/{name}.json").read_text())


def empty_pipeline(ours: Path, folder: Path) -> Scratch:
    """The same stages, dependencies and outputs, with commands that do nothing."""
    project = Scratch(folder)
    pipeline = yaml.safe_load((ours / "dvc.yaml").read_text())
    for stage in pipeline["stages"].values():
        stage["cmd"] = "true"
    (folder / "dvc.yaml").write_text(yaml.safe_dump(pipeline, sort_keys=False))
    subprocess.run(["cp", "-r", ours / "artifacts", folder], check=True)
    timed([sys.executable, "-m", "dvc", "commit", "--force"], folder)
    project.repro()
    return project
