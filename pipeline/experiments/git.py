"""Runs Git."""

import os
import subprocess
from pathlib import Path

from pipeline.errors import InputError, UnsupportedError


def git(folder: Path, *arguments: str, data: bytes = b"", environment: dict[str, str] | None = None) -> bytes:
    """Run `git ARGUMENTS` in `folder`, with `data` on its standard input. Returns its standard output."""
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=folder, input=data, env=os.environ | (environment or {}), capture_output=True
        )
    except FileNotFoundError as error:
        raise UnsupportedError("Git is not installed.", "Install it; DVC keeps experiments in Git.") from error
    if done.returncode:
        raise InputError(f"`git {arguments[0]}` failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def head_commit(folder: Path) -> str:
    try:
        return git(folder, "rev-parse", "--verify", "HEAD").decode().strip()
    except InputError as error:
        raise InputError(
            "Experiments start from a Git commit, and there is none here.",
            "Run `git init && git add --all && git commit -m Start`.",
        ) from error


def identity(folder: Path) -> dict[str, str]:
    """Environment variables that let Git commit where it knows no author, as in CI. Empty where it knows one."""
    missing: dict[str, str] = {}
    for role in ("AUTHOR", "COMMITTER"):
        try:
            git(folder, "var", f"GIT_{role}_IDENT")
        except InputError:
            missing |= {f"GIT_{role}_NAME": "Enginesmith", f"GIT_{role}_EMAIL": "enginesmith@localhost"}
    return missing
