"""The manifest guards itself, and says which format it is."""

import shutil

import pytest

from pipeline.engines.opening import open_engine
from pipeline.errors import ArtifactError


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"max_seq_len": 128', '"max_seq_len": 129', "checksum"),
        ('"format_version": 2', '"format_version": 3', "format version 3"),
    ],
)
def test_a_changed_manifest_is_refused(zoo, tmp_path, old, new, message):
    path = shutil.copytree(zoo.build("openvino", zoo.model())[0], tmp_path / "engine") / "manifest.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ArtifactError, match=message):
        open_engine(path.parent)
