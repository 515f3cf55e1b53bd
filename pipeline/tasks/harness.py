"""Runs tasks of lm-evaluation-harness, and takes one score for each sample from its log."""

import random
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from pipeline.errors import EnginesmithError, InputError, UnsupportedError
from pipeline.specs import TaskSource, TaskSuite
from pipeline.tasks.answers import Answer, Answers, drawn
from pipeline.tasks.candidate import Candidate
from pipeline.tasks.harness_model import HarnessModel
from pipeline.tasks.harness_yaml import DATA, YAML_FILE

_SEED = 1234  # the harness's own, for few-shot examples and NumPy
_LENGTH_KEYS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")


def answer_harness(source: TaskSource, folder: Path, suite: TaskSuite, candidate: Candidate) -> Answers:
    """`folder` has the copy of the source. A group gives an entry for each of its tasks."""
    random.seed(0)
    np.random.seed(_SEED)
    answers = {}
    with tempfile.TemporaryDirectory() as cache, _explained(source):
        tasks = _load(source, folder, cache)
        metrics = {name: _metric(name, task) for name, task in tasks.items()}
        for name, task in tasks.items():
            _prepare(task, suite.max_new_tokens)
            samples = {name: drawn(len(task.eval_docs), suite.limit)} if suite.limit else None
            results = evaluate(
                HarnessModel(candidate, name), {"tasks": {name: task}}, samples=samples, bootstrap_iters=0
            )
            logged = results["samples"][name]
            first_filter = (sample for sample in logged if sample["filter"] == logged[0]["filter"])
            answers[name] = [_answer(name, task, sample, metrics[name]) for sample in first_filter]
    return answers


@contextmanager
def _explained(source: TaskSource) -> Iterator[None]:
    """A task is the user's templates, data and code, and a mistake in them can raise anything."""
    try:
        yield
    except EnginesmithError:
        raise
    except Exception as error:
        traceback.print_exc()
        raise InputError(
            f"lm-evaluation-harness failed on {source.name}: {type(error).__name__}: {error}",
            "Check the task, and that its data can be reached. The stage's file in artifacts/logs/ has the traceback.",
        ) from error


def _load(source: TaskSource, folder: Path, cache: str) -> dict[str, Any]:
    if source.kind == "name":
        return TaskManager().load([source.name])["tasks"]
    config = _placed(load_yaml(folder / YAML_FILE), folder.resolve(), cache)
    return TaskManager(include_defaults="group" in config).load([config])["tasks"]


def _placed(node: Any, folder: Path, cache: str) -> Any:
    """With the paths of its data made absolute. `datasets` would know those files again by their mtime alone."""
    if isinstance(node, str) and node.startswith(DATA):
        return str(folder / node)
    if isinstance(node, list):
        return [_placed(item, folder, cache) for item in node]
    if not isinstance(node, dict):
        return node
    placed = {key: _placed(value, folder, cache) for key, value in node.items()}
    if "dataset_path" in node and placed != node:
        placed["dataset_kwargs"] = (placed.get("dataset_kwargs") or {}) | {"cache_dir": cache}
    return placed


def _metric(name: str, task: Any) -> str:
    """The first that is a mean over the samples, and better when higher."""
    if getattr(task, "UNSAFE_CODE", False):
        raise UnsupportedError(f"{name} runs the code that a model writes.", "Run it with `enginesmith lm-eval`.")
    for metric, aggregate in task.aggregation().items():
        if getattr(aggregate, "__name__", "") == "mean" and task.higher_is_better().get(metric) is not False:
            return metric
    raise UnsupportedError(
        f"{name} has no score for each sample, such as `acc` or `exact_match`, to compare in pairs.",
        "Run it with `enginesmith lm-eval`.",
    )


def _prepare(task: Any, max_new_tokens: int | None) -> None:
    task.set_fewshot_seed(seed=_SEED)
    if task.get_config("output_type") != "generate_until":
        return
    settings = task.get_config("generation_kwargs") | {"do_sample": False, "temperature": 0.0}
    if max_new_tokens:
        settings = {key: value for key, value in settings.items() if key not in _LENGTH_KEYS}
        settings["max_gen_toks"] = max_new_tokens
    task.set_config("generation_kwargs", settings)


def _answer(name: str, task: Any, sample: dict[str, Any], metric: str) -> Answer:
    score = float(sample[metric])
    if not 0 <= score <= 1:
        raise UnsupportedError(f"{name}: {metric} is {score:g}, which is no share of 1.", "List another metric first.")
    expected = sample["target"]
    text = sample["resps"][0][0]
    if task.OUTPUT_TYPE == "multiple_choice":
        choices = task.doc_to_choice(sample["doc"])
        totals = np.array([total for total, _ in sample["filtered_resps"][: len(choices)]])
        lengths = [len(choice) for choice in choices] if metric == "acc_norm" else 1
        text = choices[np.argmax(totals / lengths)]
        if isinstance(expected, int) and not task.multiple_input and 0 <= expected < len(choices):
            expected = choices[expected]
    elif task.OUTPUT_TYPE == "loglikelihood":
        text = f"log-probability {text[0]:.3f}; {'its' if text[1] else 'not its'} greedy answer"
    return Answer(
        sample=f"sample {sample['doc_id']}",
        digest=sample["doc_hash"][:8] + sample["prompt_hash"][:8],
        prompt=str(task.doc_to_text(sample["doc"])),
        expected=str(expected),
        text=text,
        score=score,
    )
