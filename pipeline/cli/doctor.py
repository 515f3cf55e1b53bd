"""`enginesmith doctor`: what this machine can build, and how to install what is missing."""

import argparse

from pipeline.projects.template import shipped_project
from pipeline.workspace import CONF, PARAMS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if the project's present target cannot be built here."


def run(arguments: argparse.Namespace) -> int:
    from pipeline import machine
    from pipeline.planning.diagnosis import diagnose

    gpus = ", ".join(f"{gpu.name} (SM {gpu.sm}, {gpu.memory_mb // 1000} GB)" for gpu in machine.gpus()) or "none"
    unusable = "; torch is a CPU-only build" if machine.gpus() and not machine.torch_has_cuda() else ""
    print(f"CPU: {machine.cpu()}, {machine.cores()} cores\nGPU: {gpus}{unusable}\n")
    parts = diagnose(CONF if CONF.is_dir() else shipped_project() / CONF, PARAMS)
    for part in parts:
        print(f"{part.subject:<22}{'not ready' if part.missing else 'ready':<11}{part.detail}".rstrip())
        for item in part.missing:
            print(f"    {item.problem}\n    -> {item.remedy}")
    return int(any(part.required and part.missing for part in parts))
