"""What is approved, verified or shipped is from one run, is no older than its inputs, and is described as text."""

import csv
import html
import io
import json
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from pipeline.cli.main import main
from pipeline.reporting.comparison import comparison_csv, comparison_page, comparison_text
from pipeline.reporting.ranking import rank
from pipeline.reporting.release import Release, model_card
from pipeline.results import Loss, NotRun, Quality, Speed
from pipeline.sources.origin import Origin
from pipeline.stages.finished import finished_build
from pipeline.workspace import QUALITY, SPEED, UNNAMED
from tests.support.experiments import run

HOSTILE = "=1+1 <img src=x onerror=a> `b` ``` | *c* _d_ [e](f) &amp; \\\n---\n# g"


@pytest.fixture
def command(project, monkeypatch, capsys):
    """Runs `enginesmith` in this process, in the project."""
    monkeypatch.chdir(project.root)

    def run(*arguments, ok=True):
        status = main(list(arguments))
        output = "".join(capsys.readouterr())
        assert status == (0 if ok else 1), output
        return output

    return run


def test_outputs_that_the_lock_does_not_record_are_neither_shipped_nor_approved(project, command):
    command("approve")
    for name in ("engine/manifest.json", "golden/tiny/golden.json", "report/index.html", "metrics/verdict.json"):
        path = Path("artifacts", name)
        sound = path.rename("sound")
        path.write_bytes(sound.read_bytes() + b"\n")
        for arguments in (["export", "out", "--force"], ["approve", "--force"], ["verify"]):
            assert "is not from the run that dvc.lock records" in command(*arguments, ok=False)
        sound.replace(path)
    project.write("artifacts/golden/tiny/outputId-BS9-BM1.npy", "another build's")
    assert "dvc checkout --force" in command("export", "out", ok=False)
    project.dvc("checkout", "--force")
    command("export", "restored")
    shutil.rmtree("goldens")
    project.write("artifacts/golden/tiny/ignored.partial", "DVC does not see this one.")
    command("export", "out")


def test_a_build_older_than_its_inputs_is_not_exported(project, command):
    edits = {
        "conf/data/prompts.txt": lambda data: data + b"\nWhy north.",
        "conf/data/tiny-evaluation.txt": lambda data: data + b" More.",
        "models/tiny/model.safetensors": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        "conf/config.yaml": lambda data: data + b"gate:\n  max_total_kl: 1.0e-9\n",
        "params.yaml": lambda data: data.replace(b"max_total_kl: auto", b"max_total_kl: 1.0e-9"),
    }
    for name, edit in edits.items():
        sound = Path(name).read_bytes()
        Path(name).write_bytes(edit(sound))
        output = command("export", "out", "--force", ok=False)
        assert "older than its inputs" in output and "Run `dvc repro`" in output
        assert ("`gate`" if name.endswith(".yaml") else name) in output
        Path(name).write_bytes(sound)
    command("approve")
    command("export", "after approving")
    project.write("goldens/tiny/openvino-int8/golden.json", "{}")
    assert "goldens/tiny/openvino-int8/" in command("export", "out", ok=False)
    shutil.rmtree("goldens")

    project.write("conf/config.yaml", project.read("conf/config.yaml") + "# a note\n")
    for folder in ("models", "artifacts/model", "artifacts/checkpoint", ".dvc/cache"):
        shutil.rmtree(folder)
    command("export", "out")


def test_an_export_is_not_put_where_dvc_would_delete_it(project, command):
    Path("link").symlink_to("artifacts/report")
    for folder in ("artifacts/engine/out", "link/out"):
        assert "DVC deletes" in command("export", folder, ok=False)
        assert not Path(folder).exists()


def test_an_export_whose_parts_are_from_two_runs_does_not_verify(project, command):
    def refusal():
        return command("verify", "--engine_dir", "out", ok=False)

    command("export", "out")
    project.write("out/verify.xml", "A file at the top is the user's own.")
    command("verify", "--engine_dir", "out")
    project.write("out/goldens/inputId-BS9-BM1.npy", "")
    assert "inputId-BS9-BM1.npy is not listed" in refusal()
    Path("out/goldens/inputId-BS9-BM1.npy").unlink()
    Path("out/SHA256SUMS").unlink()
    assert "SHA256SUMS is missing" in refusal()
    project.write("out/metrics/verdict.json", json.dumps({"passed": True}))
    subprocess.run('sums=$(find . -type f | xargs sha256sum); echo "$sums" > SHA256SUMS', shell=True, cwd="out")
    assert "the metrics and the rest are not from one run" in refusal()


@pytest.fixture
def release(command):
    build = finished_build(UNNAMED)
    return Release(
        engine=Path(),
        manifest=build.manifest,
        golden=Path(),
        approval=build.approval,
        report=Path(),
        quality=Quality.read(QUALITY),
        speed=Speed.read(SPEED),
        verdict=build.verdict,
    )


def test_the_model_card_shows_a_users_text_as_text(release):
    def card(text):
        origin = Origin(source=text, license=text)
        details = {"backend": "pytorch", "serve": ["serve", text], "commands": [["bench", "a b"]]}
        manifest = replace(
            release.manifest,
            engine="tensorrt_llm",
            origin=origin,
            adapters=(origin,),
            options={"a": text},
            details=details,
        )
        approval = replace(release.approval, target=replace(release.approval.target, name=text))
        verdict = replace(release.verdict, reasons=[text], not_run=[NotRun(name="a", reason=text)], warnings=[text])
        markdown = model_card(replace(release, manifest=manifest, approval=approval, verdict=verdict))
        return MarkdownIt().enable("table").render(markdown)

    def elements(page):
        return [name for name in re.findall(r"<(\w+)", page) if name != "code"]

    page = card(HOSTILE)
    assert elements(page) == elements(card("plain"))
    assert html.unescape(page).count(HOSTILE.replace("\n", " ")) == 8
    assert "serve plain\nbench 'a b'\n" in card("plain")


def test_the_card_and_the_comparison_lead_with_the_adapter(project, command, release):
    quality = replace(release.quality, adapters={"0": Loss(total=replace(release.quality.total, kl=0.777))})
    card = model_card(replace(release, quality=quality))
    assert "| With run-time adapter 0 | Base model |" in card and "nats a token | 0.777 |" in card

    quality.write(QUALITY)
    project.dvc("commit", "--force", "evaluate", "report")
    assert re.search(r"workspace +passed +0\.777 .* adapter 0", command("compare", "--csv", "all.csv"))
    row = next(row for row in csv.DictReader(io.StringIO(project.read("all.csv"))) if row["experiment"] == "workspace")
    assert (row["kl"], row["adapter"], float(row["base_kl"])) == ("0.777", "0", quality.total.kl)


def test_no_cell_of_a_comparison_is_a_formula_or_a_second_line():
    names = ["=2+5", "+1", "-1", "@SUM(A1)", "\t=1", "a\r=1"]
    ranking = rank([run(name, -0.001, 10, 10, params={"model.source": HOSTILE}) for name in names])
    rows = list(csv.DictReader(io.StringIO(comparison_csv(ranking))))
    assert [row["experiment"] for row in rows] == ["'=2+5", "'+1", "'-1", "'@SUM(A1)", "' =1", "a =1"]
    assert rows[0]["group"].startswith("'=1+1") and rows[0]["kl"] == "-0.001"
    assert "\n# g" not in comparison_text(ranking) and "<img" not in comparison_page(ranking)
