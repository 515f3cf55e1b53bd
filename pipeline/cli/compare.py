"""`enginesmith compare`: rank experiments by quality, speed and size."""

import argparse
from fnmatch import fnmatchcase
from pathlib import Path

from pipeline.cli.choosing import add_target_argument, chosen_workspace
from pipeline.errors import InputError
from pipeline.experiments.listing import list_runs
from pipeline.files import write_text
from pipeline.reporting.comparison import comparison_csv, comparison_page, comparison_text
from pipeline.reporting.ranking import ORDERS, rank
from pipeline.workspace import CONF


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these experiments; * is a wildcard")
    parser.add_argument("--sort", choices=ORDERS, default="speed", help="(default: %(default)s)")
    parser.add_argument("--max_mb", type=float, metavar="MB", help="choose only among engines of at most this size")
    parser.add_argument("--rev", action="append", default=[], help="the experiments on this commit instead of HEAD's")
    parser.add_argument("-A", "--all_commits", action="store_true", help="those on every commit")
    add_target_argument(parser)
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write the table as CSV")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page of quality against speed and size")


def run(arguments: argparse.Namespace) -> None:
    if not CONF.is_dir():
        raise InputError("There is no conf/ here.", "Run this at the top of a project.")
    runs = list_runs(chosen_workspace(arguments.target), arguments.rev, all_commits=arguments.all_commits)
    for pattern in arguments.names:
        if not any(fnmatchcase(run.name, pattern) for run in runs):
            raise InputError(f"No experiment is named {pattern}.", "Add --all_commits if it is on an earlier commit.")
    runs = [run for run in runs if any(fnmatchcase(run.name, pattern) for pattern in arguments.names or ["*"])]
    if not runs:
        raise InputError("There are no builds to compare.", "Make some with `dvc exp run` or `enginesmith sweep`.")
    ranking = rank(runs, arguments.sort, arguments.max_mb)
    lines = [comparison_text(ranking)]
    for path, make in ((arguments.csv, comparison_csv), (arguments.html, comparison_page)):
        if path:
            write_text(path, make(ranking))
            lines.append(f"Wrote {path}")
    print("\n".join(lines))  # last, since a reader such as `head` may close the pipe
