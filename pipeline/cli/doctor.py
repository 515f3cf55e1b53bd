"""`enginesmith doctor`: what this machine lacks and how to install it, or what would build a model."""

import argparse
from pathlib import Path

from pipeline.projects.template import shipped_project
from pipeline.workspace import CONF, PARAMS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="a hub id, a folder or a preset; only its config.json is read")
    parser.add_argument("overrides", nargs="*", help="for that model, such as engine.max_seq_len=8192")
    parser.epilog = (
        "Exits with 1 if the project's present target cannot be built here, or if no engine builds the model."
    )


def run(arguments: argparse.Namespace) -> int:
    conf = CONF if CONF.is_dir() else shipped_project() / CONF
    return _examine_model(conf, arguments.model, arguments.overrides) if arguments.model else _examine_machine(conf)


def _examine_model(conf: Path, source: str, overrides: list[str]) -> int:
    from pipeline.models.family import describe
    from pipeline.planning.prospects import prospects, read_config

    config = read_config(conf, source)
    model = describe(config)
    size = f"{model.parameters / 1e6:,.0f} million parameters"
    if any(block.experts for block in model.blocks):
        size += f", of which a token uses {model.described().active_parameters / 1e6:,.0f} million"
    print(f"{source}: {model.family}, {model.layers} layers, {size}", *model.notes, sep="\n")
    print(f"\n{'engine':<14}{'quantize':<10}{'engine MB':>10}{'disk GB':>9}{'memory GB':>11}{'GPU GB':>8}")
    refusals: dict[tuple[str, str], list[str]] = {}
    buildable = False
    for one in prospects(conf, config, overrides):
        if one.needs is None:
            refusals.setdefault((one.engine, one.refusal or ""), []).append(one.format)
            continue
        buildable = True
        gpu = f"{one.needs.gpu_gb:,.1f}" if one.needs.gpu_gb else "-"
        needs = f"{one.needs.disk_gb:>9,.1f}{one.needs.memory_gb:>11,.1f}{gpu:>8}"
        print(f"{one.engine:<14}{one.format:<10}{one.engine_mb:>10,.0f}{needs}")
    print("These are estimates for a first run. `enginesmith doctor` tells which engines are installed.")
    for (name, refusal), formats in refusals.items():
        print(f"\nNot {name} with {', '.join(formats)}:\n    {refusal}")
    return int(not buildable)


def _examine_machine(conf: Path) -> int:
    from pipeline import machine
    from pipeline.planning.diagnosis import diagnose

    gpus = ", ".join(f"{gpu.name} (SM {gpu.sm}, {gpu.memory_mb // 1000} GB)" for gpu in machine.gpus()) or "none"
    unusable = "; torch is a CPU-only build" if machine.gpus() and not machine.torch_has_cuda() else ""
    print(f"CPU: {machine.cpu()}, {machine.cores()} cores\nGPU: {gpus}{unusable}\n")
    parts = diagnose(conf, PARAMS)
    for part in parts:
        print(f"{part.subject:<22}{'not ready' if part.missing else 'ready':<11}{part.detail}".rstrip())
        for item in part.missing:
            print(f"    {item.problem}\n    -> {item.remedy}")
        for suggestion in part.suggestions:
            print(f"    Try {suggestion.override}: {suggestion.effect}")
    return int(any(part.required and part.missing for part in parts))
