"""One set of weights and the tokenizer, verified."""

from pipeline.sources.fetching import fetch
from pipeline.sources.repository import local_files
from pipeline.specs import DownloadSpec
from pipeline.workspace import MODEL, WORK, output, read_spec


def run() -> None:
    spec = read_spec("download", DownloadSpec)
    with output(MODEL) as folder:
        fetch(spec.model, folder, WORK / "hub")
        local_files(folder)
