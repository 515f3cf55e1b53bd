"""The Hugging Face hub: revisions, listings and verified downloads. Its token never leaves the client."""

import hashlib
import ssl
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from pipeline.console import log
from pipeline.errors import InputError
from pipeline.files import folder_files, sha256, write_text
from pipeline.sources.licences import card_license, named_license

_RETRY = "Run it again; files that arrived whole are kept."
_WAITS = (1, 2, 4, 8, 16)  # seconds, unless the hub asks for another time
_LONGEST_WAIT = 300


def is_offline() -> bool:
    return constants.HF_HUB_OFFLINE


def describe_repository(repo: str, revision: str, kind: str = "model") -> dict[str, Any]:
    """`commit`, `license` and the `files` of a model or dataset at a branch, tag or commit."""
    with _explained(repo, revision):
        if is_offline():
            folder = Path(
                hub.snapshot_download(repo, revision=revision, repo_type=kind, allow_patterns=[], local_files_only=True)
            )
            return {"commit": folder.name, "license": card_license(folder), "files": list(folder_files(folder))}
        info = _repository_info(repo, revision, kind)
    _note_ref(repo, revision, kind, info.sha)
    return {
        "commit": info.sha,
        "license": named_license(info.card_data.to_dict()) if info.card_data else None,
        "files": sorted(file.rfilename for file in info.siblings or ()),
    }


def cached_file(repo: str, commit: str, name: str, kind: str = "model") -> Path:
    """A file in the hub client's own cache, checked against the hub's hash."""
    with _explained(repo, commit):
        # A second try goes past the cache, which may hold a damaged copy.
        for fresh in (False,) if is_offline() else (False, True):
            path = Path(hub.hf_hub_download(repo, name, revision=commit, repo_type=kind, force_download=fresh))
            if _matches(path, _etag(path, hub.hf_hub_url(repo, name, revision=commit, repo_type=kind))):
                return path
    if is_offline():
        raise InputError(f"{name} of {repo} is damaged in the hub's cache.", "Run it once without HF_HUB_OFFLINE.")
    raise InputError(f"{name} of {repo} arrived damaged: its hash is not the one that the hub gives.", _RETRY)


def _repository_info(repo: str, revision: str, kind: str) -> Any:
    """The client waits and tries again for a file, but not for this."""
    waits = iter(_WAITS)
    while True:
        try:
            return hub.HfApi().repo_info(repo, revision=revision, repo_type=kind, timeout=30)
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            if (status != 429 and status < 500) or (wait := next(waits, None)) is None:
                raise
            asked = error.response.headers.get("Retry-After", "")
            wait = min(int(asked), _LONGEST_WAIT) if asked.isdecimal() else wait
            log.info("The hub answered %d; trying again in %d s.", status, wait)
            time.sleep(wait)


def _note_ref(repo: str, revision: str, kind: str, commit: str) -> None:
    """Files are fetched by commit, so the client would not learn the branch by which an offline run asks for them."""
    ref = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type=kind), "refs", revision)
    if revision != commit and not ref.exists():
        with suppress(OSError):
            write_text(ref, commit)


def _etag(path: Path, url: str) -> str:
    """The cache names each blob by it, unless its file system has no links."""
    if path.is_symlink():
        return path.readlink().name
    return "" if is_offline() else hub.get_hf_file_metadata(url, retry_on_errors=True).etag or ""


def _matches(path: Path, etag: str) -> bool:
    """The ETag is the SHA-256 of a large file, and the Git blob id of a small one, in SHA-1 or in SHA-256."""
    algorithm = {40: "sha1", 64: "sha256"}.get(len(etag))
    if algorithm is None or (algorithm == "sha256" and sha256(path) == etag):
        return True
    with path.open("rb") as file:
        blob = hashlib.new(algorithm, b"blob %d\0" % path.stat().st_size)
        return hashlib.file_digest(file, lambda: blob).hexdigest() == etag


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
    if status == 429:
        return InputError(
            f"The hub still limits the rate of requests for {repo} (429).",
            "Run `hf auth login`, which raises the limit, or try again later.",
        )
    if status is not None and status >= 400:
        return InputError(f"The hub answered {status} for {repo}.", "Try again later.")
    if is_offline() and among(errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError):
        return InputError(
            f"HF_HUB_OFFLINE is set, and the hub's cache does not hold all of {repo} at {revision}.",
            f"Unset it, or fill the cache where there is a network: hf download {repo} --revision {revision}",
        )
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
    if any("xet" in frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)) and not getattr(
        error, "errno", None
    ):
        return InputError(f"The Xet transfer from {repo} failed: {error}", "Run it again with HF_HUB_DISABLE_XET=1.")
    return None
