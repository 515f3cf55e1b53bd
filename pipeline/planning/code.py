"""A digest of each module that a stage can run, found by following its imports.

Comments, docstrings and layout are left out of a digest, since they change no result.
"""

import ast
import hashlib
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import pipeline
from pipeline.memo import identity, remembered

_PACKAGE = Path(pipeline.__file__).parent
# These change what is said, list the engines, or hold the schema of settings whose values are in the key anyway.
_INERT = {"pipeline.console", "pipeline.errors", "pipeline.engines.registry", "pipeline.settings", "pipeline.specs"}
_ENGINES = "pipeline.engines"


class Code:
    def __init__(self, memo: Path, on_demand: Collection[str]) -> None:
        """`on_demand` are the methods of an engine whose imports count only for a stage that calls them."""
        self._outline = cache(lambda module: _outline(code_file(module), memo))
        self._on_demand = frozenset(on_demand)

    def digests(self, *modules: str, engine: str | None = None, calls: Collection[str] = ()) -> dict[str, str]:
        """`calls` are the methods that the stage calls on `engine`."""
        found = self._closure(modules, ())
        if engine:
            declaration = f"{_ENGINES}.{engine}.engine"
            found |= self._closure([declaration], calls)
            # What nothing imports, such as a worker's script, may be run by any of its stages.
            files = (path for path in (_PACKAGE / "engines" / engine).glob("*.py") if path.stem != "__init__")
            found |= {f"{_ENGINES}.{engine}.{path.stem}" for path in files} - self._closure(
                [declaration], self._on_demand
            )
        return {module: self._outline(module)["digest"] for module in sorted(found)}

    def _closure(self, roots: Collection[str], calls: Collection[str]) -> set[str]:
        found: set[str] = set()
        waiting = list(roots)
        while waiting:
            module = waiting.pop()
            if module in found or module in _INERT or not _is_module(module):
                continue
            found.add(module)
            declares = module.startswith(_ENGINES) and module.endswith(".engine")
            skipped = self._on_demand.difference(calls) if declares else ()
            waiting += [name for function, name in self._outline(module)["imports"] if function not in skipped]
        return found


def data_digests(folder: str) -> dict[str, str]:
    """For a folder of the package that is read and not imported, such as templates."""
    return {f"pipeline/{folder}/{path.name}": _data_digest(path) for path in sorted((_PACKAGE / folder).iterdir())}


def code_file(name: str) -> Path:
    """The file behind a key of `Code.digests` or `data_digests`."""
    return _PACKAGE.parent / (name if "/" in name else f"{name.replace('.', '/')}.py")


def file_digest(path: Path, memo: Path) -> str:
    return _outline(path, memo)["digest"] if path.suffix == ".py" else _data_digest(path)


@cache
def _is_module(name: str) -> bool:
    return code_file(name).is_file()


def _data_digest(path: Path) -> str:
    return _digest(path.read_text("utf-8"))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _outline(path: Path, memo: Path) -> dict[str, Any]:
    """Its `digest`, and its `imports` as pairs of a function's name and a module."""
    return _outline_at(path, memo, tuple(identity(path.stat())))


@cache
def _outline_at(path: Path, memo: Path, state: tuple[int, ...]) -> dict[str, Any]:
    """All targets share it, until the file is written."""
    return remembered(_parse, path, memo / "code", smallest=0)


def _parse(path: Path) -> dict[str, Any]:
    tree = ast.parse(path.read_bytes(), path)
    return {"digest": _digest(repr(_bare(tree))), "imports": list(_imports(tree, ""))}


def _bare(node: Any) -> Any:
    """As nested lists. Empty fields are left out, since each version of Python adds some."""
    if isinstance(node, list):
        return [_bare(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, _bare(value)) for name, value in ast.iter_fields(node))
    return [type(node).__name__, *((name, value) for name, value in fields if value not in (None, []))]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _imports(node: ast.AST, function: str) -> Iterator[tuple[str, str]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import):
            yield from ((function, alias.name) for alias in child.names if alias.name.startswith("pipeline."))
        elif isinstance(child, ast.ImportFrom) and (module := child.module or "").partition(".")[0] == "pipeline":
            # `from a import b` names the module a, or the module b of the package a.
            yield function, module
            yield from ((function, f"{module}.{alias.name}") for alias in child.names if alias.name.islower())
        elif isinstance(child, ast.FunctionDef):
            yield from _imports(child, function or child.name)
        elif not (isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"):
            yield from _imports(child, function)
