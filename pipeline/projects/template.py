"""The files of a new project."""

from pathlib import Path

import pipeline
from pipeline.files import folder_files
from pipeline.graph import dvc_yaml
from pipeline.workspace import PIPELINE

REQUIREMENTS = "requirements.txt"
README = "README.md"
WORKFLOW = ".github/workflows/engines.yml"
# A checkout of Enginesmith is a project itself, and the wheel carries these parts of it; see pyproject.toml.
COPIED = (
    "conf",
    ".dvc/config",
    ".dvc/stage",
    ".dvc/.gitignore",
    ".dvcignore",
    ".gitignore",
    "artifacts/.gitignore",
    "artifacts/README.md",
    "requirements-tensorrt-llm.txt",
)
_README = """\
# An Enginesmith project

It builds an LLM inference engine, and checks it against the original model.

```sh
dvc repro                           # build and check what conf/config.yaml describes
dvc exp run -S quantize=int4_awq    # try another setting
enginesmith compare                 # rank what you have tried
enginesmith approve                 # hold later builds to this one's answers
enginesmith export ../deploy        # a folder to deploy
```

`artifacts/report/index.html` is the report of the last build. Commit `dvc.lock` and `artifacts/` with each build
that you keep: Git ignores the large files there, which DVC caches.

`requirements.txt` names the release of Enginesmith that this project was made for. It is not on PyPI, so on another
machine install that release's wheel, or its tag of the Git repository.
"""


def template() -> dict[str, str]:
    """By path in the project."""
    source = shipped_project()
    files: dict[str, str] = {}
    for part in COPIED:
        inside = {f"{part}/{name}": path for name, path in folder_files(source / part).items()}
        files |= {name: path.read_text("utf-8") for name, path in (inside or {part: source / part}).items()}
    written = {str(PIPELINE): dvc_yaml(), README: _README, REQUIREMENTS: f"enginesmith=={pipeline.__version__}\n"}
    return files | written


def ci_workflow() -> dict[str, str]:
    """For GitHub Actions, by its path in the project."""
    return {WORKFLOW: Path(__file__).with_name("workflow.yml").read_text("utf-8")}


def shipped_project() -> Path:
    package = Path(pipeline.__file__).parent
    return package / "template" if (package / "template").is_dir() else package.parent
