"""The reference folder: what the original model says on the evaluation text and the golden prompts.

windows.npy                   int32 [windows, tokens]
head.safetensors              the output head
states[-lora-<uid>].npy       float32 [windows, tokens, hidden]
golden/                       the golden arrays, from transformers
steps/[lora-<uid>/]<case>.npy float32 [batch, beams, new tokens, hidden]: the state before each golden token
"""

from pathlib import Path
from typing import Any

import numpy as np

from pipeline.config import GoldenSettings
from pipeline.console import working
from pipeline.errors import ArtifactError
from pipeline.evaluation.goldens import INDEX, Case, first_difference, make_goldens, variant
from pipeline.evaluation.recording import Head, final_states, record
from pipeline.files import read_json
from pipeline.models.tokenizer import Tokenizer
from pipeline.runtime.original import OriginalRunner
from pipeline.runtime.runner import BASE, Prompt, Sampling
from pipeline.sources.prompts import PromptEntry

WINDOWS = "windows.npy"


def states_file(folder: Path, adapter: int) -> Path:
    return folder / ("states.npy" if adapter == BASE else f"states-{variant(adapter)}.npy")


def _steps_file(folder: Path, adapter: int, case: str) -> Path:
    return folder / "steps" / variant(adapter) / f"{case}.npy"


def make_reference(
    runner: OriginalRunner,
    tokenizer: Tokenizer,
    windows: list[list[int]],
    prompts: list[PromptEntry],
    settings: GoldenSettings,
    folder: Path,
) -> None:
    for window in windows:
        runner.check_prompt(Prompt(window), "The evaluation text")
    rows = np.array(windows, np.int32)
    np.save(folder / WINDOWS, rows)
    with working("Generating the goldens with transformers"):
        cases = make_goldens(runner, tokenizer, prompts, settings, folder / "golden")
    with working(f"Reading {rows.size} tokens of evaluation text"):
        for adapter, made in cases.items():
            with runner.using(adapter):
                record(runner.model, rows, states_file(folder, adapter), "Reference")
                for case in made:
                    _record_steps(runner.model, case, _steps_file(folder, adapter, case.name))
    Head.of(runner.model).write(folder)


def _record_steps(model: Any, case: Case, path: Path) -> None:
    longest = max(len(answer) for beams in case.answers for answer in beams)
    states = [
        [
            np.pad(
                final_states(model, [prompt + answer])[0, len(prompt) - 1 : -1], ((0, longest - len(answer)), (0, 0))
            )
            for answer in beams
        ]
        for prompt, beams in zip(case.prompts, case.answers, strict=True)
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, np.array(states))


def compare_goldens(reference: Path, golden: Path, head: Head) -> dict[str, Any]:
    """Where each of the engine's answers first leaves the reference's.

    The margin is the original model's logit for its own token there, less its logit for the engine's: near zero, the
    two were all but tied. Sampled cases are left out, since the two draw different random numbers.
    """
    compared, differences = 0, []
    for entry in read_json(golden / INDEX)["cases"]:
        adapter, name, sampling = entry["adapter"], entry["case"], Sampling(**entry["sampling"])
        if not sampling.greedy:
            continue
        expected, actual = (Case.read(root / variant(adapter), name) for root in (reference / "golden", golden))
        if expected.prompts != actual.prompts:
            raise ArtifactError("The engine and the reference encode a prompt differently.", "Run `dvc repro -f`.")
        steps = np.load(_steps_file(reference, adapter, name))
        for row, beam in np.ndindex(steps.shape[:2]):
            compared += 1
            ours, theirs = actual.answers[row][beam], expected.answers[row][beam]
            if (position := first_difference(theirs, ours)) is None:
                continue
            margin = None
            if position < min(len(ours), len(theirs)):
                logits = head.logits(steps[row, beam, position][None])[0]
                margin = round(float(logits[theirs[position]] - logits[ours[position]]), 5)
            where = {"case": name, "adapter": adapter, "row": row, "beam": beam}
            differences.append(where | {"position": position, "margin": margin})
    return {"compared": compared, "equal": compared - len(differences), "differences": differences}
