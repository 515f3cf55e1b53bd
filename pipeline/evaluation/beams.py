"""Holds an engine's beam search to its own prefill."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from pipeline.evaluation.findings import Result, faults, worst
from pipeline.evaluation.generation import LONG_PROMPTS, Bench
from pipeline.goldens.choices import chosen, ending_fault, log_probs
from pipeline.results import NotRun
from pipeline.runtime.runner import BASE, Completion, Prompt, Sampling

_WIDTH = 3  # the narrowest search in which two beams can share a parent while a third has its own
_DEPTH = 4


def check_beams(bench: Bench) -> Iterator[Result]:
    runner = bench.runner
    if runner.limits.max_beam_width == 1:
        return
    search = _BeamAudit(bench)
    search.step_by_step(bench.prompt(12, 5))
    search.with_early_ends(bench.prompt(12, 5))
    search.with_a_bad_word(bench.prompt(12, 5))
    search.after_a_long_prompt()
    search.at_full_size(BASE)
    if runner.adapters and runner.adapter_beams:
        search.at_full_size(runner.adapters - 1)
    yield worst("generation.beams", "logits", search.gaps)
    yield faults("generation.beam_sets", search.wrong, "a search gives as many beams as asked, distinct and ended")
    if runner.adapters and not runner.adapter_beams:
        yield NotRun(name="adapters.beams", reason="this engine cannot combine beams with an adapter")


class _BeamAudit:
    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self.width = min(_WIDTH, bench.runner.limits.max_beam_width)
        self.gaps: dict[str, float] = {}
        self.wrong: list[str] = []

    def step_by_step(self, prompt: Prompt) -> None:
        """A search of n tokens must return the best continuations of what a search of n - 1 tokens returns."""
        parents: list[list[int]] = [[]]
        for depth in range(1, min(_DEPTH, self.bench.steps) + 1):
            beams = self._run(prompt, self.bench.sampling(max_new_tokens=depth, num_beams=self.width))
            candidates = np.concatenate([self._continuations(prompt, parent) for parent in parents])
            best = -np.sort(-candidates)[: len(beams)]
            totals = np.array([self._total(prompt, beam) for beam in beams])
            self._note("a beam that is worse than one that the search passed over", (best - totals).max(), depth)
            parents = beams

    def with_early_ends(self, prompt: Prompt) -> None:
        """The best beam of two tokens is made to end there. With no length penalty, no longer beam can beat it."""
        steps = min(_DEPTH, self.bench.steps)
        best = self._run(prompt, self.bench.sampling(max_new_tokens=min(2, steps), num_beams=self.width))[0]
        sampling = self.bench.sampling(max_new_tokens=steps, num_beams=self.width, ignore_end=False)
        with self.bench.ending_at(best[-1]):
            plain = self._run(prompt, replace(sampling, length_penalty=0.0))
            lost = self._total(prompt, best) - self._total(prompt, plain[0])
            self._note("a finished beam that the search lost", lost, steps)
            # A strong penalty turns the order round.
            self._run(prompt, replace(sampling, length_penalty=8.0))

    def with_a_bad_word(self, prompt: Prompt) -> None:
        best = int(self.bench.forced(prompt, [0]).argmax())
        sampling = self.bench.sampling(max_new_tokens=1, num_beams=self.width, bad_words=((best,),))
        if [best] in self.bench.answer(prompt, sampling).beams:
            self.wrong.append("a beam has a bad word")

    def after_a_long_prompt(self) -> None:
        self._run(self.bench.prompt(LONG_PROMPTS[0]), self.bench.sampling(num_beams=2))

    def at_full_size(self, adapter: int) -> None:
        """As many rows and beams as the engine takes. Its first and last prompts are recomputed."""
        limits = self.bench.runner.limits
        prompts = [self.bench.prompt(4 + 7 * (row % 3), 11 * row, adapter) for row in range(limits.max_batch_size)]
        sampling = self.bench.sampling(max_new_tokens=min(6, self.bench.steps), num_beams=limits.max_beam_width)
        completions = self.bench.runner.generate(prompts, sampling)
        for row in {0, len(prompts) - 1}:
            self._judge(prompts[row], completions[row], sampling)

    def _run(self, prompt: Prompt, sampling: Sampling) -> list[list[int]]:
        completion = self.bench.answer(prompt, sampling)
        self._judge(prompt, completion, sampling)
        return completion.beams

    def _judge(self, prompt: Prompt, completion: Completion, sampling: Sampling) -> None:
        beams = completion.beams
        end_ids = self.bench.runner.end_ids
        if (distinct := len(set(map(tuple, beams)))) != sampling.num_beams or distinct != len(beams):
            self.wrong.append(f"a search of {sampling.num_beams} beams gives {len(beams)}, {distinct} of them distinct")
        self.wrong += filter(None, (ending_fault(beam, sampling, end_ids) for beam in beams))
        totals = [self._total(prompt, beam) for beam in beams]
        for beam, total, score in zip(beams, totals, completion.scores or (), strict=False):
            self._note("a beam's score, against that score recomputed", abs(score - total), len(beam))
        norms = [len(beam) ** sampling.length_penalty for beam in beams]
        for better, worse in pairwise(range(len(beams))):
            # In the units of a total, at the length where noise counts most.
            lead = (totals[worse] / norms[worse] - totals[better] / norms[better]) * min(norms[better], norms[worse])
            self._note("a beam that is ranked above a better one", lead, max(map(len, beams)))
        for beam in beams:
            # Each token was among its parent's best few, of which some may have been set aside as ends.
            admitted = Sampling(max_new_tokens=1, top_k=sampling.num_beams * (1 + len(end_ids)))
            self._note("a beam's token that is not among the best", self.bench.shortfall(prompt, beam, admitted), 1)

    def _total(self, prompt: Prompt, beam: Sequence[int]) -> float:
        return float(chosen(log_probs(self.bench.forced(prompt, beam)), beam).sum())

    def _continuations(self, prompt: Prompt, parent: list[int]) -> np.ndarray:
        """The totals of a beam's best next steps."""
        steps = log_probs(self.bench.forced(prompt, [*parent, 0]))
        return np.sort(steps[-1])[-self.width :] + steps[np.arange(len(parent)), parent].sum()

    def _note(self, detail: str, gap: float, tokens: int) -> None:
        """The noise of a sum grows with the root of its terms."""
        self.gaps[detail] = max(self.gaps.get(detail, 0.0), float(gap) / tokens**0.5)
