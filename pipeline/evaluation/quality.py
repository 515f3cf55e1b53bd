"""Everything in `quality.json`, and the rows of its plots.

The original, the simulation and the engine are opened one after another, so that no two share the memory.
"""

import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.checkpoints.reader import Checkpoint
from pipeline.checkpoints.requantized import Requantized
from pipeline.checkpoints.simulation import LayeredSimulation
from pipeline.console import log, track, working
from pipeline.errors import EnginesmithError, NoLogitsError
from pipeline.evaluation import generation, stretches, weights
from pipeline.evaluation.answers import check_answers
from pipeline.evaluation.beams import check_beams
from pipeline.evaluation.effects import check_effect
from pipeline.evaluation.fidelity import Recorded, kl_quantiles, score
from pipeline.evaluation.findings import Result, faults
from pipeline.evaluation.merging import check_merges
from pipeline.evaluation.other_ways import Answers, check_other_way
from pipeline.evaluation.recording import Head, final_states, padded, unpadded
from pipeline.evaluation.reference import WINDOWS, compare_goldens, read_assistant_mask, record_windows
from pipeline.evaluation.sensitivity import layer_losses
from pipeline.goldens.arrays import Batch
from pipeline.memory import release_memory
from pipeline.models.layered import Layered
from pipeline.models.passage import Rows
from pipeline.results import Finding, NotRun, Positions, Quality
from pipeline.runtime.runner import BASE, Prompt, Runner
from pipeline.text.tokenizer import Tokenizer

_OWN_LAYOUT = "this engine's checkpoint has a layout of its own, which cannot be read back"
_WRONG_CONFIG = "the checkpoint's config is wrong, so a simulation of it would say nothing of the engine"
PROBES: dict[str, Callable[[generation.Bench], Iterable[Result]]] = {
    "generation.decode": generation.check_decoding,
    "generation.batch": generation.check_batches,
    "generation.endings": generation.check_endings,
    "generation.sampling": generation.check_sampling,
    "generation.beams": check_beams,
    "generation.state": generation.check_state,  # last, so that all the others have left their traces
}


@dataclass(frozen=True, kw_only=True)
class Fidelity:
    """What the engine is compared with."""

    reference: Path
    # By type, device, the adapters to merge into it and those to attach.
    load_original: Callable[[str, str, Sequence[Path], Sequence[Path]], Layered]
    merged_adapters: Sequence[Path] = ()
    checkpoint: Checkpoint | None  # None: it cannot be read
    requantized: Requantized | None = None  # for an engine that rounds for itself
    adapters: Sequence[Path] = ()  # for run time
    far_length: int = 0
    dtype: str = "float32"
    device: str = "cpu"
    scratch: Path


@dataclass
class Measurements:
    figures: Quality = field(default_factory=Quality)  # without the results of the checks
    results: list[Result] = field(default_factory=list)
    end_ids: tuple[int, ...] = ()  # as the open engine has them
    kl_plot: list[dict[str, Any]] = field(default_factory=list)
    layer_plot: list[dict[str, Any]] = field(default_factory=list)

    def note(self, **figures: Any) -> None:
        self.figures = replace(self.figures, **figures)

    def quality(self) -> Quality:
        return replace(
            self.figures,
            findings=tuple(result for result in self.results if isinstance(result, Finding)),
            not_run=tuple(result for result in self.results if isinstance(result, NotRun)),
        )


def measure_quality(
    open_runner: Callable[[], Runner],
    tokenizer: Tokenizer,
    goldens: list[Batch],
    fidelity: Fidelity | None,
    other_ways: Mapping[str, Callable[[], Runner]] | None = None,
) -> Measurements:
    """Without `fidelity` the engine is held to itself alone. `other_ways` open the same files; see `Engine`."""
    measured = Measurements()
    comparison = _Comparison(fidelity, tokenizer, goldens, measured) if fidelity else None
    if comparison:
        comparison.record()
    probes = dict(PROBES)
    for name, open_other in (other_ways or {}).items():
        with working(f"Running the engine the {name} way"), open_other() as other:
            answers = Answers.of(_bench(other, tokenizer))
        probes = {f"generation.{name}": partial(check_other_way, name, answers)} | probes
        release_memory()
    with open_runner() as runner:
        measured.end_ids = runner.end_ids
        bench = _bench(runner, tokenizer)
        measured.results += _guarded("generation.state", partial(generation.note_fresh_state, bench))
        if comparison:
            with working("Scoring the engine"):
                comparison.score(runner)
            release_memory()
        log.info("Checking generation")
        probes = {"goldens.tokens": lambda bench: check_answers(bench, goldens)} | probes
        for name in track(list(probes), "Generation", "checks"):
            measured.results += _guarded(name, partial(probes[name], bench))
    return measured


def _bench(runner: Runner, tokenizer: Tokenizer) -> generation.Bench:
    ids = tokenizer.encode(generation.TEXT, special_tokens=False)
    return generation.Bench(runner, tokenizer.prefix, [token % runner.vocab_size for token in ids])


def _guarded(name: str, check: Callable[[], Iterable[Result]]) -> Iterator[Result]:
    """An engine that breaks on a valid request, or refuses it, has failed that check. The others are still of use."""
    try:
        yield from check()
    except NoLogitsError as error:
        yield NotRun(name=name, reason=error.problem)
    except (MemoryError, OSError):
        raise
    except Exception as error:
        traceback.print_exc()
        problem = error.problem if isinstance(error, EnginesmithError) else repr(error)
        yield faults(name, [f"a valid request ended in an error: {problem}"], "")


class _Comparison:
    def __init__(self, fidelity: Fidelity, tokenizer: Tokenizer, goldens: list[Batch], measured: Measurements) -> None:
        self.given = fidelity
        self.goldens = goldens
        self.measured = measured
        self.windows = np.load(fidelity.reference / WINDOWS)
        self.far = stretches.far_window(self.windows, tokenizer.prefix, fidelity.far_length)
        self.uids = range(BASE, len(fidelity.adapters))
        self.texts = _golden_texts(goldens)
        self.far_models: list[str] = []
        self.simulated = False

    def record(self) -> None:
        given = self.given
        # A reader keeps its last pages mapped. This one is gone before the engine opens.
        checkpoint = Checkpoint(given.checkpoint.folder) if given.checkpoint else None
        given.scratch.mkdir(parents=True, exist_ok=True)
        if given.merged_adapters:
            with working("Checking the merged adapters"):
                load = partial(given.load_original, given.dtype, given.device)
                ids = self.windows[0].tolist()
                self.measured.results.append(check_merges(load, given.merged_adapters, ids, given.dtype))
            release_memory()
        if checkpoint is None:
            self.measured.results += [NotRun(name=name, reason=_OWN_LAYOUT) for name in ("weights", "engine")]
        else:
            log.info("Checking the weights")
            self.simulated = self._check_weights(checkpoint)
            release_memory()
            if self.simulated:
                log.info("Simulating the checkpoint")
                self._record_simulation(given.requantized.weights if given.requantized else checkpoint)
                release_memory()
            else:
                self.measured.results.append(NotRun(name="engine", reason=_WRONG_CONFIG))
        # With sound weights and the same config, only rounded activations can cost more far out than near.
        rounds_activations = checkpoint and checkpoint.info.recipe.rounds_activations
        if self.far and (rounds_activations or not self.simulated):
            log.info("Reading %d tokens with the original model", len(self.far))
            self._record_original()
            release_memory()

    def _check_weights(self, checkpoint: Checkpoint) -> bool:
        """Returns whether its config is the original's."""
        merged = self.given.merged_adapters
        original = self.given.load_original("float32" if merged else "auto", "cpu", merged, ())
        config = weights.check_config(checkpoint, original.model)
        self.measured.results.append(config)
        self.measured.results.append(weights.check_checkpoint(checkpoint, original))
        if self.given.requantized:
            own = self.given.requantized
            self.measured.results.append(weights.check_requantized(own.weights, checkpoint, own.allowances))
            self.measured.results.append(weights.check_own_type(own))
        return not config.value

    def _record_simulation(self, checkpoint: Checkpoint) -> None:
        given = self.given
        model = LayeredSimulation(checkpoint, given.dtype, given.device)
        with working("Estimating each layer's share of the loss"):
            self.measured.layer_plot = layer_losses(model, self.windows[0].tolist())
        if given.adapters:
            del model
            release_memory()
            model = LayeredSimulation(checkpoint, given.dtype, given.device, given.adapters)
        texts = padded(self.texts)
        states = record_windows(model, self.windows, given.scratch, "Simulation", [*texts, *self._far_rows()])
        with (given.scratch / "texts").open("wb") as file:
            file.writelines(one.tobytes() for one in unpadded(self.texts, islice(states, len(texts))))
        self._keep_far(states, "simulated")

    def _record_original(self) -> None:
        given = self.given
        original = given.load_original(given.dtype, given.device, given.merged_adapters, given.adapters)
        self._keep_far(final_states(original, self._far_rows(), given.scratch, "Reference"), "original")

    def _far_rows(self) -> list[Rows]:
        return [Rows(np.array([self.far]), uid) for uid in self.uids if self.far]

    def _keep_far(self, states: Iterator[np.ndarray], name: str) -> None:
        for rows, one in zip(self._far_rows(), states, strict=True):
            np.save(self._far_file(name, rows.adapter), one[0])
        self.far_models.append(name)

    def _far_file(self, name: str, uid: int) -> Path:
        return self.given.scratch / f"far-{name}-{uid}.npy"

    def score(self, runner: Runner) -> None:
        given = self.given
        measured = self.measured
        folders = {"original": given.reference} | ({"simulated": given.scratch} if self.simulated else {})
        recorded = {name: Recorded(folder, Head(folder, given.device)) for name, folder in folders.items()}
        heads = {name: model.head for name, model in recorded.items()}
        assistant = read_assistant_mask(given.reference)
        for uid in self.uids:
            label = "" if uid == BASE else f"adapters.{uid}."
            scores = score(runner, uid, self.windows, recorded)
            loss = scores.loss(assistant)
            if uid == BASE:
                measured.note(**vars(loss), tokens=len(scores.kl["total"]))
            else:
                measured.note(adapters=(measured.figures.adapters or {}) | {str(uid): loss})
                peft = recorded.get("simulated", recorded["original"])
                ids = self.windows[0].tolist()
                measured.results.append(check_effect(runner, uid, ids, peft, same_weights="simulated" in recorded))
            if uid <= 0:  # users of an engine with adapters get the first one's figures first
                measured.kl_plot = kl_quantiles(scores)
            if "simulated" in recorded:
                measured.results += stretches.check_windows(scores, self.windows.shape[1], label)
        measured.note(goldens=compare_goldens(given.reference, self.goldens, heads["original"]))
        if "simulated" in heads:
            measured.results += _guarded("goldens.logits", partial(self._score_texts, runner, heads["simulated"]))
        measured.results += _guarded("far", partial(self._score_far, runner, heads))

    def _score_texts(self, runner: Runner, head: Head) -> Iterator[Result]:
        states = np.memmap(self.given.scratch / "texts", np.float32, "r").reshape(-1, head.hidden)
        yield stretches.check_texts(runner, self.texts, states, head)

    def _score_far(self, runner: Runner, heads: dict[str, Head]) -> Iterator[Result]:
        ids = self.far[: runner.longest_text]
        positions = Positions(checked=self.windows.shape[1], built=runner.limits.max_seq_len - 1)
        self.measured.note(positions=positions)
        if len(ids) < 2:
            return
        log.info("Scoring a window of %d tokens", len(ids))
        for uid in self.uids:
            label = "" if uid == BASE else f"adapters.{uid}."
            states = {name: np.load(self._far_file(name, uid), mmap_mode="r") for name in self.far_models}
            yield from stretches.check_far(runner, Prompt(ids, uid), states, heads, label)
        states = np.load(self._far_file(self.far_models[0], BASE), mmap_mode="r")
        yield from stretches.check_longest_prompt(runner, ids, states, heads.get("simulated"))
        self.measured.note(positions=replace(positions, checked=max(len(ids), positions.checked)))


def _golden_texts(goldens: list[Batch]) -> list[Prompt]:
    """Each golden prompt once for each adapter, with its first answer, in the order of the adapters."""
    texts: dict[tuple[int, tuple[int, ...]], Prompt] = {}
    for batch in sorted(goldens, key=lambda batch: batch.adapter):
        for ids, beams in zip(batch.case.prompts, batch.case.answers, strict=True):
            texts.setdefault((batch.adapter, tuple(ids)), Prompt(ids + beams[0][:-1], batch.adapter))
    return [text for text in texts.values() if len(text.ids) > 1]
