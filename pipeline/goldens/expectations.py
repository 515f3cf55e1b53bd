"""Reads what an engine is expected to say: a golden folder, or bare `inputId-*` and `outputId-*` arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import ArtifactError, InputError
from pipeline.files import read_json
from pipeline.goldens import conversation as dialogue
from pipeline.goldens.approval import Approval, read_approval
from pipeline.goldens.arrays import INDEX, Batch, Case, case_names, read_batches, stored_sampling
from pipeline.runtime.runner import BASE, Sampling
from pipeline.text.prompts import TOKEN_SUFFIXES
from pipeline.text.reading import JSON_SUFFIXES
from pipeline.text.token_files import read_array, read_token_rows, strip_fill


@dataclass(frozen=True, kw_only=True)
class Expected:
    name: str
    case: Case
    sampling: Sampling
    adapter: int = BASE
    texts: Sequence[str] = ()  # the prompts as they were written, where that is known
    inputs: Sequence[dict[str, Any]] = ()  # see `Batch.inputs`
    answers: Sequence[Sequence[str]] = ()  # as they were decoded
    cut: bool = False  # an answer with no end token may have been cut short by the width of its array


@dataclass(frozen=True, kw_only=True)
class ExpectedConversation:
    questions: list[str]
    case: Case
    sampling: Sampling
    cache: int
    sinks: int


@dataclass(frozen=True)
class Expectations:
    cases: list[Expected]
    conversation: ExpectedConversation | None = None


def read_expectations(
    folder: Path, end_ids: Sequence[int], *, fill: int | None = None, max_new_tokens: int | None = None
) -> Expectations:
    """`fill` and `max_new_tokens` concern bare arrays alone, which record neither."""
    if (folder / INDEX).exists():
        try:
            found = Expectations(_indexed(folder), _conversation(folder / dialogue.FOLDER))
        except (KeyError, TypeError, IndexError) as error:
            raise ArtifactError(f"The goldens in {folder} are damaged: {error!r}.", "Restore them.") from error
    else:
        paths = sorted(folder.glob("outputId-*.npy"))
        found = Expectations([_bare(path, end_ids, fill, max_new_tokens) for path in paths])
    if not found.cases:
        raise InputError(
            f"{folder} holds no goldens.", "Name a folder with inputId-<case>.npy and outputId-<case>.npy in it."
        )
    return found


def _indexed(folder: Path) -> list[Expected]:
    approval = read_approval(folder)
    return [
        Expected(
            name=batch.name,
            case=batch.case,
            sampling=batch.sampling,
            adapter=batch.adapter,
            texts=batch.prompts,
            inputs=batch.inputs or _inputs_of_version_1(batch, approval),
            answers=batch.answers,
        )
        for batch in read_batches(folder)
    ]


def _inputs_of_version_1(batch: Batch, approval: Approval | None) -> list[dict[str, Any]]:
    """It keeps a prompt that was a text as that text, and any other as its decoded ids, without saying which."""
    if approval is None or Path(approval.settings["prompts"]).suffix.lower() in TOKEN_SUFFIXES:
        return []
    doubtful = Path(approval.settings["prompts"]).suffix.lower() in JSON_SUFFIXES
    chat = approval.settings["chat_template"]
    return [{"text": text, "chat_template": chat, "or_decoded": doubtful} for text in batch.prompts]


def _conversation(folder: Path) -> ExpectedConversation | None:
    if not folder.is_dir():
        return None
    summary = read_json(folder / dialogue.SUMMARY)
    return ExpectedConversation(
        questions=summary["questions"],
        case=Case.read(folder, case_names(folder)[0]),
        sampling=stored_sampling(summary["sampling"]),
        cache=summary["metrics"]["cache"],
        sinks=summary["metrics"]["sinks"],
    )


def _bare(path: Path, end_ids: Sequence[int], fill: int | None, max_new_tokens: int | None) -> Expected:
    """Taken to be greedy, or a beam search as wide as the array, with no penalties."""
    name = path.stem.removeprefix("outputId-")
    fill = end_ids[0] if fill is None else fill
    prompts = [ids for _, ids in read_token_rows(path.with_name(f"inputId-{name}.npy"), fill)]
    outputs = read_array(path)
    outputs = outputs[:, None] if outputs.ndim == 2 else outputs
    if outputs.ndim != 3 or len(outputs) != len(prompts) or not outputs.size or outputs.dtype.kind not in "iu":
        raise InputError(
            f"{path} is {outputs.dtype} {list(outputs.shape)}.", f"Give integers as [{len(prompts)}, beams, tokens]."
        )
    width = outputs.shape[2]
    lengths = _output_lengths(path.with_name(f"outputLength-{name}.npy"), outputs)
    answers: list[list[list[int]]] = [[] for _ in prompts]
    for row, beam in np.ndindex(outputs.shape[:2]):
        prompt = prompts[row]
        ids = outputs[row, beam].tolist()
        if ids[: len(prompt)] != prompt:
            raise InputError(
                f"{path}: row {row} does not start with its prompt.",
                "Each row is the prompt, then at once the new tokens. If the fill is not the end id, give --pad_id.",
            )
        new = ids[len(prompt) :]
        answers[row].append(strip_fill(new, fill) if lengths is None else ids[len(prompt) : lengths[row, beam]])
    longest = max(len(answer) for beams in answers for answer in beams)
    limit = max_new_tokens or max(longest, width - max(map(len, prompts)), 1)
    for prompt, beams in zip(prompts, answers, strict=True):
        for answer in beams:
            # An answer that stops short of both limits ended by itself, and its end token went with the fill.
            if lengths is None and len(answer) < min(limit, width - len(prompt)) and not {*answer[-1:]} & {*end_ids}:
                answer.append(end_ids[0])
    if not all(answer for beams in answers for answer in beams):
        raise InputError(f"{path} has a row with no new tokens.", "Each row is the prompt, then the answer.")
    sampling = Sampling(max_new_tokens=limit, num_beams=outputs.shape[1])
    return Expected(name=name, case=Case(prompts, answers), sampling=sampling, cut=True)


def _output_lengths(path: Path, outputs: np.ndarray) -> np.ndarray | None:
    if not path.exists():
        return None
    lengths = read_array(path)
    if lengths.size != outputs[..., 0].size or lengths.dtype.kind not in "iu" or lengths.max() > outputs.shape[2]:
        raise InputError(f"{path} does not fit its outputs.", "Give one length for each beam, or remove it.")
    return lengths.reshape(outputs.shape[:2])
