"""The reference folder: what the original model says on the evaluation text and the golden prompts.

windows.npy                   int32 [windows, tokens]
assistant.npy                 bool [windows, tokens]: the tokens of the assistant's turns, if there are any
head.safetensors              the output head
states[-lora-<uid>].npy       float32 [windows, tokens, hidden]
golden/                       the golden arrays, from transformers
steps/<as in golden/>.npy     float32 [batch, beams, new tokens, hidden]: the state before each golden token
"""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np

from pipeline.batch_sizes import RECORDING_TOKENS
from pipeline.console import log, working
from pipeline.evaluation.recording import Head, final_states, padded, unpadded, write_states
from pipeline.goldens.arrays import Batch, first_difference, make_goldens, read_batches, variant
from pipeline.models.layered import Layered
from pipeline.models.passage import Rows
from pipeline.results import Departure, GoldenAgreement
from pipeline.runtime.original import LayeredRunner
from pipeline.runtime.runner import BASE, Prompt
from pipeline.settings import GoldenSettings
from pipeline.text.prompts import PromptEntry
from pipeline.text.tokenizer import Tokenizer

WINDOWS = "windows.npy"
_ASSISTANT = "assistant.npy"


def states_file(folder: Path, adapter: int) -> Path:
    return folder / ("states.npy" if adapter == BASE else f"states-{variant(adapter)}.npy")


def _steps_file(folder: Path, batch: Batch) -> Path:
    return folder / "steps" / f"{batch.name}.npy"


def read_assistant_mask(folder: Path) -> np.ndarray | None:
    return np.load(folder / _ASSISTANT) if (folder / _ASSISTANT).exists() else None


def record_text(runner: LayeredRunner, windows: np.ndarray, folder: Path, assistant: np.ndarray | None = None) -> None:
    """Write the windows, the mask of the assistant's tokens, the head and the states."""
    for window in windows.tolist():
        runner.check_prompt(Prompt(window), "The evaluation text")
    np.save(folder / WINDOWS, windows)
    if assistant is not None and assistant.any():
        np.save(folder / _ASSISTANT, assistant)
    log.info("Reading %d tokens of evaluation text", windows.size)
    list(record_windows(runner.layered, windows, folder, "Reference"))


def record_windows(
    model: Layered, windows: np.ndarray, folder: Path, label: str, further: Sequence[Rows] = ()
) -> Iterator[np.ndarray]:
    """Write the head, and the states under each adapter. Then yields those of `further`, which shared the pass."""
    head = Head.write(model, folder)
    batches = {uid: Rows.split(windows, RECORDING_TOKENS, uid) for uid in range(BASE, model.adapters)}
    states = final_states(model, [*chain(*batches.values()), *further], folder.parent, label, head)
    for uid, own in batches.items():
        write_states(islice(states, len(own)), (*windows.shape, head.hidden), states_file(folder, uid))
    yield from states


def record_answers(
    runner: LayeredRunner, tokenizer: Tokenizer, prompts: list[PromptEntry], settings: GoldenSettings, folder: Path
) -> None:
    """Write `golden/` and `steps/`."""
    with working("Generating the goldens with transformers"):
        batches = make_goldens(runner, tokenizer, prompts, settings, folder / "golden", answer_once=True)
    _record_steps(runner.layered, batches, folder)


def _record_steps(model: Layered, batches: list[Batch], folder: Path) -> None:
    def texts(batch: Batch) -> list[list[tuple[int, int, tuple[int, ...]]]]:
        """For each row and beam: the adapter, the length of the prompt, and the tokens that the model read."""
        rows = zip(batch.case.prompts, batch.case.answers, strict=True)
        return [[(batch.adapter, len(ids), (*ids, *answer[:-1])) for answer in beams] for ids, beams in rows]

    distinct = list(dict.fromkeys(text for batch in batches for beams in texts(batch) for text in beams))
    prompts = [Prompt(ids, adapter) for adapter, _, ids in distinct]
    passed = unpadded(prompts, final_states(model, padded(prompts), folder.parent, "Reading the answers"))
    steps = {text: states[text[1] - 1 :].copy() for text, states in zip(distinct, passed, strict=True)}
    for batch in batches:
        found = [[steps[text] for text in beams] for beams in texts(batch)]
        longest = max(len(one) for beams in found for one in beams)
        filled = [[np.pad(one, ((0, longest - len(one)), (0, 0))) for one in beams] for beams in found]
        _steps_file(folder, batch).parent.mkdir(parents=True, exist_ok=True)
        np.save(_steps_file(folder, batch), np.array(filled))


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
