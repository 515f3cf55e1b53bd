"""How far the engine is from the original model, and how much of that is the quantization."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline.console import track
from pipeline.evaluation.recording import Head
from pipeline.evaluation.reference import states_file
from pipeline.memory import trim_heap
from pipeline.results import AssistantDistance, Distance, Loss, TotalDistance
from pipeline.runtime.runner import Prompt, Runner, decoded_tail

PAIRS = {"total": ("original", "engine"), "quantization": ("original", "simulated"), "engine": ("simulated", "engine")}
_LOGITS_AT_ONCE = 1 << 24  # of each recorded model
_COMPARED = 16  # positions at a time; comparing takes several copies
_LARGEST_NLL = 80  # keeps the perplexity of a broken engine finite
_BLOCK = 32  # neighbouring tokens are correlated, so the interval is over the means of blocks of them


@dataclass(frozen=True)
class Recorded:
    """A model known by its recorded states."""

    folder: Path
    head: Head


@dataclass(frozen=True)
class Scores:
    """Each array has one value for each position that has a next token."""

    kl: dict[str, np.ndarray]  # by pair, in nats
    agree: dict[str, np.ndarray]  # by pair
    nll: dict[str, np.ndarray]  # by model: the negative log-probability of the true next token
    # [vocab], with a simulation: its log-probability of each token less the engine's, summed over the positions.
    token_errors: np.ndarray | None = None

    @classmethod
    def joined(cls, parts: Iterable["Scores"]) -> "Scores":
        kept = []
        errors = None
        for part in parts:
            if part.token_errors is not None:
                errors = part.token_errors if errors is None else errors + part.token_errors
            kept.append(replace(part, token_errors=None))

        def field(name: str) -> dict[str, np.ndarray]:
            return {key: np.concatenate([getattr(part, name)[key] for part in kept]) for key in getattr(kept[0], name)}

        return cls(field("kl"), field("agree"), field("nll"), errors)

    def loss(self, assistant: np.ndarray | None = None) -> Loss:
        """`assistant` is bool [windows, tokens]: which of the scored tokens an assistant wrote."""
        distances = {
            pair: Distance(kl=_rounded(kl.mean()), top1=_rounded(self.agree[pair].mean()))
            for pair, kl in self.kl.items()
        }
        kl = self.kl["total"]
        blocks = [block.mean() for block in np.array_split(kl, max(2, len(kl) // _BLOCK)) if len(block)]
        reach = 1.96 * np.std(blocks, ddof=1) / np.sqrt(len(blocks)) if len(blocks) > 1 else 0.0
        total = TotalDistance(
            kl=distances["total"].kl,
            top1=distances["total"].top1,
            kl_low=_rounded(max(kl.mean() - reach, 0)),
            kl_high=_rounded(kl.mean() + reach),
            kl_p99=_rounded(np.quantile(kl, 0.99)),
            perplexity_original=self._perplexity("original"),
            perplexity_engine=self._perplexity("engine"),
        )
        return Loss(
            total=total,
            quantization=distances.get("quantization"),
            engine=distances.get("engine"),
            assistant=None if assistant is None else self._over_answers(assistant),
        )

    def _over_answers(self, assistant: np.ndarray) -> AssistantDistance | None:
        chosen = assistant[:, 1:].ravel()  # a position is scored on the token after it
        if not chosen.any():
            return None
        return AssistantDistance(
            kl=_rounded(self.kl["total"][chosen].mean()),
            top1=_rounded(self.agree["total"][chosen].mean()),
            tokens=int(chosen.sum()),
        )

    def _perplexity(self, model: str) -> float:
        return _rounded(np.exp(min(self.nll[model].mean(), _LARGEST_NLL)))


def _rounded(value: Any) -> float:
    return float(f"{value:.5g}")


@torch.no_grad()
def score(runner: Runner, adapter: int, windows: np.ndarray, recorded: dict[str, Recorded]) -> Scores:
    """Teacher-forced over `windows`. `recorded` has `original`, and `simulated` if there is one."""
    files = {name: np.load(states_file(model.folder, adapter), mmap_mode="r") for name, model in recorded.items()}
    heads = {name: model.head for name, model in recorded.items()}

    def parts() -> Iterator[Scores]:
        for row in track(range(len(windows)), "Scoring", "windows"):
            states = {name: file[row] for name, file in files.items()}
            yield from score_text(runner, Prompt(windows[row].tolist(), adapter), states, heads)

    return Scores.joined(parts())


@torch.no_grad()
def score_text(
    runner: Runner, prompt: Prompt, states: dict[str, np.ndarray], heads: dict[str, Head], decoded: int | None = None
) -> Iterator[Scores]:
    """A slice of positions at a time. `states` has each recorded model's [tokens, hidden] for this text."""
    pairs = {pair: names for pair, names in PAIRS.items() if set(names) <= {"engine", *states}}
    device = next(iter(heads.values())).device
    targets = torch.tensor(prompt.ids[1:], device=device)
    first = 0
    for logits in runner.score_slices(prompt, decoded=decoded_tail(len(prompt.ids)) if decoded is None else decoded):
        # The last position has no next token.
        for engine in torch.from_numpy(logits[: len(targets) - first]).split(_LOGITS_AT_ONCE // runner.vocab_size):
            if not len(engine):
                continue
            chunk = slice(first, first + len(engine))
            models = {name: heads[name].logits(hidden[chunk]) for name, hidden in states.items()}
            models["engine"] = engine.to(device)
            for rows in (slice(start, start + _COMPARED) for start in range(0, len(engine), _COMPARED)):
                yield _compare({name: one[rows] for name, one in models.items()}, pairs, targets[chunk][rows])
            first = chunk.stop
        trim_heap()  # the small results lie between the freed logits, and keep the heap from being used again


def _compare(logits: dict[str, torch.Tensor], pairs: dict[str, tuple[str, str]], targets: torch.Tensor) -> Scores:
    logp = {name: values.log_softmax(-1) for name, values in logits.items()}
    top = {name: _top_tokens(values) for name, values in logits.items()}
    probs = {name: logp[name].exp() for name in {truth for truth, _ in pairs.values()}}
    kl = {}
    token_errors = None
    for pair, (truth, other) in pairs.items():
        gap = logp[truth] - logp[other]
        if pair == "engine":
            token_errors = gap.sum(0).cpu().numpy()
        # Rounding can take a KL that is zero a little below it.
        kl[pair] = gap.mul_(probs[truth]).sum(-1).clamp(min=0).cpu().double().numpy()
    return Scores(
        kl=kl,
        agree={pair: top[truth] == top[other] for pair, (truth, other) in pairs.items()},
        nll={name: -values.gather(1, targets[:, None])[:, 0].cpu().double().numpy() for name, values in logp.items()},
        token_errors=token_errors,
    )


def _top_tokens(logits: torch.Tensor) -> np.ndarray:
    """On a CPU, NumPy's search is ten times as fast as torch's."""
    return logits.numpy().argmax(-1) if logits.is_cpu else logits.argmax(-1).cpu().numpy()


def kl_quantiles(scores: Scores) -> list[dict[str, Any]]:
    """Rows for a plot of each pair's distribution."""
    percentiles = [*range(0, 100, 2), 99, 100]
    return [
        {"comparison": pair, "percentile": percentile, "kl": float(f"{value:.4g}")}
        for pair, kl in scores.kl.items()
        for percentile, value in zip(percentiles, np.percentile(kl, percentiles), strict=True)
    ]
