"""Any Runner as a model of lm-evaluation-harness. It tokenizes, cuts and stops as the harness's `hf` model does."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from pipeline.console import log
from pipeline.errors import InputError, UnsupportedError
from pipeline.runtime.runner import Sampling
from pipeline.tasks.candidate import NEW_TOKENS, Candidate, Question
from pipeline.text.chats import Message

_SAMPLING_KEYS = ("temperature", "top_k", "top_p")
_SEARCH_KEYS = ("num_beams", "length_penalty", "repetition_penalty")
_USUAL_TOP_K = 50  # transformers'


class HarnessModel(TemplateLM):
    def __init__(self, candidate: Candidate, label: str) -> None:
        super().__init__()
        self._candidate = candidate
        self._tokenizer = candidate.tokenizer
        self._label = label
        self._stop_words = cache(self._spellings)

    @property
    def eot_token_id(self) -> int:
        end = self._tokenizer.special_id("eos_token")
        return self._candidate.end_ids[0] if end is None else end

    @property
    def prefix_token_id(self) -> int:
        start = self._tokenizer.special_id("bos_token")
        return self.eot_token_id if start is None else start

    @property
    def tokenizer_name(self) -> str:
        """The harness caches rendered prompts under it."""
        return hashlib.sha256(repr((self._tokenizer.special, self.chat_template(True))).encode()).hexdigest()[:16]

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._tokenizer.chat_template if chat_template else None

    def apply_chat_template(self, chat_history: list[Message], add_generation_prompt: bool = True) -> str:
        """Without the prompt for an answer, the last message is left open."""
        text = self._tokenizer.render(chat_history, answer=add_generation_prompt)
        last = chat_history[-1]["content"].strip()
        return text if add_generation_prompt else text[: text.rindex(last) + len(last)]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(
                self._tokenizer.decode([self.prefix_token_id], special_tokens=True)
            )
        return self._tokenizer.encode(string, special_tokens=add_special_tokens)

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        endings = [ending for _, _, ending in requests]
        questions = self._cut([context for _, context, _ in requests], [len(ending) - 1 for ending in endings])
        logprobs = self._candidate.logprobs(questions, endings, self._label)
        return [(logprob.total, logprob.greedy) for logprob in logprobs]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in requests:
            ids = self.tok_encode(request.args[0])
            windows = utils.get_rolling_token_windows(ids, self.prefix_token_id, self._candidate.positions, 1)
            pairs = map(utils.make_disjoint_window, windows)
            scored = self._loglikelihood_tokens([(None, context, ending) for context, ending in pairs])
            totals.append(sum(total for total, _ in scored))
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        settings = [normalize_gen_kwargs(request.args[1], NEW_TOKENS) for request in requests]
        samplings = [self._sampling(own, seed) for seed, own in enumerate(settings)]
        contexts = [self.tok_encode(request.args[0]) for request in requests]
        questions = self._cut(contexts, [sampling.max_new_tokens for sampling in samplings])
        stops = [[text for text in own["until"] if text] for own in settings]
        questions = [replace(question, stops=own) for question, own in zip(questions, stops, strict=True)]
        answers = self._candidate.write(questions, samplings, self._label)
        return [postprocess_generated_text(answer, own, None) for answer, own in zip(answers, stops, strict=True)]

    def _cut(self, contexts: Sequence[list[int]], further: Sequence[int]) -> list[Question]:
        """Each context loses its start, as far as needed to leave room for so many further tokens."""
        positions = self._candidate.positions
        if (most := max(further, default=0)) >= positions:
            raise InputError(
                f"{self._label}: an answer of {most} tokens leaves no room for a prompt among {positions}.",
                "Lower tasks.max_new_tokens, or the task's max_gen_toks.",
            )
        kept = [context[count - positions :] for context, count in zip(contexts, further, strict=True)]
        if cut := sum(len(part) < len(context) for part, context in zip(kept, contexts, strict=True)):
            log.warning("%s: %d prompts lose their start, to fit %d tokens.", self._label, cut, positions)
        return [Question(f"A prompt of {self._label}", ids) for ids in kept]

    def _sampling(self, settings: dict[str, Any], seed: int) -> Sampling:
        if unknown := settings.keys() - {"until", "max_gen_toks", "do_sample", *_SAMPLING_KEYS, *_SEARCH_KEYS}:
            raise UnsupportedError(f"{self._label}: generation_kwargs.{min(unknown)} is not supported.", "Remove it.")
        sampling = Sampling(
            max_new_tokens=settings["max_gen_toks"],
            stop_words=tuple(word for text in settings["until"] if text for word in self._stop_words(text)),
            **{key: settings[key] for key in _SEARCH_KEYS if key in settings},
        )
        if not settings["do_sample"]:
            return sampling
        return replace(
            sampling,
            temperature=settings.get("temperature", 1.0),
            top_k=settings.get("top_k", _USUAL_TOP_K),
            top_p=settings.get("top_p", 1.0),
            seed=seed,
        )

    def _spellings(self, text: str) -> list[tuple[int, ...]]:
        """The usual tokens for a stop text. An answer that spells it otherwise runs on, and is cut afterwards."""
        tokenizer = self._tokenizer
        words = {tuple(tokenizer.encode_within(start + text)) for start in ("", " ")}
        words |= {(token,) for token, piece in enumerate(self._pieces) if text in piece}
        return sorted(word for word in words if text in tokenizer.decode(word, special_tokens=True))

    @cached_property
    def _pieces(self) -> list[str]:
        backend = self._tokenizer.backend
        tokens = range(min(backend.get_vocab_size(), self._candidate.vocab_size))
        return backend.decode_batch([[token] for token in tokens], skip_special_tokens=False)
