"""`approve`, `export` and `init` finish or leave what was there: when killed, on other file systems, two at once."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from pipeline import publishing
from pipeline.cli.main import main
from pipeline.errors import InputError
from pipeline.files import folder_files, write_text
from pipeline.publishing import filling, finish_replacing, replacing

OLD = {"approval.json": "old", "gone/a.npy": "old"}
NEW = {"approval.json": "new", "lora-0/a.npy": "new", "manifest.json": "new"}
CHANGES_A_FILE = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "ctypes.dlsym"}


def write(folder, files):
    for name, text in files.items():
        write_text(folder / name, text)


def content(folder):
    return {name: path.read_text() for name, path in folder_files(folder).items()}


def visible(folder):
    return {name: text for name, text in content(folder).items() if not name.startswith(".enginesmith")}


def forked(action):
    if child := os.fork():
        return child
    status = 1
    try:
        status = action() or 0
    finally:
        os._exit(status)


def exit_status(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def killed_at(step, action, events=CHANGES_A_FILE):
    """Whether `action` got as far as that call to the system, where it is killed."""

    def doomed():
        count = itertools.count()
        sys.addaudithook(lambda name, _: name in events and next(count) == step and signal.raise_signal(signal.SIGKILL))
        return action()

    status = exit_status(forked(doomed))
    assert status in (0, -signal.SIGKILL)
    return status != 0


def replace(folder, files=NEW):
    with replacing(folder) as scratch:
        write(scratch, files)


def fill(folder, files=NEW):
    with filling(folder, InputError, last="manifest.json") as scratch:
        write(scratch, files)


@pytest.fixture
def mount():
    mounted = []

    def at(folder, *what):
        folder.mkdir(parents=True, exist_ok=True)
        if subprocess.run(["mount", *(what or ("-t", "tmpfs", "tmpfs")), folder], capture_output=True).returncode:
            pytest.skip("mounting needs root")
        mounted.append(folder)
        return folder

    yield at
    for folder in reversed(mounted):
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_killed_replacement_leaves_the_old_or_the_new_and_no_second_set(tmp_path):
    folder = tmp_path / "goldens/model/target"
    outcomes = []
    for step in itertools.count():
        replace(folder, OLD)
        assert os.listdir(folder.parent) == ["target"]
        if not killed_at(step, lambda: replace(folder)):
            break
        outcomes.append(content(folder))
        assert list(tmp_path.glob("goldens/*/*/approval.json")) == [folder / "approval.json"]
    assert all(outcome in (OLD, NEW) for outcome in outcomes) and OLD in outcomes and NEW in outcomes


def test_where_folders_cannot_be_exchanged_the_next_command_finishes_a_killed_replacement(tmp_path, monkeypatch):
    monkeypatch.setattr(publishing, "_exchange", lambda *_: False)
    folder = tmp_path / "target"
    for step in itertools.count():
        replace(folder, OLD)
        if not killed_at(step, lambda: replace(folder)):
            break
        assert (folder / "approval.json").exists()
        finish_replacing(folder)
        assert content(folder) in (OLD, NEW)
    assert content(folder) == NEW and os.listdir(tmp_path) == ["target"]


@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_filling_leaves_all_or_nothing(tmp_path, exists):
    folder = tmp_path / "export"
    for step in itertools.count():
        if exists:
            folder.mkdir(mode=0o700)
        if not killed_at(step, lambda: fill(folder)):
            break
        if content(folder) != NEW:
            assert folder.exists() == exists and not content(folder)
            fill(folder)
            assert content(folder) == NEW and os.listdir(tmp_path) == ["export"]
        shutil.rmtree(folder)
    assert not exists or folder.stat().st_mode & 0o777 == 0o700


def test_a_folder_that_is_filled_in_place_is_unusable_until_it_is_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for step in itertools.count():
        if not killed_at(step, lambda: fill(Path("."))):
            break
        if visible(tmp_path) != NEW:
            assert not (tmp_path / "manifest.json").exists()
            fill(Path("."))
            assert content(tmp_path) == NEW
        subprocess.run(["find", ".", "-mindepth", "1", "-delete"], check=True)
    assert sorted(os.listdir(".")) == ["approval.json", "lora-0", "manifest.json"]


def test_what_a_user_changed_after_a_kill_is_never_taken_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    step = 0
    while not (tmp_path / "approval.json").exists():
        assert killed_at(step, lambda: fill(Path(".")))
        step += 1
    (tmp_path / "approval.json").write_text("mine")
    with pytest.raises(InputError):
        fill(Path("."))
    assert (tmp_path / "approval.json").read_text() == "mine"


def test_volumes_and_links_to_other_file_systems(tmp_path, mount):
    volume = mount(tmp_path / "volume")
    (volume / "lost+found").mkdir()
    fill(volume, OLD)
    assert content(volume) == OLD
    replace(volume)
    assert content(volume) == NEW and (volume / "lost+found").is_dir()

    (tmp_path / "same disk").mkdir()
    fill(mount(tmp_path / "bound here", "--bind", tmp_path / "same disk"))
    assert content(tmp_path / "same disk") == NEW

    (tmp_path / "goldens").symlink_to(mount(tmp_path / "other"))
    replace(tmp_path / "goldens/model/target", OLD)
    replace(tmp_path / "goldens/model/target")
    assert content(tmp_path / "other") == {f"model/target/{name}": text for name, text in NEW.items()}


@pytest.mark.parametrize("in_place", [False, True])
def test_of_several_at_once_one_fills_the_folder_and_the_rest_are_refused(tmp_path, monkeypatch, in_place):
    folder = tmp_path / "export"
    if in_place:
        folder.mkdir()
        monkeypatch.chdir(folder)

    def slowly(text):
        try:
            with filling(folder, InputError, last="manifest.json") as scratch:
                for name in NEW:
                    write(scratch, {name: text})
                    time.sleep(0.05)
        except InputError:
            return 7

    children = {text: forked(lambda text=text: slowly(text)) for text in "abcd"}
    statuses = {text: exit_status(child) for text, child in children.items()}
    assert sorted(statuses.values()) == [0, 7, 7, 7]
    assert content(folder) == dict.fromkeys(NEW, min(statuses, key=statuses.get))
    assert os.listdir(tmp_path) == ["export"]


def test_several_replacements_at_once_leave_one_whole(tmp_path):
    children = [forked(lambda files=files: replace(tmp_path / "target", files)) for files in (OLD, NEW) * 4]
    assert [exit_status(child) for child in children] == [0] * 8
    assert content(tmp_path / "target") in (OLD, NEW) and os.listdir(tmp_path) == ["target"]


@pytest.mark.parametrize("present", [None, ".git", ".venv"])
def test_init_can_be_run_again_after_a_kill(tmp_path, present):
    def git(*arguments):
        return subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True, check=True).stdout

    # Each of these events follows several of the others, and so the kills fall in every phase.
    for step in itertools.count(0, 4):
        folder = tmp_path / str(step)
        if present:
            (folder / present).mkdir(parents=True)
        if present == ".git":
            git("init", "--quiet")
        killed = killed_at(step, lambda f=folder: main(["init", str(f)]), {"os.rename", "subprocess.Popen"})
        if not present and folder.exists():
            assert main(["init", str(folder)]) == 1
        elif killed:
            assert main(["init", str(folder)]) == 0
        assert git("status", "--porcelain") == "" and git("rev-list", "--count", "HEAD") == "1\n"
        assert "dvc.yaml" in git("ls-files") and not list(folder.glob(".*.partial"))
        if not killed:
            break


def test_init_leaves_a_repository_as_it_was_if_git_refuses_the_commit(tmp_path, capsys):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    write(tmp_path, {".git/hooks/pre-commit": "#!/bin/sh\nexit 1\n"})
    (tmp_path / ".git/hooks/pre-commit").chmod(0o755)
    assert main(["init", str(tmp_path)]) == 1
    assert "`git commit` failed" in capsys.readouterr().err and os.listdir(tmp_path) == [".git"]
    assert subprocess.run(["git", "status", "--porcelain"], cwd=tmp_path, capture_output=True).stdout == b""
