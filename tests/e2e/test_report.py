"""The report page, and DVC's own views of the metrics and plots."""

import json
import re
import shlex
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from pipeline.files import read_json, write_json
from pipeline.goldens.arrays import Case
from pipeline.manifest import read_manifest
from pipeline.reporting.charts import Axis
from pipeline.reporting.page import Report, report_page, split_at
from pipeline.results import Loss, Quality, Speed, Verdict
from pipeline.sources.origin import Origin
from pipeline.text.tokenizer import Tokenizer

MARKUP = '</pre><script>alert("x")</script><img src=x> {{ 7 * 7 }} &amp;'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def report(built_project):
    artifacts = built_project.root / "artifacts"
    return Report(
        name="tiny",
        manifest=read_manifest(artifacts / "engine"),
        tokenizer=Tokenizer.read(artifacts / "engine"),
        verdict=Verdict.read(artifacts / "metrics/verdict.json"),
        quality=Quality.read(artifacts / "metrics/quality.json"),
        speed=Speed.read(artifacts / "metrics/speed.json"),
        kl_plot=built_project.json("artifacts/plots/kl.json"),
        layer_plot=built_project.json("artifacts/plots/layers.json"),
        golden=artifacts / "golden/tiny",
        reference_golden=artifacts / "reference/golden",
        approved=None,
    )


def test_the_page_is_self_contained_and_shows_the_metrics(built_project, report):
    html = built_project.read("artifacts/report/index.html")
    page = Page(html)
    assert not {"script", "link", "img"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert "url(" not in html and page.tags.count("polyline") == 3
    losses = [f"{getattr(report.quality, part).kl:.3g}" for part in ("total", "quantization", "engine")]
    facts = [report.layer_plot[0]["layer"], report.speed.hardware, report.manifest.toolchain["openvino"]]
    assert all(text in page.text for text in ["Passed", *report.verdict.reasons, *losses, *facts])


def test_prompts_answers_and_names_stay_text_and_the_first_difference_is_marked(report, tmp_path):
    for side, answer in (("golden", f"the river {MARKUP}"), ("reference", "the stone")):
        Case([[5]], [[report.tokenizer.encode(answer, special_tokens=False)]]).write(tmp_path / side, 0)
        index = read_json(report.golden / "golden.json")
        write_json(
            tmp_path / side / "golden.json", index | {"cases": [index["cases"][0] | {"prompts": [f"Say {MARKUP}"]}]}
        )
    manifest = replace(report.manifest, origin=Origin(source=f"From {MARKUP}", license=MARKUP))
    html = report_page(
        replace(report, manifest=manifest, golden=tmp_path / "golden", reference_golden=tmp_path / "reference")
    )
    page = Page(html)
    assert not {"script", "img"} & set(page.tags)
    assert all(f"{word} {MARKUP}" in page.text for word in ("Say", "river", "From"))
    original, engine = re.findall(r"\nthe<mark>(.*?)</mark>", html)
    assert " stone".startswith(original) and " river".startswith(engine) and original != engine


def test_a_mark_never_splits_or_loses_a_character(report):
    ids = report.tokenizer.encode("é漢字 river", special_tokens=False)
    for position in range(len(ids)):
        parts = split_at(report.tokenizer, ids, position)
        assert "".join(parts) == "é漢字 river" and parts[1]


def test_the_page_needs_no_reference_baseline_or_simulation(report, tmp_path):
    speed = replace(report.speed, baseline=None, speedup=None, speedup_note=None)
    verdict = replace(report.verdict, fidelity_measured=False, checks=())
    bare = replace(report, quality=Quality(), speed=speed, verdict=verdict, kl_plot=[], layer_plot=[])
    assert "Fidelity was not measured" in report_page(replace(bare, reference_golden=tmp_path / "absent"))
    adapters = {"0": Loss(total=report.quality.total)}
    quality = replace(report.quality, quantization=None, engine=None, adapters=adapters)
    html = report_page(replace(report, quality=quality, layer_plot=[]))
    assert "cannot be split" in html and "lora-0 total" in html


@pytest.mark.parametrize("values", [[0.0], [1.0], [0.0, 3e-9, 0.2], [5, 139, 14000], [0.001, 0.001]])
def test_axes_hold_their_values(values):
    for axis in (Axis.linear("", values), Axis.decades("", values)):
        assert len(axis.ticks) > 1 and all(0 <= axis.place(value) <= 1 + 1e-9 for value in values)


def test_the_suggested_line_lowers_the_loss_and_dvc_shows_the_change(project):
    before = project.json("artifacts/metrics/quality.json")["quantization"]["kl"]
    line = re.search(r"dvc exp run -S 'quantize.exclude=.*?'", Page(project.read("artifacts/report/index.html")).text)
    project.dvc(*shlex.split(line[0])[1:])
    assert len(project.json("artifacts/engine/manifest.json")["recipe"]["exclude"]) == 3

    change = json.loads(project.dvc("metrics", "diff", "--json").output)["artifacts/metrics/quality.json"]
    assert change["quantization.kl"]["new"] < change["quantization.kl"]["old"] == before
    plots = json.loads(project.dvc("plots", "diff", "--json").output)["data"]
    assert len(plots) == 2
    for (plot,) in plots.values():
        assert set(plot["revisions"]) == {"HEAD", "workspace"}
        assert {row["rev"] for row in plot["content"]["data"]["values"]} == {"HEAD", "workspace"}
