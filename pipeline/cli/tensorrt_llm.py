"""`enginesmith tensorrt-llm`: install it, check its pinned packages, or confirm that it works on this GPU."""

import argparse
from pathlib import Path

from pipeline.projects.template import shipped_project
from pipeline.workspace import CONF


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    install = actions.add_parser("install", help="install it into .venv-tensorrt-llm", allow_abbrev=False)
    pins = actions.add_parser("check-pins", help="try its pinned packages, with no GPU", allow_abbrev=False)
    confirm = actions.add_parser("confirm", help="build small models, and check their answers", allow_abbrev=False)

    source = install.add_mutually_exclusive_group()
    for group in (source, pins):
        group.add_argument("--python", default="python3.12", help="the Python 3.10 or 3.12 to install with")
    source.add_argument("--existing", metavar="COMMAND", help="use the install that this Python, or container, has")
    install.add_argument("--replace", action="store_true", help="delete a different .venv-tensorrt-llm first")
    install.add_argument("--no-checks", action="store_true", help="skip all checks, as when building an image")
    pins.add_argument("--environment", type=Path, metavar="DIR", help="keep the install here, for the next run")
    confirm.add_argument("--backend", choices=("tensorrt", "pytorch"), help="only this one of the install's backends")
    confirm.add_argument("--output", type=Path, default=Path("tensorrt-llm-confirmation.json"), metavar="FILE")


def run(arguments: argparse.Namespace) -> int:
    actions = {"install": _install, "check-pins": _check_pins, "confirm": _confirm}
    return actions[arguments.action](arguments)


def _install(arguments: argparse.Namespace) -> int:
    from pipeline.trtllm_setup.installing import adopt, install

    if arguments.existing is not None:
        folder = adopt(arguments.existing, replace=arguments.replace, checks=not arguments.no_checks)
    else:
        folder = install(arguments.python, replace=arguments.replace, checks=not arguments.no_checks)
    print(f"TensorRT-LLM is in {folder}. To see that it works on this GPU:\n  enginesmith tensorrt-llm confirm")
    return 0


def _check_pins(arguments: argparse.Namespace) -> int:
    from pipeline.trtllm_setup.pin_check import check_pins

    versions = check_pins(arguments.python, arguments.environment)
    print("The pinned packages install and import, and ModelOpt quantizes a small Phi-3 to FP8, with:")
    for name, version in versions.items():
        print(f"  {name} {version}")
    return 0


def _confirm(arguments: argparse.Namespace) -> int:
    from pipeline.trtllm_setup.confirming import confirm

    report = confirm(shipped_project() / CONF, arguments.output, arguments.backend)
    statuses = [result.status for result in report.results]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("passed", "failed", "not run"))
    print(f"{counts}. Please send us {arguments.output}, whatever it says.")
    return 0 if report.passed else 1
