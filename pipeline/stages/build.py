"""The engine folder, loaded and run once before it is published."""

from pipeline.console import working
from pipeline.engines.building import build_engine
from pipeline.engines.registry import engine, parse_options
from pipeline.specs import BuildSpec
from pipeline.text.tokenizer_import import configured_tokenizer
from pipeline.workspace import CHECKPOINT, ENGINE, adapter_folders, output, read_spec


def run() -> None:
    spec = read_spec("build", BuildSpec)
    options, runtime, tokenizer = parse_options(spec.engine), adapter_folders("runtime"), None
    if spec.adapter_tokenizer:
        tokenizer = configured_tokenizer((adapter_folders("merged") + runtime)[0], spec.adapter_tokenizer)
    with working(f"Building the {engine(options.name).title} engine"), output(ENGINE) as folder:
        build_engine(CHECKPOINT, folder, options, spec.limits, runtime, tokenizer)
