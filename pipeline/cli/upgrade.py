"""`enginesmith upgrade`: gives an older project today's stages and presets, and keeps its edits."""

import argparse
import difflib
import shutil
import tempfile
from pathlib import Path

from pipeline.errors import InputError
from pipeline.files import write_text
from pipeline.planning.composition import compose_params
from pipeline.planning.overrides import differences
from pipeline.planning.params import settle_params
from pipeline.planning.presets import GROUPS, PACKAGED, preset_files, with_defaults
from pipeline.projects.editing import present_text
from pipeline.projects.upgrading import CONFIG, Changes, needed_changes
from pipeline.workspace import CONF, OVERRIDES, PARAMS, PIPELINE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", "--dry_run", action="store_true", help="show the changes, and make none")


def run(arguments: argparse.Namespace) -> None:
    if not (CONFIG.is_file() and PIPELINE.is_file()):
        raise InputError(f"There is no {CONFIG} and {PIPELINE} here.", "Run this at the top of a project.")
    before = with_defaults(compose_params(CONF, [])[0])
    changes = needed_changes()
    if not changes:
        print("This project is up to date.")
        return
    after = with_defaults(_settings_with(changes))
    for path, text in changes.items():
        _show(path, text)
    for key, (old, new) in differences(before, after).items():
        if key != ("version",):
            print(f"Today's presets change {'.'.join(key)} from {old} to {new}.")
    if arguments.dry_run:
        return
    # At each step the project builds, and a second `upgrade` takes the steps that are left.
    for path in sorted(changes, key=lambda path: (changes[path] is None, path == CONFIG)):
        _apply(path, changes[path])
    settle_params(CONF, PARAMS, OVERRIDES, in_experiment=False)
    for group in GROUPS:
        for path in preset_files(CONF, group).values():
            if path.is_relative_to(CONF) and (PACKAGED / group / path.name).exists():
                print(f"Kept {path}, which you edited. It hides the package's preset of that name.")
    print("Upgraded. Review it with `git diff`, run `dvc repro`, and commit.")


def _settings_with(changes: Changes) -> dict[str, object]:
    """Composed in a copy, so that a config that cannot be upgraded is left as it is."""
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(CONF, Path(scratch, CONF), ignore=shutil.ignore_patterns("*.jsonl", "*.txt", "*.parquet"))
        for path in (path for path in changes if path.is_relative_to(CONF)):
            _apply(Path(scratch, path), changes[path])
        return compose_params(Path(scratch, CONF), [])[0]


def _apply(path: Path, text: str | None) -> None:
    if text is None:
        path.unlink()
    else:
        write_text(path.resolve(), text)  # a link stays a link


def _show(path: Path, text: str | None) -> None:
    if text is None:
        print(f"Removes {path}: it is an unedited copy of a preset.")
    elif not path.exists():
        print(f"Adds {path}.")
    else:
        lines = difflib.unified_diff(
            present_text(path).splitlines(), text.splitlines(), str(path), str(path), lineterm=""
        )
        print("\n".join(lines))
