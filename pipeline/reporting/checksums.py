"""The hashes that tie an export's engine, goldens, report and metrics to each other."""

import hashlib
import json
import re
from pathlib import Path

from pipeline.console import track
from pipeline.errors import ArtifactError, InputError
from pipeline.files import folder_files, read_json, sha256, write_json, write_text
from pipeline.goldens.approval import GOLDENS
from pipeline.manifest import MANIFEST, Manifest

CHECKSUMS = "SHA256SUMS"
RUN = "run.json"
EXPORTED_VERDICT = "metrics/verdict.json"
EXPORTED_TASKS = "tasks"
_FOLDERS = (GOLDENS, "metrics", "report", EXPORTED_TASKS)
_AGAIN = "Copy or export the folder again."


def is_export(folder: Path) -> bool:
    return any((folder / name).exists() for name in (CHECKSUMS, RUN, EXPORTED_VERDICT))


def write_checksums(folder: Path, manifest: Manifest) -> None:
    """The manifest's files must have been checked: their hashes are taken from it."""
    digests = {name: manifest.files.get(name) or sha256(path) for name, path in folder_files(folder).items()}
    write_json(folder / RUN, _part_hashes(digests))
    digests[RUN] = sha256(folder / RUN)
    write_text(folder / CHECKSUMS, "".join(f"{digests[name]}  {name}\n" for name in sorted(digests)))


def check_checksums(folder: Path, manifest: Manifest) -> None:
    """Files that were added at the top, such as a test report, are no part of the export and do not count."""
    digests = _listed(folder)
    for name, digest in track(list(digests.items()), "Checksums"):
        if not (folder / name).is_file():
            raise ArtifactError(f"{folder / name} is missing.", _AGAIN)
        if sha256(folder / name) != digest:
            raise ArtifactError(f"{folder / name} is damaged: its hash differs from that in {CHECKSUMS}.", _AGAIN)
    inside = [f"{part}/{name}" for part in _FOLDERS for name in folder_files(folder / part)]
    for name in (MANIFEST, *manifest.files, EXPORTED_VERDICT, *inside):
        if name not in digests:
            raise ArtifactError(f"{folder / name} is not listed in {CHECKSUMS}.", _AGAIN)
    # Release 0.1.0 wrote no such record.
    if (folder / RUN).exists():
        _check_parts(folder, digests)


def _listed(folder: Path) -> dict[str, str]:
    if not (folder / CHECKSUMS).is_file():
        raise ArtifactError(f"{folder / CHECKSUMS} is missing.", _AGAIN)
    digests = {}
    for line in (folder / CHECKSUMS).read_text("utf-8", "replace").splitlines():
        if not (match := re.fullmatch(r"([0-9a-f]{64}) [ *](?:\./)?(.+)", line)):
            raise ArtifactError(f"{folder / CHECKSUMS} has a damaged line: {line[:80]!r}.", _AGAIN)
        digests[match[2]] = match[1]
    return digests


def _check_parts(folder: Path, digests: dict[str, str]) -> None:
    """This still holds when a part has been swapped and the checksums have been made afresh."""
    try:
        recorded = dict(read_json(folder / RUN))
    except (InputError, TypeError, ValueError) as error:
        raise ArtifactError(f"{folder / RUN} is damaged.", _AGAIN) from error
    found = _part_hashes(digests)
    for part in found | recorded:
        if recorded.get(part) != found.get(part):
            raise ArtifactError(f"In {folder}, the {part} and the rest are not from one run.", _AGAIN)


def _part_hashes(digests: dict[str, str]) -> dict[str, str]:
    """The manifest has the hash of each of the engine's files, so its own stands for the whole engine."""
    hashes = {"engine": digests[MANIFEST]}
    for part in _FOLDERS:
        if files := {name: digest for name, digest in digests.items() if name.startswith(f"{part}/")}:
            hashes[part] = hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()
    return hashes
