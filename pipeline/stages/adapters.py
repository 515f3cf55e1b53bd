"""LoRA adapters. Those to be merged lie apart from those for run time, so `calibrate` can depend on them alone."""

from pipeline.files import write_json
from pipeline.sources.fetching import fetch
from pipeline.specs import AdaptersSpec
from pipeline.workspace import ADAPTERS, Workspace, output


def run(spec: AdaptersSpec, workspace: Workspace) -> None:
    with output(workspace.path(ADAPTERS)) as folder:
        for mode, repositories in (("merged", spec.merged), ("runtime", spec.runtime)):
            write_json(folder / mode / "index.json", {"count": len(repositories)})
            for uid, repository in enumerate(repositories):
                fetch(repository, folder / mode / str(uid))
