"""A digest of each module that a stage can run, found by following its imports."""

import hashlib
import re
from functools import cache
from pathlib import Path

import pipeline

_PACKAGE = Path(pipeline.__file__).parent
_IMPORT = re.compile(rb"^\s*(?:from (pipeline[\w.]*) import (\([^)]*\)|.*)|import (pipeline[\w.]*))", re.M)
# These change what is said, or hold the schema of settings whose values are in the key anyway.
_INERT = {"pipeline.console", "pipeline.errors", "pipeline.specs"}
_ENGINE_PARTS = ("engine", "build", "runner", "checkpoint")


def code_digests(*modules: str) -> dict[str, str]:
    found = _closure(modules)
    for engine in {
        name.split(".")[2] for name in found if name.startswith("pipeline.engines.") and name.count(".") > 2
    }:
        found |= _standalone(engine)
    return {name: _digest(_source(name) or b"") for name in sorted(found)}


def data_digests(folder: str) -> dict[str, str]:
    """The same for a folder of the package that is read and not imported, such as templates."""
    return {f"pipeline/{folder}/{path.name}": file_digest(path) for path in sorted((_PACKAGE / folder).iterdir())}


def code_file(name: str) -> Path:
    """The file behind a key of `code_digests` or `data_digests`."""
    return _PACKAGE.parent / (name if "/" in name else f"{name.replace('.', '/')}.py")


def file_digest(path: Path) -> str:
    return _digest(path.read_bytes())


def _digest(source: bytes) -> str:
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()[:12]


@cache
def _source(module: str) -> bytes | None:
    path = code_file(module)
    return path.read_bytes() if path.is_file() else None


@cache
def _imports(module: str) -> list[str]:
    names = []
    for package, members, plain in _IMPORT.findall(_source(module) or b""):
        base = (package or plain).decode()
        # `from a import b` names a module b only if a is a package.
        names += [base] if _source(base) else [f"{base}.{member}" for member in re.findall(r"\w+", members.decode())]
    return names


def _closure(roots: tuple[str, ...]) -> set[str]:
    found: set[str] = set()
    waiting = list(roots)
    while waiting:
        if (module := waiting.pop()) not in found and module not in _INERT and _source(module) is not None:
            found.add(module)
            waiting += _imports(module)
    return found


def _standalone(engine: str) -> set[str]:
    """An engine's modules that nothing imports, such as a worker script. Any of its stages may run them."""
    files = (path for path in (_PACKAGE / "engines" / engine).rglob("*.py") if path.name != "__init__.py")
    modules = {".".join(("pipeline", *path.relative_to(_PACKAGE).with_suffix("").parts)) for path in files}
    return modules - _closure(tuple(f"pipeline.engines.{engine}.{part}" for part in _ENGINE_PARTS))
