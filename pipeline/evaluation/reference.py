"""The reference folder: what the original model says on the evaluation text and the golden prompts.

windows.npy                   int32 [windows, tokens]
head.safetensors              the output head
states[-lora-<uid>].npy       float32 [windows, tokens, hidden]
golden/                       the golden arrays, from transformers
steps/<as in golden/>.npy     float32 [batch, beams, new tokens, hidden]: the state before each golden token
"""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.console import working
from pipeline.evaluation.recording import Head, final_states, record
from pipeline.goldens.arrays import Batch, first_difference, make_goldens, read_batches, variant
from pipeline.results import Departure, GoldenAgreement
from pipeline.runtime.original import OriginalRunner
from pipeline.runtime.runner import BASE, Prompt
from pipeline.settings import GoldenSettings
from pipeline.text.prompts import PromptEntry
from pipeline.text.tokenizer import Tokenizer

WINDOWS = "windows.npy"


def states_file(folder: Path, adapter: int) -> Path:
    return folder / ("states.npy" if adapter == BASE else f"states-{variant(adapter)}.npy")


def _steps_file(folder: Path, batch: Batch) -> Path:
    return folder / "steps" / f"{batch.name}.npy"


def record_text(runner: OriginalRunner, windows: np.ndarray, folder: Path) -> None:
    """Write the windows, the head and the states."""
    for window in windows.tolist():
        runner.check_prompt(Prompt(window), "The evaluation text")
    np.save(folder / WINDOWS, windows)
    with working(f"Reading {windows.size} tokens of evaluation text"):
        for adapter in range(BASE, runner.adapters):
            with runner.using(adapter):
                record(runner.model, windows, states_file(folder, adapter), "Reference")
    Head.of(runner.model).write(folder)


def record_answers(
    runner: OriginalRunner, tokenizer: Tokenizer, prompts: list[PromptEntry], settings: GoldenSettings, folder: Path
) -> None:
    """Write `golden/` and `steps/`."""
    with working("Generating the goldens with transformers"):
        batches = make_goldens(runner, tokenizer, prompts, settings, folder / "golden", answer_once=True)
        for adapter in range(BASE, runner.adapters):
            with runner.using(adapter):
                _record_steps(runner.model, [batch for batch in batches if batch.adapter == adapter], folder)


def _record_steps(model: Any, batches: list[Batch], folder: Path) -> None:
    @cache
    def states(prompt: tuple[int, ...], answer: tuple[int, ...]) -> np.ndarray:
        return final_states(model, [prompt + answer[:-1]])[0, len(prompt) - 1 :].copy()

    for batch in batches:
        rows = [
            [states(tuple(prompt), tuple(answer)) for answer in beams]
            for prompt, beams in zip(batch.case.prompts, batch.case.answers, strict=True)
        ]
        longest = max(len(steps) for beams in rows for steps in beams)
        padded = [[np.pad(steps, ((0, longest - len(steps)), (0, 0))) for steps in beams] for beams in rows]
        _steps_file(folder, batch).parent.mkdir(parents=True, exist_ok=True)
        np.save(_steps_file(folder, batch), np.array(padded))


def compare_goldens(reference: Path, batches: list[Batch], head: Head) -> GoldenAgreement:
    """Where each of the engine's answers first leaves the reference's.

    The margin is the original model's logit for its own token there, less its logit for the engine's: near zero, the
    two were all but tied. Sampled cases are left out, since the two draw different random numbers.
    """
    originals = {batch.name: batch for batch in read_batches(reference / "golden")}
    compared = 0
    differences = []
    for batch in batches:
        if not batch.sampling.greedy:
            continue
        steps = np.load(_steps_file(reference, batch))
        for row, beam in np.ndindex(steps.shape[:2]):
            compared += 1
            ours = batch.case.answers[row][beam]
            theirs = originals[batch.name].case.answers[row][beam]
            if (position := first_difference(theirs, ours)) is None:
                continue
            margin = None
            if position < min(len(ours), len(theirs)):
                logits = head.logits(steps[row, beam, position][None])[0]
                margin = round(float(logits[theirs[position]] - logits[ours[position]]), 5)
            departure = Departure(
                case=batch.case.name,
                adapter=batch.adapter,
                batch=batch.number,
                row=row,
                beam=beam,
                position=position,
                margin=margin,
            )
            differences.append(departure)
    return GoldenAgreement(compared=compared, equal=compared - len(differences), differences=tuple(differences))
