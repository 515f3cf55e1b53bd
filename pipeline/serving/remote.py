"""A server as the model that answers an export's tasks."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.console import track, working
from pipeline.errors import NoLogitsError
from pipeline.runtime.likelihood import Logprob
from pipeline.runtime.runner import Sampling
from pipeline.serving.client import Query, Server
from pipeline.tasks.candidate import Candidate, Question

_MOST_STOPS = 4  # the API's own limit


@dataclass(frozen=True, kw_only=True)
class ServerCandidate(Candidate):
    server: Server
    model: str

    def write(self, questions: Sequence[Question], samplings: Sequence[Sampling], label: str) -> list[str]:
        """A conversation goes through the server's own template."""
        queries = [
            Query(
                self.model, question.chat or self._text(question), sampling.max_new_tokens, question.stops[:_MOST_STOPS]
            )
            for question, sampling in zip(questions, samplings, strict=True)
        ]
        with working(f"Asking {len(queries)} questions of {label}"):
            return [reply.text for reply in self.server.ask_all(queries)]

    def logprobs(self, questions: Sequence[Question], endings: Sequence[Sequence[int]], label: str) -> list[Logprob]:
        if questions and not self.server.scores_prompts(self.model):
            raise NoLogitsError("the server gives no log-probabilities for a prompt")
        found = []
        for question, ending in track(list(zip(questions, endings, strict=True)), label):
            scored = self.server.score(self.model, [*question.ids, *ending])[len(question.ids) - 1 :]
            found.append(Logprob(sum(logprob for logprob, _ in scored), all(greedy for _, greedy in scored)))
        return found

    def _text(self, question: Question) -> str:
        """Not every server takes token ids. Each puts the tokenizer's prefix before a text."""
        prefix = self.tokenizer.prefix
        ids = list(question.ids)
        return self.tokenizer.decode(ids[len(prefix) :] if ids[: len(prefix)] == prefix else ids, special_tokens=True)
