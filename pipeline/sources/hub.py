"""The Hugging Face hub: revisions, listings and verified downloads. Its token never leaves the client."""

import hashlib
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors

from pipeline.errors import InputError
from pipeline.files import read_json, sha256

_RETRY = "Run it again; files that arrived whole are kept."


def describe_repository(repo: str, revision: str, kind: str = "model") -> dict[str, Any]:
    """`commit`, `license` and the `files` of a model or dataset at a branch, tag or commit."""
    with _explained(repo, revision):
        info: Any = hub.HfApi().repo_info(repo, revision=revision, repo_type=kind, timeout=30)
    licence = info.card_data.get("license") if info.card_data else None
    return {
        "commit": info.sha,
        "license": ", ".join(licence) if isinstance(licence, list) else licence,
        "files": sorted(file.rfilename for file in info.siblings or ()),
    }


def cached_file(repo: str, commit: str, name: str, kind: str = "model") -> Path:
    """A file in the hub client's own cache."""
    with _explained(repo, commit):
        return Path(hub.hf_hub_download(repo, name, revision=commit, repo_type=kind))


def fetch_json(repo: str, commit: str, name: str) -> Any:
    return read_json(cached_file(repo, commit, name))


def download(repo: str, commit: str, name: str, folder: Path) -> None:
    """Fetch one file into `folder`, unless it is there already, and check it against the hub's hash."""
    with _explained(repo, commit):
        expected = hub.get_hf_file_metadata(hub.hf_hub_url(repo, name, revision=commit))
        if _matches(folder / name, expected):
            return
        (folder / name).unlink(missing_ok=True)
        # A second try goes past the client's cache, which may hold a damaged copy.
        for fresh in (False, True):
            hub.hf_hub_download(repo, name, revision=commit, local_dir=folder, force_download=fresh)
            if _matches(folder / name, expected):
                return
    (folder / name).unlink()
    raise InputError(f"{name} of {repo} arrived damaged: its hash is not the one that the hub gives.", _RETRY)


def _matches(path: Path, expected: Any) -> bool:
    """The ETag is the SHA-256 of a large file, and the Git blob id of a small one."""
    if not path.is_file() or path.stat().st_size != (expected.size or path.stat().st_size):
        return False
    etag = expected.etag or ""
    if len(etag) == 40:
        return hashlib.sha1(b"blob %d\0" % path.stat().st_size + path.read_bytes()).hexdigest() == etag
    return len(etag) != 64 or sha256(path) == etag


@contextmanager
def _explained(repo: str, revision: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (explained := _explain(error, repo, revision)) is None:
            raise
        raise explained from error


def _explain(error: BaseException, repo: str, revision: str) -> InputError | None:
    """The client wraps its causes in several ways, so look along the whole chain."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__

    def among(*kinds: type) -> bool:
        return any(isinstance(link, kinds) for link in chain)

    responses = (getattr(link, "response", None) for link in chain)
    status = next((response.status_code for response in responses if response is not None), None)
    if among(errors.GatedRepoError):
        return InputError(f"{repo} is gated.", "Accept its licence on its hub page, then run `hf auth login`.")
    if among(errors.RevisionNotFoundError):
        return InputError(f"{repo} has no revision {revision!r}.", "Name one of its branches, tags or commits.")
    if status == 401:
        return InputError(
            f"The hub wants a valid token for {repo} (401): it is private or does not exist, or the token has expired.",
            "Check the name. Then run `hf auth login`, or set HF_TOKEN.",
        )
    if status == 403:
        return InputError(
            f"Access to {repo} is forbidden (403).",
            "Give your token read access to it, or ask whoever runs your proxy or mirror to allow it.",
        )
    if status == 404:
        return InputError(f"{repo} was not found on the hub (404).", "Check the name. For a folder, start with ./")
    if status is not None and status >= 400:
        return InputError(f"The hub answered {status} for {repo}.", "Try again later.")
    if among(errors.OfflineModeIsEnabled):
        return InputError(f"{repo} is needed, but HF_HUB_OFFLINE is set.", "Unset it, or name a local folder.")
    if among(ssl.SSLError):
        return InputError(
            f"The TLS connection to the hub failed for {repo}.",
            "Behind a proxy, point SSL_CERT_FILE at its certificate. Check HF_ENDPOINT too.",
        )
    names = " ".join(kind.__name__ for link in chain for kind in type(link).__mro__)
    if "RemoteProtocolError" in names or "ReadError" in names or "Consistency check" in str(error):
        return InputError(f"The download from {repo} was cut short.", _RETRY)
    if "TransportError" in names or among(ConnectionError, TimeoutError, errors.LocalEntryNotFoundError):
        return InputError(f"The hub cannot be reached for {repo}.", "Check the network, the proxy and HF_ENDPOINT.")
    return None
