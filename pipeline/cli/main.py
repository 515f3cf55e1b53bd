"""The `enginesmith` command. It imports only the subcommand that is asked for."""

import argparse
import errno
import importlib
import io
import os
import re
import shlex
import sys
from collections.abc import Sequence

from pipeline import __version__
from pipeline.console import quiet_libraries, show_log
from pipeline.containers import cpu_quota
from pipeline.errors import EnginesmithError

# Each is a module here with `add_arguments(parser)` and `run(arguments) -> int | None`.
COMMANDS = {
    "init": "make a new project",
    "upgrade": "give an older project today's stages and presets",
    "presets": "list the models, formats, engines and recipes that have a preset",
    "target": "add, list or remove the named targets of a project",
    "doctor": "show what this machine can build, and how to install what is missing",
    "generate": "run an engine, or the original model, on prompts",
    "chat": "hold an endless conversation with an engine",
    "serve": "put an engine behind the OpenAI API",
    "approve": "keep this build's goldens in Git, as the answers that later builds must give",
    "verify": "replay goldens against an engine or a server, and fail on a difference",
    "lm-eval": "run lm-evaluation-harness, where `--model enginesmith` is an engine",
    "compare": "rank experiments by quality, speed and size",
    "sweep": "run many experiments on Ray",
    "export": "write a folder to deploy",
    "tensorrt-llm": "install TensorRT-LLM, or confirm that it works on this GPU",
    "stage": "run one stage of the pipeline (dvc.yaml calls this)",
}
_HYDRA_ARGUMENT = re.compile(r"[+~]*\w[\w.@/]*=.*|-m|--multirun|-c[dnp]?|--(cfg|info|resolve|config-\w+)(=.*)?", re.S)


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    quiet_libraries()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may say what the terminal's encoding cannot
    show_log(sys.stderr)
    if argv and _HYDRA_ARGUMENT.fullmatch(argv[0]):
        print(f"error: {_hydra_advice(argv)}", file=sys.stderr)
        return 2
    if (quota := cpu_quota()) and quota < len(os.sched_getaffinity(0)):
        os.environ.setdefault("OMP_NUM_THREADS", str(quota))  # torch knows nothing of a quota
    parser = argparse.ArgumentParser(
        prog="enginesmith", description="make for LLM inference engines. Build with `dvc repro`, then use these."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in COMMANDS.items():
        subparser = commands.add_parser(
            name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.", allow_abbrev=False
        )
        if argv[:1] == [name]:
            module = importlib.import_module(f"pipeline.cli.{name.replace('-', '_')}")
            module.add_arguments(subparser)
    arguments = parser.parse_args(argv)
    try:
        return module.run(arguments) or 0
    except EnginesmithError as error:
        print(f"error: {error}", file=sys.stderr)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            print("error: The disk is full.\n  Free some space, and run it again.", file=sys.stderr)
        elif error.filename and error.errno in (errno.EACCES, errno.EROFS, errno.EISDIR, errno.ENOTDIR, errno.EEXIST):
            print(f"error: {error.filename}: {error.strerror}.\n  Check the path and its permissions.", file=sys.stderr)
        else:
            raise
    except KeyboardInterrupt:
        return 130
    return 1


def _hydra_advice(argv: list[str]) -> str:
    """DVC composes the config here, so Hydra's own command line has other spellings."""
    overrides = [argument for argument in argv if "=" in argument and not argument.startswith("-")]
    if "-m" in argv or "--multirun" in argv:
        return f"For many runs, use: {shlex.join(['enginesmith', 'sweep', *overrides])}"
    if argv[0].startswith("-"):
        return "The config is always conf/config.yaml. `dvc repro configure` composes it into params.yaml."
    return (
        f"For overrides, use: {shlex.join(['dvc', 'exp', 'run', *(part for one in overrides for part in ('-S', one))])}"
    )
