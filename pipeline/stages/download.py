"""One set of weights and the tokenizer, verified.

No code is in this stage's key, so a change in what it writes needs a new field in its spec.
"""

from pipeline.files import write_json
from pipeline.sources.fetching import fetch
from pipeline.sources.identity import network_identity
from pipeline.sources.repository import local_files
from pipeline.specs import DownloadSpec
from pipeline.workspace import MODEL, WEIGHTS, Workspace, output


def run(spec: DownloadSpec, workspace: Workspace) -> None:
    with output(workspace.path(MODEL)) as folder:
        fetch(spec.model, folder)
        local_files(folder)
        write_json(folder / WEIGHTS.name, network_identity(spec.model, folder))
