"""`quantize=auto` through real DVC."""

import re

from pipeline.manifest import read_manifest


def test_a_budget_is_refused_or_met_and_a_second_one_reuses_the_calibration(project):
    settings = {"gate.min_total_top1": None, "quantize.max_mb": 0.01}
    project.configure(settings, quantize="auto")
    refused = project.repro(ok=False)
    smallest = float(re.search(r"Set quantize.max_mb=(\S+) or more", refused.output)[1])
    assert refused.ran == set()

    losses = []
    for budget in (smallest, smallest + 0.03):
        project.configure({"quantize.max_mb": budget})
        result = project.repro()
        assert project.json("artifacts/metrics/speed.json")["engine_mb"] <= budget
        losses.append(project.json("artifacts/metrics/quality.json")["quantization"]["kl"])
    assert "quantize" in result.ran and not result.ran & {"calibrate", "tokenize", "record"}
    assert losses[1] < losses[0] / 2
    page = project.read("artifacts/report/index.html")
    choices = read_manifest(project.root / "artifacts/engine").search.choices
    assert page.count('<td><span class="width') == sum(choice.layer is not None for choice in choices)
    assert "this build, measured" in page
