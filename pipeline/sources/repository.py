"""Which files of a model or adapter repository are needed, be it on the hub or in a folder."""

import zipfile
from collections.abc import Callable, Collection
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from pipeline.errors import InputError
from pipeline.files import read_json
from pipeline.sources.configs import QUANTIZER_FILE

if TYPE_CHECKING:
    from pipeline.sources.origin import Origin

ORIGIN_FILE = "origin.json"
_SUPPORT = (
    "config.json",
    QUANTIZER_FILE,
    "adapter_config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "*.py",  # run only under model.trust_remote_code
    "LICENSE*",
    "MODEL_LICENSE*",
    "NOTICE*",
)
_LFS_POINTER = b"version https://git-lfs"


def weight_files(names: Collection[str], read: Callable[[str], Any], source: str, stem: str = "model") -> list[str]:
    """One set of weights, safetensors if there are any: a single file, or an index and then its shards."""
    pickled = "pytorch_model.bin" if stem == "model" else f"{stem}.bin"
    for single in (f"{stem}.safetensors", pickled):
        if single in names:
            return [single]
        if (index := f"{single}.index.json") not in names:
            continue
        shards = sorted(set(map(str, read(index).get("weight_map", {}).values())))
        for shard in shards:
            if Path(shard).name != shard or "\\" in shard or Path(shard).suffix != Path(single).suffix:
                raise InputError(
                    f"{source}: {index} names {shard!r}, which is not a weight file in its own folder.",
                    "Do not use this model unless its index is mended.",
                )
            if shard not in names:
                raise InputError(f"{source} lacks the shard {shard}, which {index} names.", "Fetch the missing file.")
        if shards:
            return [index, *shards]
    raise InputError(f"{source} has no {stem}.safetensors or {pickled}.", "Name a folder or repository with weights.")


def needed_files(names: Collection[str], read: Callable[[str], Any], source: str, stem: str) -> list[str]:
    config = "config.json" if stem == "model" else "adapter_config.json"
    if config not in names:
        adapter = stem == "model" and "adapter_config.json" in names
        remedy = "It is an adapter: put it in lora.sources." if adapter else "Name what `save_pretrained` wrote."
        raise InputError(f"{source} has no {config}.", remedy)
    support = [name for name in names if "/" not in name and any(fnmatch(name, pattern) for pattern in _SUPPORT)]
    return sorted({*support, *weight_files(names, read, source, stem)})


def needed_local_files(folder: Path, stem: str) -> list[str]:
    return needed_files(_names(folder), lambda name: read_json(folder / name), str(folder), stem)


def local_files(folder: Path, stem: str = "model") -> list[str]:
    return _checked(folder, needed_local_files(folder, stem))


def local_weight_files(folder: Path, stem: str = "model") -> list[str]:
    return _checked(folder, weight_files(_names(folder), lambda name: read_json(folder / name), str(folder), stem))


def read_origin(folder: Path) -> "Origin":
    """What `download` recorded, or else just the folder's name."""
    # The gate of every run lists a local model's files, and has no other use for pydantic.
    from pipeline.sources.origin import Origin

    path = folder / ORIGIN_FILE
    return Origin.parse(read_json(path)) if path.exists() else Origin(source=folder.name)


def _names(folder: Path) -> list[str]:
    if not folder.is_dir():
        raise InputError(f"The folder {folder} does not exist.", "Check the path.")
    return [path.name for path in folder.iterdir() if path.is_file()]


def _checked(folder: Path, names: list[str]) -> list[str]:
    for name in names:
        with (folder / name).open("rb") as stream:
            start = stream.read(len(_LFS_POINTER))
        if start == _LFS_POINTER:
            raise InputError(f"{folder / name} is a Git LFS pointer, not the file.", "Run `git lfs pull` there.")
        cut_archive = name.endswith(".bin") and start.startswith(b"PK") and not zipfile.is_zipfile(folder / name)
        if cut_archive or (name.endswith(".safetensors") and not _is_whole(folder / name)):
            raise InputError(f"{folder / name} is cut short or damaged.", "Copy or download it again.")
    return names


def _is_whole(path: Path) -> bool:
    """Opening it checks that it holds exactly the data that its header lists."""
    try:
        with safe_open(path, "numpy"):
            return True
    except SafetensorError:
        return False
