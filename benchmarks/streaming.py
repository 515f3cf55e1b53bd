"""Attention sinks: perplexity over a long text, and a long conversation beside eager transformers.

    python benchmarks/streaming.py perplexity TEXT --plot docs/sinks.svg
    python benchmarks/streaming.py conversation TURNS.jsonl

Run it in a project after `dvc repro`: it uses artifacts/engine and artifacts/model.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import psutil

from pipeline.console import quiet_libraries
from pipeline.engines.opening import open_engine
from pipeline.manifest import read_manifest
from pipeline.runtime.conversation import Conversation, SinkCache, Window
from pipeline.runtime.decoding import log_softmax
from pipeline.runtime.runner import BASE, Runner, Sampling
from pipeline.runtime.stepping import Stepper, SteppingRunner
from pipeline.text.prompts import read_turns
from pipeline.text.reading import read_text
from pipeline.text.tokenizer import Tokenizer

SINKS = 4


def nll(logits: np.ndarray, targets: Sequence[int]) -> np.ndarray:
    return -log_softmax(logits)[np.arange(len(targets)), targets]


def evicting(runner: SteppingRunner, ids: list[int], cache: int, sinks: int) -> np.ndarray:
    stream = SinkCache(runner.stepper, Window(cache, sinks))
    step = cache // 8
    starts = range(0, len(ids) - 1, step)
    return np.concatenate([nll(stream.extend_scoring(ids[i : i + step]), ids[i + 1 : i + step + 1]) for i in starts])


def recomputing(runner: SteppingRunner, ids: list[int], cache: int) -> np.ndarray:
    """A fresh pass over the latest tokens for each step, which is as good as a window of this size can be."""
    step = cache // 8
    parts = []
    for end in range(step, len(ids), step):
        runner.stepper.start(1)
        if earlier := ids[max(0, end - cache) : end - step]:
            runner.stepper.extend([earlier])
        logits = runner.stepper.extend_scoring(ids[end - step : end])
        parts.append(nll(logits, ids[end - step + 1 : end + 1]))
    return np.concatenate(parts)


def plot(curves: dict[str, np.ndarray], block: int, path: Path) -> None:
    powers = {name: losses.reshape(-1, block).mean(1) / np.log(10) for name, losses in curves.items()}
    top = int(np.ceil(np.max(list(powers.values()))))
    count = len(powers["no sinks"])
    xs = np.linspace(70, 650, count).round()

    def height(power: float) -> int:
        return round(280 - 240 * (power - 1) / max(top - 1, 1))

    def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "black") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    parts = ['<rect width="680" height="320" fill="white"/>', text(40, 18, "perplexity"), text(365, 316, "tokens read")]
    for power in range(1, top + 1):
        parts += [
            f'<path d="M70 {height(power)}H660" stroke="#ddd"/>',
            text(62, height(power), f"{10**power:,}", "end"),
        ]
    parts += [text(xs[index], 300, f"{(index + 1) * block:,}") for index in range(3, count, 4)]
    for slot, ((name, values), colour) in enumerate(zip(powers.items(), ("#555", "#0072b2", "#d55e00"), strict=True)):
        points = " ".join(f"{x},{height(value)}" for x, value in zip(xs, values, strict=True))
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(text(230 + 150 * slot, 18, name, colour=colour))
    opening = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 680 320" font-family="sans-serif" font-size="13">'
    path.write_text("\n".join([opening, *parts, "</svg>\n"]))


def perplexity(arguments: argparse.Namespace) -> None:
    cache = arguments.cache
    ids = Tokenizer.read(arguments.engine).encode(read_text(arguments.file, 64))[: arguments.windows * cache + 1]
    if len(ids) <= arguments.windows * cache:
        raise SystemExit(f"{arguments.file} has only {len(ids)} tokens.")
    with open_engine(arguments.engine) as runner:
        assert isinstance(runner, SteppingRunner)
        curves = {
            "recomputed window": recomputing(runner, ids, cache),
            f"{SINKS} sinks": evicting(runner, ids, cache, SINKS),
            "no sinks": evicting(runner, ids, cache, 0),
        }
    for name, losses in curves.items():
        print(f"{name:<18} perplexity {np.exp(losses[cache:].mean()):.1f} after the cache has filled")
    if arguments.plot:
        plot(curves, cache, arguments.plot)


class EagerStepper(Stepper):
    """The same policy on transformers: its own cache, cut and rotated in place. For one row of a Llama-like model."""

    eviction_obstacle = None

    def __init__(self, folder: Path) -> None:
        from pipeline.models.loading import load_model

        self.model = load_model(folder, "float32")

    def start(self, rows: int, adapter: int = BASE, table: np.ndarray | None = None) -> None:
        self.cache = None

    def extend(self, tokens: Sequence[Sequence[int]]) -> np.ndarray:
        import torch

        with torch.inference_mode():
            output = self.model(torch.tensor(tokens), past_key_values=self.cache, use_cache=True, logits_to_keep=1)
        self.cache = output.past_key_values
        return output.logits[:, -1].numpy()

    def evict(self, keep: int, drop: int) -> None:
        import torch

        angles = (-drop * self.model.model.rotary_emb.inv_freq).repeat(2)
        for layer in self.cache.layers:
            moved = layer.keys[:, :, keep + drop :]
            first, second = moved.chunk(2, -1)
            moved = moved * angles.cos() + torch.cat((-second, first), -1) * angles.sin()
            layer.keys = torch.cat((layer.keys[:, :, :keep], moved), 2)
            layer.values = torch.cat((layer.values[:, :, :keep], layer.values[:, :, keep + drop :]), 2)

    def extend_scoring(self, tokens: Sequence[int]) -> np.ndarray:
        raise NotImplementedError("A conversation scores nothing.")

    def finish_scoring(self, tokens: Sequence[Sequence[int]]) -> np.ndarray:
        raise NotImplementedError("A conversation scores nothing.")

    def reorder(self, parents: Sequence[int]) -> None:
        raise NotImplementedError("A conversation has one row.")


def talk(name: str, runner: Runner, turns: list[str], arguments: argparse.Namespace) -> float:
    sampling = Sampling(max_new_tokens=arguments.new_tokens)
    conversation = Conversation(runner, Tokenizer.read(arguments.engine), sampling, cache=arguments.cache, sinks=SINKS)
    rows = []
    for text in turns:
        turn = conversation.say(text)
        rows.append((len(turn.answer), turn.seconds, psutil.Process().memory_info().rss / 1e6, len(turn.prompt)))
    table = np.array(rows)
    for quarter, part in enumerate(np.array_split(table, 4), 1):
        rate = part[:, 0].sum() / part[:, 1].sum()
        memory = part[:, 2].max()
        prompts = part[:, 3].sum()
        print(f"{name}, quarter {quarter}: {rate:.1f} tokens/s, {memory:.0f} MB, {prompts:.0f} prompt tokens")
    overall = table[:, 0].sum() / table[:, 1].sum()
    print(f"{name}: {len(turns)} turns, {table[:, 0].sum():.0f} new tokens, {overall:.1f} tokens/s", flush=True)
    return overall


def conversation(arguments: argparse.Namespace) -> None:
    turns = read_turns(arguments.file)
    with open_engine(arguments.engine) as runner:
        ours = talk("engine", runner, turns, arguments)
    eager = SteppingRunner(EagerStepper(arguments.model), read_manifest(arguments.engine))
    print(f"ratio: {ours / talk('transformers', eager, turns, arguments):.2f}")


if __name__ == "__main__":
    quiet_libraries()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["perplexity", "conversation"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--engine", type=Path, default=Path("artifacts/engine"))
    parser.add_argument("--model", type=Path, default=Path("artifacts/model"))
    parser.add_argument("--cache", type=int, default=256, help="a multiple of 8")
    parser.add_argument("--windows", type=int, default=24, help="the length of the text, in caches")
    parser.add_argument("--new-tokens", type=int, default=32, help="for each turn")
    parser.add_argument("--plot", type=Path)
    given = parser.parse_args()
    {"perplexity": perplexity, "conversation": conversation}[given.measure](given)
