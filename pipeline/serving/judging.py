"""Holds a server's answer to a golden: equal, a near-tie, or different, and then why."""

from dataclasses import dataclass, replace

from pipeline.errors import EnginesmithError
from pipeline.goldens.arrays import first_difference
from pipeline.goldens.choices import forced_logits, shortfall
from pipeline.goldens.replay import Outcome
from pipeline.runtime.runner import BASE, Prompt, Runner, Sampling
from pipeline.serving.client import Query, Reply, Server
from pipeline.serving.questions import Golden
from pipeline.text.chats import Chat
from pipeline.text.tokenizer import Tokenizer

_RUNS_ON = "a wrong end token: the server goes on where the golden ends"
_GREEDY = Sampling(max_new_tokens=1)
_BROKEN = "\ufffd"  # an answer that is cut off may end inside a character


@dataclass(frozen=True, kw_only=True)
class Judge:
    server: Server
    tokenizer: Tokenizer
    end_ids: tuple[int, ...]
    goldens: list[Golden]  # of every adapter
    runner: Runner | None  # the same engine here, if this machine can run it
    tolerance: float | None  # None demands equal texts
    penalised: bool  # the makers' defaults have a repetition penalty, which a server may apply unasked

    def judge(self, golden: Golden, query: Query, reply: Reply) -> Outcome:
        actual = self._tokens(golden, reply)
        outcome = golden.outcome(actual)
        if cause := self._other_prompt(golden, reply):
            return replace(outcome, status="different", position=first_difference(golden.answer, actual), cause=cause)
        if self._agrees(golden, reply):
            return outcome
        outcome = replace(outcome, status="different", position=first_difference(golden.answer, actual))
        if cause := self._beyond_ties(golden, reply):
            return replace(outcome, cause=cause)
        gap = (
            self._shortfall(golden, golden.adapter, actual)
            if self.runner
            else self._gap(golden, query, outcome.position)
        )
        if gap is not None and self.tolerance is not None and gap <= self.tolerance:
            return replace(outcome, status="near-tie", shortfall=gap)
        return replace(outcome, shortfall=gap, cause=self._cause(golden, query, reply, actual))

    def _text(self, answer: list[int]) -> str:
        return _trimmed(self.tokenizer.decode([token for token in answer if token not in self.end_ids]))

    def _ends(self, golden: Golden) -> bool:
        return golden.answer[-1] in self.end_ids

    def _agrees(self, golden: Golden, reply: Reply) -> bool:
        """An end token in the very last place may be reported as either kind of end."""
        ran_on = self._ends(golden) and reply.finish_reason == "length" and len(golden.answer) < golden.max_tokens
        return _trimmed(reply.text) == self._text(golden.answer) and not ran_on

    def _tokens(self, golden: Golden, reply: Reply) -> list[int]:
        """The API gives only text. As far as that is the golden's, the tokens are taken to be the golden's too."""
        if self._agrees(golden, reply):
            return golden.answer
        text = reply.text.lstrip().rstrip(_BROKEN)
        said = [token for token in golden.answer if token not in self.end_ids]
        starts = ((size, self.tokenizer.decode(said[:size]).lstrip()) for size in range(len(said), -1, -1))
        size, shared = next((size, start) for size, start in starts if text.startswith(start))
        rest = text[len(shared) :] if size else reply.text.rstrip(_BROKEN)
        # A token that prints as nothing may or may not be shared.
        sizes = (one for one in range(size + 1) if self.tokenizer.decode(said[:one]).lstrip() == shared)
        readings = [said[:one] + self.tokenizer.encode_within(rest) for one in sizes]
        # The server's next token may also begin with the last one that seems shared.
        readings.append(self.tokenizer.encode_within(reply.text.rstrip(_BROKEN)))
        if reply.finish_reason == "stop":
            readings = [[*tokens, end] for tokens in readings for end in self.end_ids]
        if self.runner is None:
            return readings[0]
        gaps = [self._shortfall(golden, golden.adapter, tokens) for tokens in readings]
        return min(zip(gaps, readings, strict=True), key=lambda pair: 1e9 if pair[0] is None else pair[0])[1]

    def _other_prompt(self, golden: Golden, reply: Reply) -> str | None:
        if reply.prompt_tokens in (None, 0, len(golden.ids)):
            return None
        counts = f"the server made {reply.prompt_tokens} tokens of the prompt, and the golden has {len(golden.ids)}"
        return f"another {'template' if isinstance(golden.prompt, Chat) else 'tokenizer'}: {counts}"

    def _beyond_ties(self, golden: Golden, reply: Reply) -> str | None:
        """A difference that the tokens' scores do not show."""
        text = _trimmed(reply.text)
        expected = self._text(golden.answer)
        if reply.finish_reason != "stop":
            if self._ends(golden) and text == expected:
                return _RUNS_ON
            counted = reply.prompt_tokens is not None
            if expected.startswith(text) or (counted and reply.new_tokens < golden.max_tokens):
                return f"a limit of the server's: it cut the answer off after {reply.new_tokens} tokens"
        # The server's own scores tell only of one token, and so cannot excuse a whole other golden.
        return None if self.runner else self._other_adapter(golden, text, [])

    def _other_adapter(self, golden: Golden, text: str, actual: list[int]) -> str | None:
        for other in self.goldens:
            if other.ids == golden.ids and other.adapter != golden.adapter and self._is_of(other, text, actual):
                if other.adapter == BASE:
                    return "a missing adapter: this is the base model's answer"
                return f"another adapter: this is the answer of adapter {other.adapter}"
        return None

    def _shortfall(self, golden: Golden, adapter: int, tokens: list[int]) -> float | None:
        """How far the worst of `tokens` lies below the choice of the engine here. None if it cannot tell."""
        if not (self.runner and tokens):
            return None
        try:
            return shortfall(forced_logits(self.runner, Prompt(golden.ids, adapter), tokens), tokens, _GREEDY)
        except EnginesmithError:
            return None

    def _gap(self, golden: Golden, query: Query, position: int | None) -> float | None:
        """With no engine here: where the two first part, the server's own lead over the golden's token."""
        alternatives = self.server.alternatives(query)
        if position is None or position >= min(len(alternatives), len(golden.answer)):
            return None
        token, likeliest = alternatives[position]
        expected = self.tokenizer.decode(golden.answer[position : position + 1], special_tokens=True).strip()
        rivals = [logprob for other, logprob in likeliest.items() if other != token and other.strip() == expected]
        return abs(likeliest[token] - max(rivals)) if rivals and token in likeliest else None

    def _cause(self, golden: Golden, query: Query, reply: Reply, actual: list[int]) -> str:
        expected = self._text(golden.answer)
        text = _trimmed(reply.text)
        if cause := self._other_adapter(golden, text, actual):
            return cause
        if self._ends(golden) and text.startswith(expected):
            return _RUNS_ON
        if reply.finish_reason == "stop" and expected.startswith(text):
            return "a wrong end token or stop string: the server ends where the golden goes on"
        if isinstance(golden.prompt, Chat) and self._agrees_without_template(golden, query):
            return "another template: given the golden's own tokens, the server answers as the golden does"
        if self.penalised:
            return "perhaps the makers' repetition penalty, which a server may apply to greedy answers too"
        return "other weights or another precision"

    def _is_of(self, other: Golden, text: str, actual: list[int]) -> bool:
        gap = self._shortfall(other, other.adapter, actual)
        return text == self._text(other.answer) or (gap is not None and gap <= (self.tolerance or 0))

    def _agrees_without_template(self, golden: Golden, query: Query) -> bool:
        try:
            return self._agrees(golden, self.server.ask(replace(query, prompt=golden.ids)))
        except EnginesmithError:  # not every server takes token ids
            return False


def _trimmed(text: str) -> str:
    """Servers differ in what they do with blanks at an answer's ends."""
    return text.rstrip(_BROKEN).strip()
