"""Downloads, pins and errors, against a mock hub."""

import hashlib
import json
import shutil
import socket
import sys

import pytest

from pipeline.errors import ConfigError
from pipeline.files import folder_files
from pipeline.sources.addresses import Address, hub_dataset, hub_model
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
            ("status/429", "main", hub.url, "raises the limit"),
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


def test_an_outage_is_waited_out_and_a_full_cache_then_serves_offline(project, hub, zoo, tmp_path):
    hub.git_hash = hashlib.sha256
    hub.publish("maker/tiny", zoo.model())
    use(project, "maker/tiny")
    elsewhere = project.copy(tmp_path / "elsewhere")
    hub.outages += [429, 503, None, 503]
    project.repro("download")
    assert not hub.outages

    hub.requests.clear()
    elsewhere.environment = project.environment | {"HF_HUB_OFFLINE": "1"}
    elsewhere.repro("download")
    assert elsewhere.hashes("model").keys() == project.hashes("model").keys()
    assert elsewhere.json("artifacts/model/weights.json") == project.json("artifacts/model/weights.json")
    assert hub.requests == []

    next((tmp_path / "hf").glob("hub/*/snapshots/*/tokenizer.json")).write_text("{}")
    assert "damaged in the hub's cache" in elsewhere.enginesmith("stage", "download", ok=False).output


def test_a_pasted_address_of_a_subfolder_at_a_pull_request_is_fetched(project, hub, zoo, tmp_path):
    shutil.copytree(zoo.adapter(zoo.model()), tmp_path / "run/checkpoint-500")
    commit = hub.publish("maker/run", tmp_path / "run", "refs/pr/3")
    project.configure({"lora.sources": ["maker/run@refs/pr/3"]})
    assert "such as maker/run/checkpoint-500" in project.enginesmith("stage", "configure", ok=False).output
    project.configure({"lora.sources": [f"{hub.url}/maker/run/tree/refs%2Fpr%2F3/checkpoint-500"]})
    project.repro("adapters")
    origin = project.json("artifacts/adapters/runtime/0/origin.json")
    assert (origin["source"], origin["commit"]) == ("maker/run/checkpoint-500", commit)
    assert (project.root / "artifacts/adapters/runtime/0/adapter_model.safetensors").exists()


@pytest.mark.parametrize(
    ("source", "address"),
    [
        ("gpt2", Address("gpt2", None, "")),
        ("a/b@feature/x", Address("a/b", "feature/x", "")),
        ("a/b/checkpoint-500@v1", Address("a/b", "v1", "checkpoint-500")),
        ("hf://a/b", Address("a/b", None, "")),
        ("hf://models/a/b@refs/pr/3/run/last", Address("a/b", "refs/pr/3", "run/last")),
        ("https://huggingface.co/a/b/", Address("a/b", None, "")),
        ("hf.co/a/b?library=transformers", Address("a/b", None, "")),
        ("https://huggingface.co/gpt2/tree/main", Address("gpt2", "main", "")),
        ("https://huggingface.co/a/b/blob/v1/c/config.json", Address("a/b", "v1", "c")),
        ("./a/b", None),
        ("here/no/such", None),
    ],
)
def test_each_way_to_name_a_model(source, address, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path)
    assert hub_model(source) == address


@pytest.mark.parametrize("revision", ["refs/convert/parquet", "refs%2Fconvert%2Fparquet", "~parquet"])
def test_each_way_to_name_a_converted_data_set(revision):
    expected = Address("a/b", "refs/convert/parquet", "default/train/*")
    assert hub_dataset(f"hf://datasets/a/b@{revision}/default/train/*") == expected
    assert hub_dataset(f"https://huggingface.co/datasets/a/b/tree/{revision}/default/train/*") == expected
    with pytest.raises(ConfigError, match="is no model"):
        hub_model(f"hf://datasets/a/b@{revision}")
