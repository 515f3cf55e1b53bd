"""Which files of a model or adapter repository are needed, be it on the hub or in a folder."""

import os
import re
import zipfile
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from pipeline.errors import InputError
from pipeline.files import read_json, read_object
from pipeline.sources.configs import QUANTIZER_FILE
from pipeline.sources.licences import LICENCE_PATTERNS

if TYPE_CHECKING:
    from pipeline.sources.origin import Origin

ORIGIN_FILE = "origin.json"
ADAPTER_CONFIG = "adapter_config.json"
NAMED_TEMPLATES = "additional_chat_templates"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json", "tiktoken.model")
_SUPPORT = (  # in lower case
    "config.json",
    QUANTIZER_FILE,
    "generation_config.json",
    *VOCABULARY_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "*.py",  # run only under model.trust_remote_code
    *LICENCE_PATTERNS,
)
_FSDP_WEIGHTS = "pytorch_model_fsdp.bin"  # Trainer's full state dict under FSDP
_SHARD = re.compile(r"model-\d+-of-(\d+)\.safetensors")
_LFS_POINTER = b"version https://git-lfs"
# What a folder that is no model holds instead, and the way from there to a model.
_NEAR_MISSES = (
    ("*.distcp", "It holds FSDP's shards: join them with `accelerate merge-weights`."),
    ("global_step*/*", "It holds DeepSpeed's shards: join them with the zero_to_fp32.py beside them."),
    ("*.gguf", "A GGUF file is an engine already. Name the model that it was made from."),
    ("consolidated*", "Name a copy in the layout of transformers."),
)


def weight_files(names: Collection[str], read: Callable[[str], Any], source: str, stem: str = "model") -> list[str]:
    """One set of weights, safetensors if there are any: a single file, or shards after their index, if any."""
    pickled = "pytorch_model.bin" if stem == "model" else f"{stem}.bin"
    for single in (f"{stem}.safetensors", pickled):
        if single in names:
            return [single]
        if (index := f"{single}.index.json") in names and (shards := _indexed(index, read(index), names, source)):
            return [index, *shards]
    if stem == "model" and (others := _unindexed(names, source) or [name for name in names if name == _FSDP_WEIGHTS]):
        return others
    raise InputError(f"{source} has no {stem}.safetensors or {pickled}.", _remedy(names, source, stem))


def is_usual(weights: list[str]) -> bool:
    """Whether transformers finds these by itself."""
    return weights[0] != _FSDP_WEIGHTS and not _SHARD.fullmatch(weights[0])


def needed_files(names: Collection[str], read: Callable[[str], Any], source: str, stem: str) -> list[str]:
    """A model gets no adapter's config, for transformers would follow that to other weights."""
    config = "config.json" if stem == "model" else ADAPTER_CONFIG
    if config not in names:
        raise InputError(f"{source} has no {config}.", _remedy(names, source, stem))
    support = [name for name in names if "/" not in name and any(fnmatchcase(name.lower(), one) for one in _SUPPORT)]
    templates = [name for name in names if re.fullmatch(rf"{NAMED_TEMPLATES}/[^/\\]+\.jinja", name)]
    return sorted({config, *support, *templates, *weight_files(names, read, source, stem)})


def holds_adapter(names: Collection[str]) -> bool:
    return ADAPTER_CONFIG in names and any(name.startswith("adapter_model.") for name in names)


def needed_local_files(folder: Path, stem: str) -> list[str]:
    return needed_files(local_names(folder), lambda name: read_object(folder / name), str(folder), stem)


def local_files(folder: Path, stem: str = "model") -> list[str]:
    return _checked(folder, needed_local_files(folder, stem))


def local_weight_files(folder: Path, stem: str = "model") -> list[str]:
    names = weight_files(local_names(folder), lambda name: read_object(folder / name), str(folder), stem)
    return _checked(folder, names)


def local_names(folder: Path) -> list[str]:
    """Its files, and those one level down."""
    if folder.is_file():
        raise InputError(
            f"{folder} is a file.", f"Name the folder that `save_pretrained` wrote, such as {folder.parent}."
        )
    if not folder.is_dir():
        raise InputError(f"The folder {folder} does not exist.", "Check the path.")
    paths = (*folder.iterdir(), *folder.glob("*/*"))
    return [path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path)]


def read_origin(folder: Path) -> "Origin":
    """What `download` recorded, or else just the folder's name."""
    # The gate of every run lists a local model's files, and has no other use for pydantic.
    from pipeline.sources.origin import Origin

    path = folder / ORIGIN_FILE
    return Origin.parse(read_json(path)) if path.exists() else Origin(source=folder.name)


def _indexed(index: str, content: dict[str, Any], names: Collection[str], source: str) -> list[str]:
    places = content.get("weight_map")
    shards = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    for shard in shards:
        if Path(shard).name != shard or "\\" in shard or not index.endswith(f"{Path(shard).suffix or '?'}.index.json"):
            raise InputError(
                f"{source}: {index} names {shard!r}, which is not a weight file in its own folder.",
                "Do not use this model unless its index is mended.",
            )
        if shard not in names:
            raise InputError(
                f"{source} lacks the shard {shard}, which {index} names.",
                "Fetch the missing file. If the index is left from an earlier save, delete it.",
            )
    return shards


def _unindexed(names: Collection[str], source: str) -> list[str]:
    counts = {name: int(match[1]) for name in sorted(names) if (match := _SHARD.fullmatch(name))}
    if any(count != len(counts) for count in counts.values()):
        raise InputError(
            f"{source} has no index, and its shards are not one whole set: {', '.join(counts)}.",
            "Fetch the missing ones, or delete those of an earlier save.",
        )
    return list(counts)


def _remedy(names: Collection[str], source: str, stem: str) -> str:
    if stem == "model" and holds_adapter(names):
        return "It is an adapter: put it in lora.sources, and name its base model here."
    if (
        stem != "model"
        and "config.json" in names
        and any(name.startswith(("model", "pytorch_model")) for name in names)
    ):
        return "It is a whole model: name it in model.source."
    config = "config.json" if stem == "model" else ADAPTER_CONFIG
    if inner := [name.removesuffix(f"/{config}") for name in names if name.endswith(f"/{config}")]:
        latest = max(inner, key=lambda name: (len(name), name))  # checkpoint-1000 comes after checkpoint-500
        return f"Name one of the folders in it, such as {source}/{latest}."
    known = (remedy for pattern, remedy in _NEAR_MISSES if any(fnmatchcase(name, pattern) for name in names))
    return next(known, "Name what `save_pretrained` wrote.")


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
