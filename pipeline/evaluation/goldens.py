"""Golden arrays: making them with any Runner, and their files."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from pipeline.config import GoldenSettings
from pipeline.console import track
from pipeline.errors import ArtifactError
from pipeline.files import write_json
from pipeline.models.encoding import encode_prompt
from pipeline.models.tokenizer import Tokenizer
from pipeline.runtime.runner import BASE, Prompt, Runner, Sampling
from pipeline.sources.prompts import PromptEntry
from pipeline.sources.tokens import read_array

FORMAT_VERSION = 1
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
        (inputs, input_lengths), (outputs, output_lengths) = filled(self.prompts, fill), filled(rows, fill)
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
    runner: Runner, tokenizer: Tokenizer, entries: list[PromptEntry], settings: GoldenSettings, folder: Path
) -> dict[int, list[Case]]:
    """Write every case, for the base model and each adapter, and `golden.json`. Returns the cases by adapter."""
    chat = bool(tokenizer.chat_template) if settings.chat_template == "auto" else settings.chat_template
    entries = entries[: max(batch for batch, _ in settings.cases)]
    prompts = [encode_prompt(entry, tokenizer, chat=chat) for entry in entries]
    for entry, ids in zip(entries, prompts, strict=True):
        runner.check_prompt(Prompt(ids), f"{entry.where}: the prompt", settings.max_new_tokens)
    made: dict[int, list[Case]] = {}
    index: list[dict[str, Any]] = []
    jobs = [(adapter, *shape) for adapter in range(BASE, runner.adapters) for shape in dict.fromkeys(settings.cases)]
    if not runner.adapter_beams:
        jobs = [(adapter, batch, beams) for adapter, batch, beams in jobs if adapter == BASE or beams == 1]
    for adapter, batch, beams in track(jobs, "Golden cases"):
        rows, sampling = [row % len(prompts) for row in range(batch)], case_sampling(settings, beams)
        completions = runner.generate([Prompt(prompts[row], adapter) for row in rows], sampling)
        case = Case([prompts[row] for row in rows], [completion.beams for completion in completions])
        case.write(folder / variant(adapter), runner.end_ids[0])
        made.setdefault(adapter, []).append(case)
        index.append(
            {
                "case": case.name,
                "adapter": adapter,
                "sampling": asdict(sampling),
                "prompts": [entries[row].text or tokenizer.decode(prompts[row]) for row in rows],
                "answers": [[tokenizer.decode(beam) for beam in beams] for beams in case.answers],
            }
        )
    write_json(folder / INDEX, {"format_version": FORMAT_VERSION, "end_ids": list(runner.end_ids), "cases": index})
    return made


def first_difference(expected: Sequence[int], actual: Sequence[int]) -> int | None:
    """Where two answers part. Both are within their true lengths, so fill never counts as agreement."""
    differing = (index for index, (a, b) in enumerate(zip(expected, actual, strict=False)) if a != b)
    return next(differing, None if len(expected) == len(actual) else min(len(expected), len(actual)))
