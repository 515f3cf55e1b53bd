"""The engine's golden arrays."""

from pipeline.console import working
from pipeline.engines.opening import open_engine
from pipeline.goldens.arrays import make_goldens
from pipeline.goldens.conversation import make_conversation_golden
from pipeline.specs import GoldenSpec
from pipeline.text.prompts import read_prompts, read_turns
from pipeline.text.tokenizer import Tokenizer
from pipeline.workspace import ENGINE, GOLDEN, Workspace, output


def run(spec: GoldenSpec, workspace: Workspace) -> None:
    with (
        working("Generating the goldens"),
        output(workspace.path(GOLDEN)) as folder,
        open_engine(workspace.path(ENGINE), run_time=spec.run_time) as runner,
    ):
        tokenizer = Tokenizer.read(workspace.path(ENGINE))
        prompts = read_prompts(spec.golden.prompts, runner.end_ids[0])
        make_goldens(runner, tokenizer, prompts, spec.golden, folder / spec.name)
        if (talk := spec.conversation) and talk.source:
            turns = read_turns(talk.source)[: talk.turns]
            make_conversation_golden(runner, tokenizer, turns, spec.golden, talk, folder / spec.name)
