"""`enginesmith target add|list|remove`: several builds in one project."""

import argparse
from dataclasses import replace

from pipeline.cli.choosing import chosen_workspace
from pipeline.errors import InputError
from pipeline.experiments.runs import present_runs
from pipeline.planning.composition import compose_params
from pipeline.planning.named_targets import Changes, as_changes
from pipeline.planning.nesting import dotted
from pipeline.planning.params import TARGETS_KEY, present_params
from pipeline.planning.sweeps import parse_values
from pipeline.projects.targets import add_targets, remove_target
from pipeline.reporting.overview import overview_text
from pipeline.reporting.ranking import Run
from pipeline.workspace import CONF, DEFAULT_TARGET, OVERRIDES, PARAMS, PIPELINE, TARGET_CONFIGS, Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"The unnamed target is called `{DEFAULT_TARGET}`. Removing it switches it off."
    actions = parser.add_subparsers(dest="action", required=True)
    add = actions.add_parser("add", help=f"write {TARGET_CONFIGS}/NAME.yaml, and the target's stages in {PIPELINE}")
    add.add_argument("name", nargs="?", metavar="NAME")
    add.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="what it changes, such as engine=llama_cpp")
    add.add_argument("--recipe", help="add each target that this recipe lists")
    listing = actions.add_parser("list", help="show each target and its last verdict")
    listing.add_argument("--names", action="store_true", help="print only the names, one a line")
    actions.add_parser("remove", help="remove a target's file, stages and outputs").add_argument("name", metavar="NAME")


def run(arguments: argparse.Namespace) -> None:
    if not (CONF.is_dir() and PIPELINE.is_file()):
        raise InputError(f"There is no {CONF}/ and {PIPELINE} here.", "Run this at the top of a project.")
    if arguments.action == "add":
        wanted = _wanted(arguments)
        add_targets(wanted)
        for name in wanted:
            workspace = Workspace.named(name)
            print(f"Added {name}. `dvc repro` builds every target, and `dvc repro {workspace.stage('gate')}` this one.")
    elif arguments.action == "remove":
        remove_target(chosen_workspace(arguments.name))
        print(f"Removed {arguments.name}. Its approved goldens, and its builds in DVC's cache, are kept.")
    elif arguments.names:
        print(*(run.name for run in present_runs()), sep="\n")
    else:
        print(overview_text(list(map(_as_configured_now, present_runs()))))


def _as_configured_now(run: Run) -> Run:
    params = dotted(present_params(CONF, PARAMS, OVERRIDES, Workspace.named(run.name).target, environment=True))
    if params == run.params or not run.results:
        return replace(run, params=params)
    return replace(run, params=params, results=None, status="its settings have changed")


def _wanted(arguments: argparse.Namespace) -> dict[str, Changes]:
    if bool(arguments.name) == bool(arguments.recipe) or "=" in (arguments.name or ""):
        raise InputError(
            "Give a name first, or else --recipe.", "Such as: enginesmith target add edge engine=llama_cpp"
        )
    if arguments.name:
        return {arguments.name: as_changes(parse_values(arguments.overrides))}
    listed = compose_params(CONF, [f"recipe='{arguments.recipe}'"])[0].get(TARGETS_KEY)
    if not listed:
        raise InputError(
            f"The recipe {arguments.recipe} lists no targets.",
            f"Make it one target: enginesmith target add NAME recipe={arguments.recipe}",
        )
    return {name: as_changes(changes) for name, changes in listed.items()}
