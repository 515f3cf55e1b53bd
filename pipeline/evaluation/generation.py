"""Holds an engine's generation to its own prefill, which `fidelity.py` holds to the checkpoint.

Two sound ways to an answer can part at a near-tie, so no check here compares tokens. Each feeds the engine's answer
back through prefill, and asks whether that answer could have come from those logits.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from itertools import cycle, islice

import numpy as np

from pipeline.evaluation.findings import Result, faults, worst
from pipeline.goldens.choices import ending_fault, forced_logits, log_probs, ranked_scores, shortfall
from pipeline.runtime.runner import BASE, Completion, Prompt, Runner, Sampling

# Model-written. Prompts are cut from it, so the checks are the same whatever the user's texts are.
TEXT = (
    "The ferry left the harbour at six, when the fog had not yet lifted from the northern cliffs. On deck, a teacher "
    "counted her pupils twice and then a third time, because one of them kept moving. Bread costs more on the island "
    "than on the mainland, since flour has to cross the water too. To find the area of a circle, multiply the square "
    "of its radius by pi. In 1911 a storm took the roof off the lighthouse, and the keeper wrote in his log that the "
    "lamp burned on regardless. Why do migrating birds fly in a line? Each one rides the air that rises behind the "
    "wing of the bird in front. A program that reads a file should say which line it could not understand. "
)
_STEPS = 8
_LENGTHS = (40, 3, 17, 1, 26, 9)  # of the rows of a batch; the longest is first, so that the others outlive it
# Their sum, and the first one's answer, cross 256 positions, where prefills split, caches grow and tiles change.
LONG_PROMPTS = (253, 20)
# Each setting is extreme, so that a decoder that ignores or inverts it picks tokens far from the allowed ones.
_SETTINGS = {
    "top_k": {"top_k": 3, "temperature": 1000.0},
    "top_p": {"top_k": 0, "top_p": 1e-6, "temperature": 5.0},
    "top_p within top_k": {"top_k": 40, "top_p": 0.11, "temperature": 1000.0},
    "a repetition penalty above 1": {"repetition_penalty": 3.0},
    "a repetition penalty below 1": {"repetition_penalty": 0.6},
}
_SAME_LOGIT = 1e-6


def mean_kl(truth: np.ndarray, other: np.ndarray) -> float:
    """Over the rows of two arrays of logits."""
    expected = log_probs(truth)
    return max(float((np.exp(expected) * (expected - log_probs(other))).sum(-1).mean()), 0.0)


class Bench:
    """A runner, prompts that fit it, and the logits of its own prefill."""

    def __init__(self, runner: Runner, prefix: Sequence[int], ids: Sequence[int]) -> None:
        """`ids` is TEXT, and `prefix` what the tokenizer starts any text with."""
        self.runner = runner
        self.steps = min(_STEPS, runner.longest_text // 2)
        self._room = min(runner.limits.max_input_len, runner.longest_text - self.steps)
        self.fresh: Completion | None = None  # the answer to the standard request, just after opening
        self._prefix = list(prefix)
        self._ids = list(ids)
        self._forced = lru_cache(maxsize=32)(self._prefill)

    def prompt(self, length: int, offset: int = 0, adapter: int = BASE) -> Prompt:
        text = [*self._prefix, *islice(cycle(self._ids), offset, offset + length)]
        return Prompt(text[: min(length, self._room)], adapter)

    def sampling(self, **settings: object) -> Sampling:
        """By default greedy, for `steps` tokens whatever they are."""
        return replace(Sampling(max_new_tokens=self.steps, ignore_end=True), **settings)  # type: ignore[arg-type]

    def answer(self, prompt: Prompt, sampling: Sampling) -> Completion:
        return self.runner.generate([prompt], sampling)[0]

    def forced(self, prompt: Prompt, answer: Sequence[int]) -> np.ndarray:
        """See `forced_logits`. Read-only."""
        return self._forced(tuple(prompt.ids), prompt.adapter, tuple(answer[:-1]))

    def _prefill(self, ids: tuple[int, ...], adapter: int, fed: tuple[int, ...]) -> np.ndarray:
        return forced_logits(self.runner, Prompt(ids, adapter), [*fed, 0])

    def drift(self, prompt: Prompt, completion: Completion) -> float:
        """The KL of the logits that an answer was chosen from."""
        assert completion.logits is not None
        return mean_kl(self.forced(prompt, completion.beams[0]), completion.logits)

    def shortfall(self, prompt: Prompt, answer: Sequence[int], sampling: Sampling) -> float:
        return shortfall(ranked_scores(self.forced(prompt, answer), prompt, answer, sampling), answer, sampling)

    @contextmanager
    def ending_at(self, *end_ids: int) -> Iterator[None]:
        """A model seldom says its own end token within a few steps, so tokens that it does say stand in."""
        own = self.runner.end_ids
        self.runner.end_ids = end_ids
        try:
            yield
        finally:
            self.runner.end_ids = own


def standard_request(bench: Bench) -> Completion:
    return bench.answer(bench.prompt(12), bench.sampling(keep_logits=True))


def note_fresh_state(bench: Bench) -> list[Result]:
    """Call this before any other request, and `check_state` after all of them."""
    bench.fresh = standard_request(bench)
    return []


def check_state(bench: Bench) -> Iterator[Result]:
    first = bench.fresh
    if first is None:
        return
    last = standard_request(bench)
    assert first.logits is not None and last.logits is not None
    pairs = zip(first.beams[0], last.beams[0], strict=False)
    alike = next((step + 1 for step, (one, other) in enumerate(pairs) if one != other), len(first.beams[0]))
    values = {
        "the first request, and the same request after all others": mean_kl(first.logits[:alike], last.logits[:alike]),
        "the first request, against prefill": bench.drift(bench.prompt(12), first),
    }
    yield worst("generation.state", "short_kl", values)


def check_decoding(bench: Bench) -> Iterator[Result]:
    sampling = bench.sampling(keep_logits=True)
    drifts = {}
    wrong = []
    for prompt in (bench.prompt(12, 0, uid) for uid in range(BASE, bench.runner.adapters)):
        completion = bench.answer(prompt, sampling)
        drifts[f"decoding against prefill, after {_named(prompt)}"] = bench.drift(prompt, completion)
        wrong += _greedy_faults(completion)
    yield worst("generation.decode", "short_kl", drifts)
    yield faults("generation.greedy", wrong, "greedy decoding picks the best token")


def check_batches(bench: Bench) -> Iterator[Result]:
    """A full batch of unequal prompts and one more, whose first row stops early. Then long rows, and mixed adapters."""
    runner = bench.runner
    lengths = islice(cycle(_LENGTHS), runner.limits.max_batch_size + 1)
    prompts = [bench.prompt(length, 13 * row) for row, length in enumerate(lengths)]
    opening = bench.answer(prompts[0], bench.sampling(max_new_tokens=min(2, bench.steps))).beams[0]
    sampling = bench.sampling(keep_logits=True, stop_words=(tuple(prompts[0].ids[-3:]), tuple(opening)))
    requests = [prompts, [bench.prompt(length, 7 * row) for row, length in enumerate(LONG_PROMPTS)]]
    if runner.adapters:
        uids = cycle([*range(runner.adapters), BASE])
        requests.append([replace(prompt, adapter=next(uids)) for prompt in prompts])
    drifts = {}
    wrong = []
    for request in requests:
        for row, (prompt, completion) in enumerate(zip(request, runner.generate(request, sampling), strict=True)):
            drifts[f"row {row} of a batch ({_named(prompt)}), against that row alone"] = bench.drift(prompt, completion)
            wrong += _greedy_faults(completion)
            wrong += filter(None, [ending_fault(completion.beams[0], sampling, runner.end_ids)])
    yield worst("generation.batch", "short_kl", drifts)
    yield faults("generation.rows", wrong, "each row of a batch has its own tokens and its own end")


def check_endings(bench: Bench) -> Iterator[Result]:
    prompt = bench.prompt(12)
    free = (bench.fresh or standard_request(bench)).beams[0]
    said = free[len(free) // 3]
    unsaid = next(token for token in range(bench.runner.vocab_size) if token not in free)
    stopping = bench.sampling(max_new_tokens=min(len(free) // 3 + 2, bench.steps), ignore_end=False)
    wrong = []
    for end_ids in ((said, unsaid), (unsaid, said), (prompt.ids[-1], prompt.ids[0])):
        with bench.ending_at(*end_ids):
            wrong.append(ending_fault(bench.answer(prompt, stopping).beams[0], stopping, end_ids))
    streamed: dict[int, list[list[int]]] = {0: [], 1: []}
    sampling = replace(stopping, ignore_end=True)
    with bench.ending_at(free[0]):
        prompts = [prompt, bench.prompt(5, 30)]
        completions = bench.runner.generate(prompts, sampling, lambda row, tokens: streamed[row].append(list(tokens)))
    for completion, parts in zip(completions, streamed.values(), strict=True):
        answer = completion.beams[0]
        wrong.append(ending_fault(answer, sampling, ()))
        if parts[-1:] != [answer] or any(part != answer[: len(part)] for part in parts):
            wrong.append("the tokens that are streamed are not those of the answer")
    yield faults("generation.endings", list(filter(None, wrong)), "answers end at end tokens and at their limit")


def check_sampling(bench: Bench) -> Iterator[Result]:
    prompt = bench.prompt(12)
    greedy = (bench.fresh or standard_request(bench)).beams[0]
    short = min(5, bench.steps)
    samplings = {name: bench.sampling(max_new_tokens=short, **settings) for name, settings in _SETTINGS.items()}
    samplings["a bad word"] = bench.sampling(max_new_tokens=min(3, bench.steps), bad_words=(tuple(greedy[:2]),))
    gaps = {}
    for name, sampling in samplings.items():
        answer = bench.answer(prompt, sampling).beams[0]
        # A penalty below 1 magnifies the logits' noise.
        gap = bench.shortfall(prompt, answer, sampling) * min(sampling.repetition_penalty, 1)
        gaps[f"a token below those that {name} admits"] = gap
    cold = bench.answer(prompt, bench.sampling(max_new_tokens=short, top_k=40, temperature=0.001)).beams[0]
    gaps["a token below the best, at a temperature near 0"] = bench.shortfall(prompt, cold, bench.sampling())
    yield worst("generation.sampling", "logits", gaps)
    # Three draws from 40 even chances repeat the best token, or each other, once in 64,000 pairs of seeds.
    hot = bench.sampling(max_new_tokens=min(3, bench.steps), top_k=40, temperature=1000.0)
    one, again, other = (bench.answer(prompt, replace(hot, seed=seed)).beams[0] for seed in (1, 1, 2))
    wrong = []
    if one != again:
        wrong.append("one seed gives two different answers")
    if one == other:
        wrong.append("two seeds give the same answer at a high temperature")
    if bench.answer(prompt, replace(hot, top_k=0, top_p=0.9)).beams[0] == greedy[: hot.max_new_tokens]:
        wrong.append("top_p gives the greedy answer at a high temperature")
    yield faults("generation.seeds", wrong, "sampling follows its seed")


def _greedy_faults(completion: Completion) -> list[str]:
    assert completion.logits is not None
    if shortfall(completion.logits, completion.beams[0], Sampling(max_new_tokens=1)) > _SAME_LOGIT:
        return ["greedy decoding picks a token that does not have the highest logit"]
    return []


def _named(prompt: Prompt) -> str:
    adapter = "" if prompt.adapter == BASE else f" under adapter {prompt.adapter}"
    return f"{len(prompt.ids)} tokens{adapter}"
