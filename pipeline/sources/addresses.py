"""The ways to name a repository of the hub: by its id, as `hf://`, or by the address of its page."""

import os
import re
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from pipeline.errors import ConfigError
from pipeline.sources.locations import locate

_NAME = r"\w[\w.-]*"
_REVISION = r"refs/(?:pr|convert)/[\w.-]+|[^/]+"  # only the hub's own refs hold a slash that is not escaped
_ID = re.compile(rf"({_NAME}(?:/{_NAME})?)((?:/{_NAME})*)/?(?:@([\w./-]+))?", re.ASCII)
_URI = re.compile(rf"({_NAME}(?:/{_NAME})?)(?:@({_REVISION}))?(/.*)?", re.ASCII)
_PAGE = re.compile(rf"({_NAME}(?:/{_NAME})??)(?:/(?:tree|blob|resolve|commit)/({_REVISION})(/.*)?)?", re.ASCII)
_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
_MODEL_FILE = re.compile(r"(^|/)[^/]*\.(json|safetensors|bin|md)$")


@dataclass(frozen=True)
class Address:
    repo: str
    revision: str | None
    path: str  # a model's subfolder, or a pattern for a data set's files; it may be empty


def hub_model(source: str) -> Address | None:
    """None for a local path. A folder that exists wins over a repository of the same name."""
    if locate(source).exists():
        return None
    if spelled := _spelled_out(source):
        kind, address = spelled
        if kind != "models":
            raise ConfigError(f"{source} is no model.", "Name a model's repository, such as owner/name.")
        return Address(address.repo, address.revision, _MODEL_FILE.sub("", address.path))
    match = _ID.fullmatch(source)
    mistyped_path = match and match[2] and locate(source.partition("/")[0]).is_dir()
    return Address(match[1], match[3], match[2].strip("/")) if match and not mistyped_path else None


def hub_dataset(source: str) -> Address | None:
    """None for a local path."""
    if not (spelled := _spelled_out(source)):
        return None
    if spelled[0] != "datasets":
        raise ConfigError(f"{source} is not a data set.", "Write hf://datasets/<owner>/<name>[@revision][/<files>].")
    return spelled[1]


def _spelled_out(source: str) -> tuple[str, Address] | None:
    """The kind of repository, and its address."""
    if source.startswith("hf://"):
        pattern, rest = _URI, source.removeprefix("hf://")
    elif source.startswith(("https://", "http://", *(f"{host}/" for host in _HOSTS))):
        url = urlsplit(source if "://" in source else f"https://{source}")
        if url.netloc not in (*_HOSTS, urlsplit(os.environ.get("HF_ENDPOINT", "")).netloc):
            raise ConfigError(f"{source} is not on the hub.", "Download it, and name the local copy.")
        pattern, rest = _PAGE, url.path.strip("/")
    else:
        return None
    kind, _, inside = rest.partition("/")
    if kind not in ("models", "datasets", "spaces"):
        kind, inside = "models", rest
    if not (match := pattern.fullmatch(inside)):
        raise ConfigError(f"{source} names no repository.", "Write owner/name, or paste the address of its files.")
    revision = match[2] and re.sub("^~", "refs/convert/", unquote(match[2]))
    return kind, Address(match[1], revision, unquote(match[3] or "").strip("/"))
