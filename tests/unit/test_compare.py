"""Ranking experiments."""

import csv
import io
import os
import re
import subprocess
import sys

from pipeline.reporting.comparison import comparison_csv, comparison_page, comparison_text
from pipeline.reporting.ranking import rank
from tests.support.experiments import run

RUNS = [
    run("exact", 0.0, 10, 500),
    run("beaten", 0.02, 20, 200, params={"quantize.group_size": 32}),
    run("quick", 0.01, 50, 150),
    run("small", 0.1, 40, 90),
    run("broken", 0.9, 99, 50, passed=False),
    run("elsewhere", 0.01, 900, 150, hardware="GPU B"),
    run("batched", 0.01, 400, 150, params={"benchmark.batch_size": 8}),
    run("<b>unmeasured</b>", None, 5, 900, params={"model.source": "other"}),
]


def picked(group):
    return {label: row.run.name for label, row in group.picks.items()}


def test_the_front_and_the_picks_count_only_builds_timed_alike():
    first, *others = rank(RUNS).groups
    assert [row.run.name for row in first.rows] == ["quick", "small", "beaten", "exact", "broken"]
    assert [row.run.name for row in first.rows if not row.pareto] == ["beaten", "broken"]
    assert picked(first) == {"fastest": "quick", "smallest": "small", "most accurate": "exact"}
    assert "most accurate" not in picked(others[-1])  # its loss was not measured
    assert [len(group.rows) for group in others] == [1, 1, 1]
    assert [row.run.name for row in rank(RUNS, "kl").groups[0].rows][:2] == ["exact", "quick"]
    assert "None of these passes" in comparison_text(rank(RUNS[4:5]))


def test_a_failed_build_takes_no_star_from_one_that_passes():
    (group,) = rank([run("sound", 0.1, 10, 100), run("fails_a_task", 0.01, 20, 50, passed=False)]).groups
    assert [row.run.name for row in group.rows if row.pareto] == ["sound"]


def test_a_size_limit_bounds_the_front_and_the_picks():
    ranking = rank(RUNS[:5], "kl", max_mb=150)
    (group,) = ranking.groups
    assert [row.run.name for row in group.rows] == ["quick", "small", "exact", "beaten", "broken"]
    assert [row.run.name for row in group.rows if row.pareto] == ["quick", "small"]
    assert "The most accurate that passes within 150 MB is quick" in comparison_text(ranking)
    assert "None of these passes within 60 MB." in comparison_page(rank(RUNS[:5], max_mb=60))


def test_the_three_forms_agree():
    ranking = rank(RUNS)
    assert "The smallest that passes is small: dvc exp apply small" in comparison_text(ranking)
    rows = {row["experiment"]: row for row in csv.DictReader(io.StringIO(comparison_csv(ranking)))}
    assert (rows["quick"]["pick"], rows["quick"]["kl"], rows["beaten"]["pareto"]) == ("fastest", "0.01", "False")
    page = comparison_page(ranking)
    assert page.count("<circle") == 2 * 7 and page.count(' front"') == 2 * 5
    assert "<b>unmeasured" not in page and "&lt;b&gt;unmeasured" in page


def test_a_build_without_loss_does_not_stretch_the_axis_of_kl():
    page = comparison_page(rank([run("exact", 4e-8, 10, 500), run("small", 0.3, 40, 90)]))
    assert re.findall(r'text-anchor="end">(.*?)<', page) == 2 * ["0.0001", "0.001", "0.01", "0.1", "1"]


def test_the_files_are_written_although_the_table_is_not_read(built_project, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-u", "-m", "pipeline", "compare", "--csv", tmp_path / "table.csv"]
    subprocess.run(command, cwd=built_project.root, stdout=writer, check=False)
    os.close(writer)
    assert "passed" in (tmp_path / "table.csv").read_text()


def test_a_failed_or_partial_experiment_never_shows_the_metrics_that_it_inherited(built_project, tmp_path):
    project = built_project.copy(tmp_path / "plain")  # DVC 3.67 cannot queue under a path that is not ASCII
    project.dvc("exp", "run", "--queue", "--name", "crashed", "-S", "quantize=fp8")
    project.dvc("exp", "run", "--queue", "--name", "strict", "-S", "gate.max_total_kl=1e-9")
    project.dvc("exp", "run", "--run-all")
    project.dvc("exp", "run", "--name", "partial", "-S", "quantize=int4", "download")
    output = project.enginesmith("compare", "--csv", "out/all.csv", "--html", "out/all.html").output
    rows = {row["experiment"]: row for row in csv.DictReader(io.StringIO(project.read("out/all.csv")))}
    assert {name: row["status"] for name, row in rows.items()} == {
        "main": "passed",
        "strict": "failed",
        "crashed": "the run failed",
        "partial": "calibrate did not finish",
    }
    total = project.json("artifacts/metrics/quality.json")["total"]
    assert all(float(rows["main"][key]) == total[key] for key in ("kl", "kl_low", "kl_high"))
    assert f"{total['kl_low']:.3g} to {total['kl_high']:.3g}" in output
    assert rows["crashed"]["kl"] == rows["partial"]["kl"] == "" and "fp8" in rows["crashed"]["settings"]
    assert "<svg" in project.read("out/all.html")

    line = next(line for line in output.splitlines() if line.startswith("The fastest that passes is main"))
    project.dvc(*line.partition(": dvc ")[2].split())
    assert "format: int8" in project.read("params.yaml")
