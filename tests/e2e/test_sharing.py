"""A build reaches a second clone through an S3 remote, served here by moto."""

import logging
import shutil

import pytest

from tests.support.project import Project

DUMMY_AWS = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "no_proxy": "127.0.0.1",
}


@pytest.fixture
def bucket(monkeypatch, caplog):
    pytest.importorskip("dvc_s3", reason="needs EXTRAS=s3")
    import boto3
    from moto.server import ThreadedMotoServer

    for name, value in DUMMY_AWS.items():
        monkeypatch.setenv(name, value)
    caplog.set_level(logging.ERROR, "werkzeug")
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint = "http://127.0.0.1:{1}".format(*server.get_host_and_port())
        yield boto3.resource("s3", endpoint_url=endpoint).create_bucket(Bucket="engines"), endpoint
    finally:
        server.stop()


def test_a_second_clone_gets_the_engine_and_the_weights_stay_home(project, bucket, tmp_path):
    store, endpoint = bucket
    project.dvc("remote", "add", "--default", "storage", "s3://engines/tiny")
    project.dvc("remote", "modify", "storage", "endpointurl", endpoint)
    project.commit()
    project.dvc("push")
    stored = {item.get()["Body"].read() for item in store.objects.all()}
    assert (project.root / "artifacts/engine/openvino_model.bin").read_bytes() in stored
    assert (project.root / "artifacts/model/model.safetensors").read_bytes() not in stored

    project.run("git", "clone", "--quiet", ".", str(tmp_path / "clone"))
    clone = Project(tmp_path / "clone")
    clone.dvc("pull", "--allow-missing")
    assert clone.hashes("engine", "golden", "report") == project.hashes("engine", "golden", "report")
    clone.enginesmith("export", "release")
    assert "13 equal" in clone.enginesmith("verify", "--engine_dir", "release").output

    shutil.copytree(project.root / "models", clone.root / "models")
    assert clone.repro().ran == {"download"}
