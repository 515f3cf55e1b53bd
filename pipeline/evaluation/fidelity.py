"""How far the engine is from the original model, and how much of that is the quantization."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline.console import track
from pipeline.evaluation.recording import Head
from pipeline.evaluation.reference import states_file
from pipeline.runtime.runner import Prompt, Runner

PAIRS = {"total": ("original", "engine"), "quantization": ("original", "simulated"), "engine": ("simulated", "engine")}
_CHUNK = 128  # positions whose logits are held at once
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
    surprise: dict[str, np.ndarray]  # by model: the negative log-probability of the true next token

    def summary(self) -> dict[str, Any]:
        found = {pair: {"kl": kl.mean(), "top1": self.agree[pair].mean()} for pair, kl in self.kl.items()}
        total = self.kl["total"]
        blocks = [block.mean() for block in np.array_split(total, max(2, len(total) // _BLOCK)) if len(block)]
        reach = 1.96 * np.std(blocks, ddof=1) / np.sqrt(len(blocks)) if len(blocks) > 1 else 0.0
        found["total"] |= {
            "kl_low": max(total.mean() - reach, 0),
            "kl_high": total.mean() + reach,
            "kl_p99": np.quantile(total, 0.99),
            **{f"perplexity_{name}": np.exp(min(self.surprise[name].mean(), 80)) for name in ("original", "engine")},
        }
        return {pair: {key: float(f"{value:.5g}") for key, value in values.items()} for pair, values in found.items()}


@torch.no_grad()
def score(runner: Runner, adapter: int, windows: np.ndarray, recorded: dict[str, Recorded]) -> Scores:
    """Teacher-forced over `windows`. `recorded` has `original`, and `simulated` if there is one."""
    states = {name: np.load(states_file(model.folder, adapter), mmap_mode="r") for name, model in recorded.items()}
    pairs = {pair: names for pair, names in PAIRS.items() if set(names) <= {"engine", *recorded}}
    device = recorded["original"].head.tensors["weight"].device
    kl: dict[str, list[torch.Tensor]] = {pair: [] for pair in pairs}
    agree: dict[str, list[torch.Tensor]] = {pair: [] for pair in pairs}
    surprise: dict[str, list[torch.Tensor]] = {"original": [], "engine": []}
    for row in track(range(len(windows)), "Scoring"):
        ids = windows[row].tolist()
        engine = runner.score(Prompt(ids, adapter))
        for start in range(0, len(ids) - 1, _CHUNK):
            chunk = slice(start, min(start + _CHUNK, len(ids) - 1))
            logits = {name: model.head.logits(states[name][row, chunk]) for name, model in recorded.items()}
            logits["engine"] = torch.from_numpy(engine[chunk]).to(device)
            logp = {name: values.log_softmax(-1) for name, values in logits.items()}
            top = {name: values.max(-1).indices for name, values in logits.items()}
            chances = {name: logp[name].exp() for name in recorded}
            for pair, (truth, other) in pairs.items():
                kl[pair].append((logp[truth] - logp[other]).mul_(chances[truth]).sum(-1))
                agree[pair].append(top[truth] == top[other])
            targets = torch.tensor(ids[1:][chunk], device=device)[:, None]
            for name, values in surprise.items():
                values.append(-logp[name].gather(1, targets)[:, 0])

    def joined(parts: dict[str, list[torch.Tensor]]) -> dict[str, np.ndarray]:
        # Rounding can take a KL that is zero a little below it.
        return {key: torch.cat(values).cpu().double().clamp(min=0).numpy() for key, values in parts.items()}

    return Scores(joined(kl), joined(agree), joined(surprise))


def kl_quantiles(scores: Scores) -> list[dict[str, Any]]:
    """Rows for a plot of each pair's distribution."""
    percentiles = [*range(0, 100, 2), 99, 100]
    return [
        {"comparison": pair, "percentile": percentile, "kl": float(f"{value:.4g}")}
        for pair, kl in scores.kl.items()
        for percentile, value in zip(percentiles, np.percentile(kl, percentiles), strict=True)
    ]
