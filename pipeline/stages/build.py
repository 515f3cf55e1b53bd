"""The engine folder, loaded and run once before it is published."""

from pipeline.console import working
from pipeline.engines.building import build_engine
from pipeline.engines.registry import engine, parse_options
from pipeline.specs import BuildSpec
from pipeline.text.tokenizer_import import configured_end_ids, configured_tokenizer
from pipeline.workspace import CHECKPOINT, ENGINE, Workspace, output


def run(spec: BuildSpec, workspace: Workspace) -> None:
    options = parse_options(spec.engine)
    adapters = workspace.adapter_folders("runtime")
    tokenizer = None
    ends: tuple[int, ...] = ()
    if spec.adapter_tokenizer:
        tokenizer = configured_tokenizer(workspace.first_adapter(), spec.adapter_tokenizer)
        ends = configured_end_ids(workspace.first_adapter(), tokenizer, spec.adapter_tokenizer)
    with working(f"Building the {engine(options.name).title} engine"), output(workspace.path(ENGINE)) as folder:
        build_engine(workspace.path(CHECKPOINT), folder, options, spec.limits, adapters, tokenizer, ends)
