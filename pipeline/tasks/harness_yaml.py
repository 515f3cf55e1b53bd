"""Makes a user's YAML file for lm-evaluation-harness portable, with the code and the data that it names.

Its stage is cached by these files, and an export carries them. The harness is slow to import, so this does without.
"""

import glob
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pipeline.errors import InputError
from pipeline.files import folder_files
from pipeline.sources.locations import home_root, locate
from pipeline.text.reading import read_text

YAML_FILE = "task.yaml"
DATA = "./data/"  # starts each path of data in the copy
_FUNCTION = "!function"
_LIMIT_MB = 1
_FORMATS = ("json", "csv", "parquet", "text", "arrow")  # as `dataset_path`, these read `data_files`


@dataclass(frozen=True)
class Portable:
    name: str
    text: str
    files: dict[str, Path]  # by path beside the text


class _Function(str):
    """`module.name`"""


class _Dumper(yaml.SafeDumper):
    pass


_Dumper.add_representer(_Function, lambda dumper, name: dumper.represent_scalar(_FUNCTION, str(name)))


def portable_yaml(path: Path, on_read: Callable[[Path], object]) -> Portable:
    """`on_read` is told of each YAML file."""
    gatherer = _Gatherer(on_read)
    config = gatherer.with_data(gatherer.flattened(path, ()), path)
    name = config.get("group") or config.get("task")
    if not isinstance(name, str):
        raise InputError(f"{path} names no `task`.", "Add a line such as `task: my_task`.")
    return Portable(name, yaml.dump(config, Dumper=_Dumper, allow_unicode=True, sort_keys=False), gatherer.files)


class _Gatherer:
    def __init__(self, on_read: Callable[[Path], object]) -> None:
        self.files: dict[str, Path] = {}
        self._on_read = on_read

    def flattened(self, path: Path, including: tuple[Path, ...]) -> dict[str, Any]:
        """A file's own keys win over those that it includes."""
        if path.resolve() in including:
            raise InputError(f"{path} includes itself.", "Mend its `include`.")
        config = self._load(path)
        included = config.pop("include", [])
        merged: dict[str, Any] = {}
        for name in included if isinstance(included, list) else [included]:
            merged |= self.flattened(path.parent / str(name), (*including, path.resolve()))
        return merged | config

    def with_data(self, node: Any, path: Path) -> Any:
        """A group has its tasks inside it."""
        if isinstance(node, list):
            return [self.with_data(item, path) for item in node]
        if not isinstance(node, dict):
            return node
        node = {key: self.with_data(value, path) for key, value in node.items()}
        local = isinstance(node.get("dataset_path"), str) and _found(node["dataset_path"], path).is_dir()
        arguments = node.get("dataset_kwargs")
        if local and node["dataset_path"] not in _FORMATS:
            node["dataset_path"] = self._folder(_found(node["dataset_path"], path))
        elif node.get("dataset_path") in _FORMATS and isinstance(arguments, dict):
            if "data_dir" in arguments:
                arguments["data_dir"] = self._folder(_found(str(arguments["data_dir"]), path))
            elif "data_files" in arguments:
                arguments["data_files"] = self._data_files(arguments["data_files"], path)
        return node

    def _load(self, path: Path) -> dict[str, Any]:
        class Loader(yaml.SafeLoader):
            pass

        Loader.add_constructor(_FUNCTION, lambda _, node: self._function(str(node.value), path.parent))
        try:
            config = yaml.load(read_text(path, _LIMIT_MB), Loader)
        except yaml.YAMLError as error:
            raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}", "Mend it.") from error
        if not isinstance(config, dict):
            raise InputError(f"{path} is no task of lm-evaluation-harness.", "docs/tasks.md has an example.")
        self._on_read(path)
        return config

    def _function(self, name: str, folder: Path) -> _Function:
        """As in the harness, a module beside the YAML file wins over an installed one."""
        module, _, function = name.rpartition(".")
        file = folder / f"{module.replace('.', '/')}.py"
        if not file.is_file():
            return _Function(name)
        copy = next((own for own, other in self.files.items() if other == file), f"code/{len(self.files)}/{file.name}")
        self.files[copy] = file
        return _Function(f"{copy.removesuffix('.py').replace('/', '.')}.{function}")

    def _data_files(self, given: Any, path: Path) -> Any:
        """A pattern, a list of them, or either for each split."""
        if isinstance(given, dict):
            return {split: self._data_files(patterns, path) for split, patterns in given.items()}
        copies: list[str] = []
        for pattern in map(str, given if isinstance(given, list) else [given]):
            copies += [pattern] if "://" in pattern else map(self._file, _matches(pattern, path))
        return copies

    def _file(self, file: Path) -> str:
        """Its name is not kept, since `datasets` would take it for a pattern."""
        copy = next((own for own, other in self.files.items() if other == file), None)
        copy = (
            copy or f"{DATA}{len(self.files)}{''.join(file.suffixes[-2:] if file.suffix == '.gz' else [file.suffix])}"
        )
        self.files[copy] = file
        return copy

    def _folder(self, folder: Path) -> str:
        if not folder.is_dir():
            raise InputError(f"{folder} is no folder.", "Check the task's `data_dir`.")
        copy = f"{DATA}{len(self.files)}"
        self.files |= {
            f"{copy}/{name}": file for name, file in folder_files(folder).items() if not name.startswith(".")
        }
        return copy


def _found(name: str, task_file: Path) -> Path:
    """From the project's root, as the harness would, or else from the YAML file."""
    return locate(name) if locate(name).exists() else task_file.parent / name


def _matches(pattern: str, task_file: Path) -> list[Path]:
    if _found(pattern, task_file).is_file():
        return [_found(pattern, task_file)]
    for root in (Path(), home_root(), task_file.parent):
        if names := sorted(glob.glob(pattern, root_dir=root, recursive=True)):
            return [root / name for name in names if (root / name).is_file()]
    raise InputError(f"{task_file}: no file matches {pattern}.", "Give a path from the project's root.")
