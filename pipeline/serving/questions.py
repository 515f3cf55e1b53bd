"""The goldens as questions that the OpenAI API can ask."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.goldens.expectations import Expectations
from pipeline.goldens.replay import Outcome
from pipeline.runtime.runner import Prompt, Runner, Sampling
from pipeline.text.chats import Chat
from pipeline.text.tokenizer import Tokenizer
from pipeline.text.tokenizing import wants_chat

# Model-written. Golden answers are often cut off at their limit, and then show nothing of the end token.
_SHORT_QUESTIONS = ("Say hello.", "What is 2 + 2?", "Answer with one word: is ice cold?")
_SHORT_ANSWER = 48


@dataclass(frozen=True, kw_only=True)
class Golden:
    name: str
    adapter: int
    shown: str  # the prompt, for people
    prompt: Chat | str | list[int]
    ids: list[int]
    answer: list[int]
    max_tokens: int

    def outcome(self, actual: list[int]) -> Outcome:
        return Outcome(name=self.name, status="equal", prompt=self.shown, expected=self.answer, actual=actual)


def greedy_goldens(expectations: Expectations, tokenizer: Tokenizer) -> list[Golden]:
    """Each prompt once for each adapter. The API has no beams, and no server draws our random numbers."""
    found: dict[tuple[int, tuple[int, ...]], Golden] = {}
    for expected in expectations.cases:
        sampling = expected.sampling
        if not sampling.greedy or sampling.num_beams > 1 or sampling.repetition_penalty != 1:
            continue
        for row, ids in enumerate(expected.case.prompts):
            golden = Golden(
                name=f"{expected.name} row {row}",
                adapter=expected.adapter,
                shown=expected.texts[row] if expected.texts else tokenizer.decode(ids),
                prompt=_as_given(expected.inputs[row] if expected.inputs else {}, ids, tokenizer),
                ids=ids,
                answer=expected.case.answers[row][0],
                max_tokens=sampling.max_new_tokens,
            )
            found.setdefault((expected.adapter, tuple(ids)), golden)
    return list(found.values())


def ending_goldens(runner: Runner, tokenizer: Tokenizer, goldens: Sequence[Golden]) -> Iterator[Golden]:
    """For each adapter none of whose golden answers ends, an answer of the engine's that does, if there is one."""
    ending = {golden.adapter for golden in goldens if golden.answer[-1] in runner.end_ids}
    for adapter in dict.fromkeys(golden.adapter for golden in goldens if golden.adapter not in ending):
        for question in _SHORT_QUESTIONS if tokenizer.chat_template else ():
            chat = Chat.asking(question)
            ids = tokenizer.encode_chat(chat.messages)
            if len(ids) + _SHORT_ANSWER > runner.limits.max_input_len:
                continue
            (answer,) = runner.generate([Prompt(ids, adapter)], Sampling(max_new_tokens=_SHORT_ANSWER))[0].beams
            if answer[-1] in runner.end_ids:
                yield Golden(
                    name=f"the end token, under uid {adapter}" if runner.adapters else "the end token",
                    adapter=adapter,
                    shown=question,
                    prompt=chat,
                    ids=ids,
                    answer=answer,
                    max_tokens=_SHORT_ANSWER + 16,
                )
                break


def _as_given(given: Mapping[str, Any], ids: list[int], tokenizer: Tokenizer) -> Chat | str | list[int]:
    """So that the server's own template and tokenizer are put to the test. `given` is one of `Batch.inputs`."""
    if "messages" in given:
        return Chat(**given)
    if "text" not in given or (given.get("or_decoded") and tokenizer.decode(ids) == given["text"]):
        return ids
    text = given["text"]
    return Chat.asking(text) if wants_chat(given["chat_template"], tokenizer) else text
