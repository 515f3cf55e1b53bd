"""Holds another way to run an engine's files to the usual way. Other programs may run them so."""

from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.evaluation.findings import Result, worst
from pipeline.evaluation.generation import Bench
from pipeline.goldens.choices import chosen, log_probs
from pipeline.runtime.runner import Completion, Prompt

_LENGTHS = (160, 5)  # the second row is mostly padding
_STEPS = 4


@dataclass(frozen=True)
class Answers:
    """What the other way gave. They are kept, so that the two need not be open at once."""

    rows: list[tuple[Prompt, Completion]]
    search: Completion | None  # a beam search from the last row's prompt

    @classmethod
    def of(cls, bench: Bench) -> "Answers":
        prompts = [bench.prompt(length, 7 * row) for row, length in enumerate(_LENGTHS)]
        steps = min(_STEPS, bench.steps)
        completions = bench.runner.generate(prompts, bench.sampling(max_new_tokens=steps, keep_logits=True))
        width = min(3, bench.runner.limits.max_beam_width)
        search = bench.answer(prompts[-1], bench.sampling(max_new_tokens=steps, num_beams=width)) if width > 1 else None
        return cls(list(zip(prompts, completions, strict=True)), search)


def check_other_way(name: str, answers: Answers, bench: Bench) -> Iterator[Result]:
    """`bench` runs the engine in the usual way."""
    drifts = {
        f"a row of {len(prompt.ids)} tokens in a batch, run the {name} way": bench.drift(prompt, completion)
        for prompt, completion in answers.rows
    }
    yield worst(f"generation.{name}", "short_kl", drifts)
    if answers.search and answers.search.scores:
        prompt = answers.rows[-1][0]
        gaps = [
            abs(score - float(chosen(log_probs(bench.forced(prompt, beam)), beam).sum())) / len(beam) ** 0.5
            for beam, score in zip(answers.search.beams, answers.search.scores, strict=True)
        ]
        yield worst(f"generation.{name}_beams", "logits", {f"a beam's score, run the {name} way": max(gaps)})
