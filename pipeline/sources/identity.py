"""What makes a model the network that it is, apart from how it reads and ends a text."""

from pathlib import Path
from typing import Any

from pipeline.sources.configs import TOKEN_KEYS, local_config
from pipeline.sources.repository import local_weight_files
from pipeline.specs import Repository


def network_identity(repository: Repository, folder: Path) -> dict[str, Any]:
    """Of the files of `repository`, which are in `folder`."""
    names = [*local_weight_files(folder), *(name for name in repository.files if name.endswith(".py"))]
    return {
        "config": repr(network_config(local_config(folder))),  # as text, since it may hold NaN
        "files": {name: repository.files[name] or repository.commit for name in names},
    }


def network_config(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in (*TOKEN_KEYS, "_name_or_path")}


def token_settings(config: dict[str, Any]) -> dict[str, Any]:
    """What `network_config` leaves out."""
    return {key: config[key] for key in TOKEN_KEYS if key in config}
