"""What a small engine must do, judged by transformers and PEFT. A check returns what it measured, or raises.

A GPU rounds otherwise than a CPU, and two tokens that nearly tie may change places. So no check asks for the original's
tokens: it asks how much worse than the best token the original finds each one that the engine chose.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.engines.tensorrt_llm.client import Worker
from pipeline.errors import ArtifactError
from pipeline.files import read_json, write_json
from pipeline.manifest import read_manifest
from pipeline.runtime.decoding import log_softmax
from pipeline.runtime.runner import BASE, Prompt, Runner, Sampling
from pipeline.text.tokenizer import Message
from pipeline.trtllm_setup import chat_script, samples

_TEXT = Prompt(samples.token_rows([64], seed=1)[0])
_PROMPTS = [Prompt(row) for row in samples.token_rows([5, 17, 1, 40], seed=2)]
_GREEDY = Sampling(max_new_tokens=8, ignore_end=True)
_ADAPTER_MISS = 0.2  # the share of an adapter's effect, as a KL, that rounding may account for


@dataclass(frozen=True, kw_only=True)
class Judge:
    original: Runner
    adapters: tuple[str, ...]  # the modules of each, in uid order
    max_kl: float
    max_gap: float  # in nats, between the best token and a chosen one

    def log_probs(self, prompt: Prompt, answer: Sequence[int]) -> np.ndarray:
        """[len(answer), vocab]: the original's, at each step of an answer."""
        text = replace(prompt, ids=[*prompt.ids, *answer[:-1]])
        return log_softmax(self.original.score(text)[-len(answer) :])

    def greedy(self, prompts: Sequence[Prompt], answers: Sequence[Sequence[int]]) -> str:
        gaps = []
        for prompt, answer in zip(prompts, answers, strict=True):
            _require(len(answer) > 0, "An answer is empty.")
            steps = self.log_probs(prompt, answer)
            gaps += [step.max() - step[token] for step, token in zip(steps, answer, strict=True)]
        return _at_most("The worst token's gap to the best", max(gaps), self.max_gap)


def check_logits(runner: Runner, judge: Judge) -> str:
    return _at_most("KL", _kl(judge.original.score(_TEXT), runner.score(_TEXT)), judge.max_kl)


def check_adapters(runner: Runner, judge: Judge) -> str:
    """Each adapter has other modules, so a failure names those that were dropped."""
    base = judge.original.score(_TEXT)
    findings = []
    for uid, modules in enumerate(judge.adapters):
        text = replace(_TEXT, adapter=uid)
        expected = judge.original.score(text)
        miss = _kl(expected, runner.score(text)) / _kl(expected, base)
        findings.append(_at_most(f"The missed share of the adapter on {modules}", miss, _ADAPTER_MISS))
    return " ".join(findings)


def check_batches(runner: Runner, judge: Judge) -> str:
    """Prompts of unequal lengths, each under another adapter, both whole and streamed."""
    prompts = [
        replace(prompt, adapter=uid) for prompt, uid in zip(_PROMPTS, range(BASE, runner.adapters), strict=False)
    ]
    streamed: dict[int, list[int]] = {}
    answers = [completion.beams[0] for completion in runner.generate(prompts, _GREEDY, streamed.__setitem__)]
    _require(streamed == dict(enumerate(answers)), "The streamed tokens are not the answer's.")
    kept = runner.generate(prompts, replace(_GREEDY, keep_logits=True))
    for completion in kept:
        assert completion.logits is not None
        chosen = completion.logits[range(len(completion.logits)), completion.beams[0]]
        _require(bool((chosen == completion.logits.max(-1)).all()), "The logits are not those of the answer's steps.")
    return judge.greedy(prompts * 2, answers + [completion.beams[0] for completion in kept])


def check_beams(runner: Runner, judge: Judge) -> str:
    """Over two steps, the best of two beams is at least as likely as the greedy answer."""
    prompts = [_PROMPTS[0], replace(_PROMPTS[1], adapter=0 if runner.adapter_beams else BASE)]
    short = replace(_GREEDY, max_new_tokens=2)
    gaps = []
    for prompt, completion in zip(prompts, runner.generate(prompts, replace(short, num_beams=2)), strict=True):
        _require(len(set(map(tuple, completion.beams))) == 2, f"Two beams were asked for, not {completion.beams}.")
        greedy = judge.original.generate([prompt], short)[0].beams[0]
        wanted, found = (judge.log_probs(prompt, one)[range(2), one].sum() for one in (greedy, completion.beams[0]))
        gaps.append(max(wanted - found, 0))
    return _at_most("The best beam's gap to the greedy answer", max(gaps), judge.max_gap)


def check_words(runner: Runner, judge: Judge) -> str:
    """Stop words and bad words of two tokens, and seeds."""

    def answer(**changes: Any) -> list[int]:
        return runner.generate(_PROMPTS[1:2], replace(_GREEDY, **changes))[0].beams[0]

    plain = answer()
    word = tuple(plain[:2])
    _require(answer(stop_words=(word,)) == plain[:2], "A stop word did not end the answer.")
    _require(answer(bad_words=(word,))[:2] != plain[:2], "A bad word was generated.")
    first, again, other = (answer(top_k=40, temperature=2.0, seed=seed) for seed in (1, 1, 2))
    _require(first == again != other, "Sampled tokens do not follow the seed.")
    return "Stop words, bad words and seeds are obeyed."


@dataclass(frozen=True, kw_only=True)
class Chats:
    """`closing` is answered at once by `end`, an end token that the tokenizer does not know as one, like Phi-3's."""

    open: list[Message]
    closing: list[Message]
    end: int


def choose_chats(original: Runner) -> Chats:
    tokenizer = samples.make_tokenizer()
    chats = [[{"role": "user", "content": tokenizer.decode(row)}] for row in samples.token_rows([6] * 24, seed=3)]
    logits = np.stack([original.score(Prompt(tokenizer.encode_chat(chat)))[-1] for chat in chats])
    ranked = np.sort(logits)
    surest = int((ranked[:, -1] - ranked[:, -2]).argmax())
    end = int(logits[surest].argmax())
    return Chats(open=chats[int(logits[:, end].argmin())], closing=chats[surest], end=end)


def check_server(folder: Path, command: Sequence[str], judge: Judge, chats: Chats) -> str:
    """Starts the `trtllm-serve` line that `export` prints, and asks its chat route."""
    details = read_manifest(folder).details
    tokenizer = samples.make_tokenizer()
    greedy = {"model": details["backend"], "max_tokens": _GREEDY.max_new_tokens, "temperature": 0}
    adapter = {"lora_name": "0", "lora_int_id": 0, "lora_path": f"{details['backend']}/lora/0"}
    requests = [
        greedy | {"messages": chats.open},
        greedy | {"messages": chats.open, "lora_request": adapter},
        greedy | {"messages": chats.closing},
    ]
    with Worker(command) as worker:
        job = worker.folder / "chat.json"
        write_json(job, {"serve": details["serve"], "requests": requests})
        worker.start("program", {"command": ["python", chat_script.__file__, str(job)], "folder": str(folder)})
        replies = read_json(job)
    for reply in replies:
        _require(reply["status"] == 200, f"The chat route answered {reply['status']}: {reply['text'][:500]}")
    choices = [json.loads(reply["text"])["choices"][0] for reply in replies]
    base, adapted, closed = (tokenizer.encode(choice["message"]["content"] or "") for choice in choices)
    _require(choices[-1]["finish_reason"] == "stop" and len(closed) <= 1, "The server ran past an end token.")
    ids = tokenizer.encode_chat(chats.open)
    return judge.greedy([Prompt(ids), Prompt(ids, 0)], [base, adapted])


def check_bench(folder: Path, command: Sequence[str]) -> str:
    line = next(line for line in read_manifest(folder).details["commands"] if line[0] == "trtllm-bench")
    with Worker(command) as worker:
        worker.start("program", {"command": line, "folder": str(folder)})
    return "The line that `export` prints ran."


def _kl(expected: np.ndarray, actual: np.ndarray) -> float:
    p, q = log_softmax(expected.astype(np.float64)), log_softmax(actual.astype(np.float64))
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def _at_most(what: str, value: float, limit: float) -> str:
    finding = f"{what} is {value:.2g}; the limit is {limit:g}."
    _require(value <= limit, finding)
    return finding


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ArtifactError(problem)
