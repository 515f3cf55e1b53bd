"""Golden arrays: making them with any Runner, and their files."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from pipeline.console import track
from pipeline.errors import ArtifactError
from pipeline.files import write_json
from pipeline.goldens.approval import read_versioned
from pipeline.runtime.runner import BASE, Completion, Prompt, Runner, Sampling
from pipeline.settings import GoldenSettings
from pipeline.text.prompts import PromptEntry
from pipeline.text.token_files import read_array
from pipeline.text.tokenizer import Encoder, Tokenizer
from pipeline.text.tokenizing import encode_prompt, wants_chat

FORMAT_VERSION = 2
INDEX = "golden.json"
_ARRAYS = ("inputId", "inputLength", "outputId", "outputLength")


@dataclass(frozen=True)
class Case:
    prompts: list[list[int]]
    answers: list[list[list[int]]]  # [prompt][beam]: new tokens only

    @property
    def name(self) -> str:
        return f"BS{len(self.prompts)}-BM{len(self.answers[0])}"

    def write(self, folder: Path, fill: int) -> None:
        rows = [prompt + answer for prompt, beams in zip(self.prompts, self.answers, strict=True) for answer in beams]
        (inputs, input_lengths) = filled(self.prompts, fill)
        (outputs, output_lengths) = filled(rows, fill)
        shape = len(self.prompts), len(self.answers[0])
        arrays = inputs, input_lengths, outputs.reshape(*shape, -1), output_lengths.reshape(shape)
        folder.mkdir(parents=True, exist_ok=True)
        for kind, array in zip(_ARRAYS, arrays, strict=True):
            np.save(folder / f"{kind}-{self.name}.npy", array)

    @classmethod
    def read(cls, folder: Path, name: str) -> Self:
        inputs, input_lengths, outputs, output_lengths = (read_array(folder / f"{kind}-{name}.npy") for kind in _ARRAYS)
        if (inputs.ndim, outputs.ndim) != (2, 3) or (input_lengths.shape, output_lengths.shape) != (
            inputs.shape[:1],
            (len(inputs), outputs.shape[1]),
        ):
            raise ArtifactError(f"The shapes of the {name} arrays in {folder} do not agree.", "Make them again.")
        prompts = [row[:length].tolist() for row, length in zip(inputs, input_lengths, strict=True)]
        answers = [
            [beam[len(prompt) : length].tolist() for beam, length in zip(beams, lengths, strict=True)]
            for prompt, beams, lengths in zip(prompts, outputs, output_lengths, strict=True)
        ]
        return cls(prompts, answers)


def filled(rows: Sequence[Sequence[int]], fill: int) -> tuple[np.ndarray, np.ndarray]:
    """int32 rows aligned at the head and filled on the right, and their true lengths."""
    lengths = np.array([len(row) for row in rows], np.int32)
    array = np.full((len(rows), lengths.max()), fill, np.int32)
    for target, row in zip(array, rows, strict=True):
        target[: len(row)] = row
    return array, lengths


def case_names(folder: Path) -> list[str]:
    matches = (re.fullmatch(r"outputId-(BS\d+-BM\d+)\.npy", path.name) for path in sorted(folder.glob("outputId-*")))
    return [match[1] for match in matches if match]


def variant(adapter: int) -> str:
    """The subfolder of an adapter's arrays; those of the base model are at the top."""
    return "" if adapter == BASE else f"lora-{adapter}"


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One set of arrays, and its entry in `golden.json`."""

    case: Case
    adapter: int
    number: int  # a case takes as many batches as its prompts need
    sampling: Sampling
    prompts: list[str]  # as people read them
    inputs: list[dict[str, Any]] | None  # what each prompt was encoded from; version 1 does not say
    answers: list[list[str]]

    @property
    def folder(self) -> Path:
        return _batch_folder(self.adapter, self.number)

    @property
    def name(self) -> str:
        return (self.folder / self.case.name).as_posix()

    def entry(self) -> dict[str, Any]:
        return {
            "case": self.case.name,
            "adapter": self.adapter,
            "batch": self.number,
            "sampling": asdict(self.sampling),
            "prompts": self.prompts,
            "inputs": self.inputs,
            "answers": self.answers,
        }


def _batch_folder(adapter: int, number: int) -> Path:
    return Path(variant(adapter), f"batch-{number}" if number else "")


def read_batches(folder: Path) -> list[Batch]:
    """Reads version 1 too, which has one batch for each case, and no `inputs`."""
    try:
        return [
            Batch(
                case=Case.read(folder / _batch_folder(entry["adapter"], entry.get("batch", 0)), entry["case"]),
                adapter=entry["adapter"],
                number=entry.get("batch", 0),
                sampling=stored_sampling(entry["sampling"]),
                prompts=entry["prompts"],
                inputs=entry.get("inputs"),
                answers=entry["answers"],
            )
            for entry in read_versioned(folder / INDEX, FORMAT_VERSION)["cases"]
        ]
    except (KeyError, TypeError, IndexError) as error:
        raise ArtifactError(f"The goldens in {folder} are damaged: {error!r}.", "Restore them.") from error


def write_batches(batches: Sequence[Batch], end_ids: Sequence[int], folder: Path) -> None:
    for batch in batches:
        batch.case.write(folder / batch.folder, end_ids[0])
    cases = [batch.entry() for batch in batches]
    write_json(folder / INDEX, {"format_version": FORMAT_VERSION, "end_ids": list(end_ids), "cases": cases})


def stored_sampling(stored: dict[str, Any]) -> Sampling:
    words: dict[str, Any] = {key: tuple(map(tuple, stored[key])) for key in ("stop_words", "bad_words")}
    return Sampling(**stored | words)


def case_sampling(settings: GoldenSettings, beams: int) -> Sampling:
    """Beam search never samples, whatever top_k and top_p say."""
    return Sampling(
        max_new_tokens=settings.max_new_tokens,
        num_beams=beams,
        temperature=settings.temperature,
        top_k=settings.top_k if beams == 1 else 1,
        top_p=settings.top_p if beams == 1 else 0.0,
        length_penalty=settings.length_penalty,
        repetition_penalty=settings.repetition_penalty,
        seed=settings.seed,
    )


def make_goldens(
    runner: Runner,
    tokenizer: Tokenizer,
    entries: list[PromptEntry],
    settings: GoldenSettings,
    folder: Path,
    *,
    answer_once: bool = False,
) -> list[Batch]:
    """Write every case over every prompt, for the base model and each adapter, and `golden.json`.

    `answer_once` is for the reference, where the shape of a batch is not under test: cases then share their answers.
    """
    chat = wants_chat(settings.chat_template, tokenizer)
    prompts = [encode_prompt(entry, tokenizer, chat=chat) for entry in entries]
    for entry, ids in zip(entries, prompts, strict=True):
        runner.check_prompt(Prompt(ids), f"{entry.where}: the prompt", settings.max_new_tokens)
    shared: dict[tuple[int, Sampling], list[Completion]] = {}

    def answer(adapter: int, rows: Sequence[int], sampling: Sampling) -> list[Completion]:
        if not (answer_once and sampling.greedy):
            return runner.generate([Prompt(prompts[row], adapter) for row in rows], sampling)
        if (adapter, sampling) not in shared:
            shared[adapter, sampling] = runner.generate([Prompt(ids, adapter) for ids in prompts], sampling)
        return [shared[adapter, sampling][row] for row in rows]

    batches = []
    for adapter, beams, number, rows in track(list(_jobs(runner, settings, len(prompts))), "Golden cases"):
        sampling = case_sampling(settings, beams)
        answers = [completion.beams for completion in answer(adapter, rows, sampling)]
        batch = Batch(
            case=Case([prompts[row] for row in rows], answers),
            adapter=adapter,
            number=number,
            sampling=sampling,
            prompts=[entries[row].text or tokenizer.decode(prompts[row]) for row in rows],
            inputs=[_input(entries[row], settings) for row in rows],
            answers=[[tokenizer.decode(beam) for beam in beams] for beams in answers],
        )
        batches.append(batch)
    write_batches(batches, runner.end_ids, folder)
    return batches


def _jobs(runner: Runner, settings: GoldenSettings, count: int) -> Iterator[tuple[int, int, int, list[int]]]:
    """The adapter, beam width, number and prompts of each batch. A last batch is filled up with the first prompts."""
    for adapter in range(BASE, runner.adapters):
        for size, beams in dict.fromkeys(settings.cases):
            if beams > 1 and adapter != BASE and not runner.adapter_beams:
                continue
            for number, first in enumerate(range(0, count, size)):
                yield adapter, beams, number, [row % count for row in range(first, first + size)]


def _input(entry: PromptEntry, settings: GoldenSettings) -> dict[str, Any]:
    if entry.text is not None:
        return {"text": entry.text, "chat_template": settings.chat_template}
    return entry.chat.plain() if entry.chat else {}


def encode_input(given: dict[str, Any], tokenizer: Encoder) -> list[int] | None:
    """Encode an entry of `Batch.inputs` again. None for a prompt that was given as ids."""
    if "messages" in given:
        return tokenizer.encode_chat(given["messages"], tools=given.get("tools"), documents=given.get("documents"))
    if "text" not in given:
        return None
    if wants_chat(given["chat_template"], tokenizer):
        return tokenizer.encode_chat([{"role": "user", "content": given["text"]}])
    return tokenizer.encode(given["text"])


def first_difference(expected: Sequence[int], actual: Sequence[int]) -> int | None:
    """Where two answers part. Both are within their true lengths, so fill never counts as agreement."""
    differing = (index for index, (a, b) in enumerate(zip(expected, actual, strict=False)) if a != b)
    return next(differing, None if len(expected) == len(actual) else min(len(expected), len(actual)))
