"""Downloads, pins and errors, against a mock hub."""

import json
import shutil
import socket
import sys

import pytest

from pipeline.files import folder_files
from tests.support import tiny
from tests.support.mock_hub import MockHub

TOKEN = "hf_secretsecretsecret"


@pytest.fixture
def hub(project, tmp_path):
    with MockHub() as server:
        project.environment |= server.environment(tmp_path / "hf") | {"HF_TOKEN": TOKEN}
        yield server
        server.shutdown()


def use(project, source, **more):
    project.write("conf/model/tiny.yaml", json.dumps({"source": source} | more))


def test_a_revision_is_pinned_once_one_set_of_weights_is_fetched_and_the_token_stays_out(project, hub, zoo, tmp_path):
    repo = shutil.copytree(zoo.model(), tmp_path / "repo")
    (repo / "pytorch_model.bin").write_bytes(b"a second set of weights")
    commit = hub.publish("maker/Tiny", repo)
    use(project, "maker/Tiny")
    output = project.repro("build").output
    origin = {"source": "maker/Tiny", "commit": commit, "license": "mit"}
    assert project.json("artifacts/engine/manifest.json")["origin"] == origin
    assert not any("pytorch_model.bin" in path for _, path in hub.requests)
    assert not (project.root / "artifacts/model/.cache").exists()
    assert f"Bearer {TOKEN}" in hub.tokens and TOKEN not in output
    assert not [name for name, path in folder_files(project.root).items() if TOKEN.encode() in path.read_bytes()]

    hub.publish("maker/Tiny", zoo.model(seed=1))
    hub.requests.clear()
    assert project.repro("build").ran == set()
    assert hub.requests == []


def test_a_damaged_or_cut_download_fails_and_the_next_run_fetches_only_the_rest(project, hub, zoo):
    hub.publish("maker/tiny", zoo.model())
    use(project, "maker/tiny")
    project.enginesmith("stage", "configure")
    before = project.hashes("model")
    for fault, message in ((hub.corrupt, "arrived damaged"), (hub.cut, "cut short")):
        fault.add("model.safetensors")
        assert message in project.enginesmith("stage", "download", ok=False).output
        assert project.hashes("model") == before
        fault.clear()
    hub.requests.clear()
    project.repro("download")
    weights = "artifacts/model/model.safetensors"
    assert project.hashes("model")[weights] == before[weights]
    assert not any(verb == "GET" and path.endswith("generation_config.json") for verb, path in hub.requests)


def test_each_hub_error_has_its_own_remedy(project, hub, zoo):
    hub.publish("maker/tiny", zoo.model())
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        cases = [
            ("status/401", "main", hub.url, "hf auth login"),
            ("status/403", "main", hub.url, "forbidden"),
            ("status/403-GatedRepo", "main", hub.url, "Accept its licence"),
            ("maker/missing", "main", hub.url, "Check the name"),
            ("maker/tiny", "v9", hub.url, "no revision 'v9'"),
            ("maker/tiny", "main", hub.url.replace("http", "https"), "SSL_CERT_FILE"),
            ("maker/tiny", "main", f"http://127.0.0.1:{unused.getsockname()[1]}", "cannot be reached"),
        ]
        for source, revision, endpoint, remedy in cases:
            use(project, source, revision=revision)
            project.environment["HF_ENDPOINT"] = endpoint
            output = project.enginesmith("stage", "configure", ok=False).output
            assert remedy in output and "Traceback" not in output and TOKEN not in output
    project.environment["HF_HUB_OFFLINE"] = "1"
    assert "HF_HUB_OFFLINE" in project.enginesmith("stage", "configure", ok=False).output


def test_an_impossible_combination_is_refused_before_any_weights_are_fetched(project, hub, zoo):
    hub.publish("maker/tiny", zoo.model())
    use(project, "maker/tiny")
    project.configure(quantize="fp8")
    assert "The nearest is quantize=int8" in project.repro(ok=False).output
    assert not any("safetensors" in path for _, path in hub.requests)


def test_a_data_set_is_pinned_and_read_only_as_far_as_needed(project, hub, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    import pyarrow

    (tmp_path / "data/3.0.0").mkdir(parents=True)
    for name in ("train-0", "train-1", "test-0"):
        parquet.write_table(pyarrow.table({"article": tiny.sentences(80)}), tmp_path / f"data/3.0.0/{name}.parquet")
    commit = hub.publish("maker/news", tmp_path / "data")
    project.configure({"evaluate.source": "hf://datasets/maker/news/3.0.0/train-*", "evaluate.column": "article"})
    project.enginesmith("stage", "configure")
    text = project.json("artifacts/specs/tokenize.json")["evaluation"]
    assert (text["commit"], text["files"]) == (commit, ["3.0.0/train-0.parquet", "3.0.0/train-1.parquet"])
    script = (
        "from pipeline.text.corpus import read_documents; from pipeline.specs import Corpus;"
        f"print(next(read_documents(Corpus.parse({text!r}))))"
    )
    assert tiny.sentences(1)[0] in project.run(sys.executable, "-c", script).output
    assert not any("train-1" in path for _, path in hub.requests)
