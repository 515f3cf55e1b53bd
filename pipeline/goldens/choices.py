"""Whether a decoder could have chosen an answer, given the logits. Written apart from the decoder that it judges."""

from collections.abc import Sequence

import numpy as np

from pipeline.runtime.runner import Prompt, Runner, Sampling


def log_probs(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def forced_logits(runner: Runner, prompt: Prompt, answer: Sequence[int]) -> np.ndarray:
    """[len(answer), vocab]: the logits before each token of `answer`, by prefill alone."""
    text = Prompt([*prompt.ids, *answer[:-1]], prompt.adapter)
    return np.concatenate(list(runner.score_slices(text, start=len(prompt.ids) - 1)))


def ranked_scores(logits: np.ndarray, prompt: Prompt, answer: Sequence[int], sampling: Sampling) -> np.ndarray:
    """What the decoder ranks at each step: logits, or log-probabilities in a beam search, with the penalties."""
    scores = log_probs(logits) if sampling.num_beams > 1 else logits.copy()
    penalty = sampling.repetition_penalty
    for step, row in enumerate(scores):
        history = [*prompt.ids, *answer[:step]]
        seen = row[history]
        row[history] = np.where(seen < 0, seen * penalty, seen / penalty)
        for *start, last in sampling.bad_words:
            if history[len(history) - len(start) :] == start:
                row[last] = np.finfo(np.float32).min
    return scores


def chosen(scores: np.ndarray, answer: Sequence[int]) -> np.ndarray:
    return scores[np.arange(len(answer)), answer]


def shortfall(scores: np.ndarray, answer: Sequence[int], sampling: Sampling) -> float:
    """How far the worst token of `answer` lies below those that the decoder could have picked in its place.

    Every token counts, so a near-tie early on does not excuse the rest of the answer.
    """
    if sampling.greedy:
        lowest = scores.max(1)
    else:
        count = min(sampling.top_k or scores.shape[1], scores.shape[1])
        ranked = -np.sort(np.partition(-scores, count - 1)[:, :count])
        last = np.full(len(ranked), ranked.shape[1] - 1)
        if 0 < sampling.top_p < 1:
            shares = np.exp(log_probs(ranked / sampling.temperature)).cumsum(1)
            last = np.minimum(last, (shares < sampling.top_p).sum(1))
        lowest = chosen(ranked, last.tolist())
    return max(float((lowest - chosen(scores, answer)).max()), 0.0)


def ending_fault(answer: Sequence[int], sampling: Sampling, end_ids: Sequence[int]) -> str | None:
    """An answer ends with its first end token or stop word, or else at its limit. Says how this one does not."""
    endings = list(sampling.stop_words)
    if not sampling.ignore_end:
        endings += [(token,) for token in end_ids]
    sizes = range(1, len(answer) + 1)
    ended = (size for size in sizes if any(tuple(answer[:size][-len(word) :]) == word for word in endings))
    due = min(next(ended, sampling.max_new_tokens), sampling.max_new_tokens)
    if len(answer) > due:
        return f"an answer goes on to {len(answer)} tokens, though it ended at {due}"
    if len(answer) < due:
        return f"an answer stops after {len(answer)} of {due} tokens, at no end token or stop word"
    return None
