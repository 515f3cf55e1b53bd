"""The engine folder, loaded and run once before it is published."""

from pipeline.console import working
from pipeline.engines.building import build_engine
from pipeline.engines.registry import engine, parse_options
from pipeline.specs import BuildSpec
from pipeline.text.tokenizer_import import configured_end_ids, configured_tokenizer
from pipeline.workspace import CHECKPOINT, ENGINE, adapter_folders, first_adapter, output


def run(spec: BuildSpec) -> None:
    options = parse_options(spec.engine)
    tokenizer = None
    ends: tuple[int, ...] = ()
    if spec.adapter_tokenizer:
        tokenizer = configured_tokenizer(first_adapter(), spec.adapter_tokenizer)
        ends = configured_end_ids(first_adapter(), tokenizer, spec.adapter_tokenizer)
    with working(f"Building the {engine(options.name).title} engine"), output(ENGINE) as folder:
        build_engine(CHECKPOINT, folder, options, spec.limits, adapter_folders("runtime"), tokenizer, ends)
