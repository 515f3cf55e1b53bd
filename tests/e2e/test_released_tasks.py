"""An export with version 1 of `tasks/suite.json`. The archive is frozen: when this fails, mend the product."""

import tarfile
from xml.etree import ElementTree

from pipeline.cli.main import main
from pipeline.files import read_json, sha256
from tests.support.project import ROOT

ARCHIVE = ROOT / "tests/released/tasks-1.tar.gz"


def test_its_tasks_run_again_and_lose_no_answer(tmp_path, capsys):
    assert sha256(ARCHIVE) == "a782497ecdbffc32893186ffe22445915f24dd242a533a2e58ff925594c3b046"
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    folder, junit = tmp_path / "tasks-1", tmp_path / "junit.xml"
    assert read_json(folder / "tasks/suite.json")["format_version"] == 1
    assert main(["verify", "--engine_dir", str(folder), "--junit", str(junit)]) == 0
    assert "tasks.facts goes from 100.0% to 100.0%" in capsys.readouterr().out
    assert len([case for case in ElementTree.parse(junit).iter("testcase") if "facts" in str(case.attrib)]) > 16
