"""The user's repository, as a sweep sees it: a snapshot goes out, and experiments come back. No file is touched."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dvc.exceptions import DvcException
from dvc.repo import Repo
from dvc.repo.experiments.refs import ExpRefInfo

from pipeline.errors import InputError
from pipeline.experiments.git import git, head_commit, identity
from pipeline.experiments.worker import WorkSite


class GitProject:
    def __init__(self, root: Path, also: Sequence[Path]) -> None:
        """The snapshot has every tracked file as it is now, and the new files under `also`."""
        self.root = root
        self.baseline = head_commit(root)
        self._prefix = self._git("rev-parse", "--show-prefix")
        with self._index() as index:
            if (own := root / self._git("rev-parse", "--git-path", "index")).exists():
                shutil.copy2(own, index["GIT_INDEX_FILE"])
            self._git("add", "--update", environment=index)
            self._git("add", "--", *(str(path) for path in also if (root / path).exists()), environment=index)
            self._tree = self._git("write-tree", environment=index)

    def archive(self) -> bytes:
        return git(self.root, "archive", "--format=tar", self._tree)

    def has(self, name: str) -> bool:
        return bool(self._git("for-each-ref", self._ref(name)))

    def commit(self, name: str, message: str, files: dict[str, bytes], remote: str | None) -> None:
        """Record the snapshot with `files` as an experiment, once its outputs have come from `remote`, if any."""
        entries = "".join(
            f"100644 {self._git('hash-object', '-w', '--stdin', data=data)}\t{self._prefix}{path}\0"
            for path, data in files.items()
        )
        with self._index() as index:
            self._git("read-tree", self._tree, environment=index)
            self._git("update-index", "--add", "-z", "--index-info", data=entries.encode(), environment=index)
            tree = self._git("write-tree", environment=index)
        options = "--no-gpg-sign", "-p", self.baseline, "-m", message
        commit = self._git("commit-tree", *options, tree, environment=identity(self.root))
        if remote:
            with self._dvc() as dvc:
                # In a commit's own config, DVC resolves a relative path against the wrong folder.
                settings = {"remote": {remote.lower(): dict(dvc.config["remote"][remote.lower()])}}
                dvc.fetch(revs=[commit], workspace=False, remote=remote, run_cache=True, config=settings)
        self._git("update-ref", self._ref(name), commit)

    def local_site(self, work_dir: Path) -> WorkSite:
        with self._dvc() as dvc:
            cache = dvc.config["cache"] | {"dir": dvc.cache.local_cache_dir}
        return WorkSite(root=self.root, work_dir=work_dir, cache=cache, remote=None, push_weights=False)

    def remote_site(self, name: str | None, *, push_weights: bool) -> tuple[WorkSite, str]:
        """With the remote's name. Its settings include those of `config.local`, and a path in them is absolute."""
        with self._dvc() as dvc:
            name = name or dvc.config["core"].get("remote")
            if not name or name.lower() not in dvc.config["remote"]:
                raise InputError(
                    f"A cluster shares outputs through a DVC remote, and there is no {name or 'default'} remote.",
                    "Add one that every node can reach: dvc remote add --default storage s3://bucket/path",
                )
            remote = dict(dvc.config["remote"][name.lower()])
            cache = {"type": dvc.config["cache"].get("type", "copy")}
        return WorkSite(root=self.root, work_dir=None, cache=cache, remote=remote, push_weights=push_weights), name

    def _ref(self, name: str) -> str:
        return str(ExpRefInfo(self.baseline, name))

    def _git(self, *arguments: str, data: bytes = b"", environment: dict[str, str] | None = None) -> str:
        return git(self.root, *arguments, data=data, environment=environment).decode().strip()

    @contextmanager
    def _index(self) -> Iterator[dict[str, str]]:
        with tempfile.TemporaryDirectory() as folder:
            yield {"GIT_INDEX_FILE": f"{folder}/index"}

    @contextmanager
    def _dvc(self) -> Iterator[Repo]:
        try:
            with Repo(str(self.root), _wait_for_lock=True) as dvc:
                yield dvc
        except DvcException as error:
            raise InputError(f"DVC failed: {error}", "Mend that, and run the sweep again.") from error
