"""`enginesmith sweep KEY=A,B ...`: one DVC experiment for each combination, run on Ray."""

import argparse
import json
from pathlib import Path

from pipeline.errors import ConfigError, InputError
from pipeline.experiments.listing import list_runs
from pipeline.experiments.lockfile import LOCK, declared_targets
from pipeline.experiments.repository import GitProject
from pipeline.experiments.sweep import Sweep
from pipeline.experiments.trials import Trial, plan_steps, plan_trials
from pipeline.files import read_json
from pipeline.goldens.approval import GOLDENS
from pipeline.planning.pins import Pins
from pipeline.reporting.comparison import comparison_text
from pipeline.reporting.ranking import rank
from pipeline.workspace import CONF, KL_PLOT, LOGS, MEMO, PARAMS, REVISIONS, SPECS, UNNAMED, VERDICT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="+", metavar="KEY=A,B", help="Hydra overrides; every combination is tried")
    parser.add_argument("--name", help="a prefix for the names of the experiments")
    parser.add_argument("--dry", action="store_true", help="list the trials and their steps, and run nothing")
    parser.add_argument(
        "--cpus", type=int, default=4, help="what a step reserves, if a node has that many (default: %(default)s)"
    )
    cluster = parser.add_argument_group("on a cluster")
    cluster.add_argument("--address", help="of a running Ray cluster (default: start Ray here, on loopback)")
    cluster.add_argument("--remote", help="the DVC remote through which nodes share outputs (default: the project's)")
    cluster.add_argument(
        "--no_push_weights", action="store_true", help="keep downloaded weights off the remote; each node downloads"
    )


def run(arguments: argparse.Namespace) -> int:
    if not CONF.is_dir():
        raise InputError("There is no conf/ here.", "Run this at the top of a project.")
    if UNNAMED not in declared_targets():
        raise InputError("A sweep varies the unnamed target, which is off.", "Run `enginesmith target add default`.")
    if arguments.cpus < 1:
        raise InputError(f"--cpus is {arguments.cpus}.", "Give 1 or more.")
    if (arguments.remote or arguments.no_push_weights) and not arguments.address:
        raise InputError("--remote and --no_push_weights are for a cluster.", "Give --address, or leave them out.")
    repository = GitProject(Path.cwd(), [CONF, Path(GOLDENS), Path("pipeline")])
    pins = Pins(read_json(REVISIONS) if REVISIONS.exists() else {}, MEMO)
    trials, skipped = plan_trials(
        arguments.overrides,
        CONF,
        pins,
        baseline=repository.baseline,
        prefix=arguments.name,
        check_machine=not arguments.address,
    )
    for overrides, reason in skipped:
        print(f"Skipping {' '.join(overrides)}\n  {reason}")
    if not trials:
        raise ConfigError("No combination can be built.", "The reasons are above.")
    missing = [trial for trial in trials if not repository.has(trial.name)]
    print(f"Trials: {len(missing)} to run, {len(trials) - len(missing)} done already, {len(skipped)} skipped")
    for trial in missing:
        print(f"  {trial.name}: {' '.join(trial.overrides)}", flush=True)
    if arguments.dry:
        print("\n".join(["Steps:", *(f"  {step.label}" for step in plan_steps(missing))]))
        return 0
    failures = _sweep(arguments, repository, pins).run(missing) if missing else {}
    _print_results(trials, failures)
    return 1 if failures else 0


def _sweep(arguments: argparse.Namespace, repository: GitProject, pins: Pins) -> Sweep:
    if arguments.address:
        site, remote = repository.remote_site(arguments.remote, push_weights=not arguments.no_push_weights)
        print(f"Outputs go to the remote {remote}{', downloaded weights too' * site.push_weights}.", flush=True)
    else:
        site = repository.local_site((MEMO / "sweep").resolve())
        remote = None
    return Sweep(
        repository=repository,
        site=site,
        remote=remote,
        address=arguments.address,
        cpus=arguments.cpus,
        params=PARAMS,
        shared_files={REVISIONS.as_posix(): json.dumps(pins.revisions)},
        recorded=(PARAMS, Path(LOCK), SPECS, VERDICT.parent, KL_PLOT.parent),
        logs=LOGS / "sweep",
    )


def _print_results(trials: list[Trial], failures: dict[Trial, str]) -> None:
    if names := {trial.name for trial in trials if trial not in failures}:
        print(f"\n{comparison_text(rank([run for run in list_runs(UNNAMED) if run.name in names]))}")
    for trial, problem in failures.items():
        print(f"\nFailed: {' '.join(trial.overrides)}\n  {problem}")
