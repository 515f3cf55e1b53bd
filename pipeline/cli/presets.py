"""`enginesmith presets`: the options of each config group, or the text of one."""

import argparse

from pipeline.errors import InputError
from pipeline.planning.presets import DEFAULTS, GROUPS, PACKAGED, preset_files
from pipeline.workspace import CONF


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("preset", nargs="?", help="print this one, such as engine=llama_cpp, or `defaults`")


def run(arguments: argparse.Namespace) -> None:
    conf = CONF if CONF.is_dir() else PACKAGED
    presets = {group: preset_files(conf, group) for group in GROUPS}
    if arguments.preset is None:
        for group, files in presets.items():
            print(f"{group}: {', '.join(files)}")
        return
    group, _, name = arguments.preset.partition("=")
    path = DEFAULTS if arguments.preset == "defaults" else presets.get(group, {}).get(name)
    if path is None:
        raise InputError(f"There is no preset {arguments.preset}.", "`enginesmith presets` lists them.")
    print(path.read_text("utf-8-sig", "replace"), end="")
