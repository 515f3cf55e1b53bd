"""The original model as a Runner. Decoding is transformers' own `generate`, so it can judge ours."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from pipeline.limits import Limits
from pipeline.models.layered import Layered
from pipeline.models.products import FastProducts
from pipeline.runtime.decoding import ends_with
from pipeline.runtime.likelihood import Branch, Logprob
from pipeline.runtime.runner import (
    BASE,
    SLICE,
    Completion,
    OnTokens,
    Prompt,
    Runner,
    Sampling,
    renumbered,
    require_finite,
)


class OriginalRunner(Runner):
    """`model` is a transformers model, or a PEFT model from `attach_adapters`.

    Without `limits`, prompts run one at a time, so that no padding can move an answer.
    """

    def __init__(self, model: Any, end_ids: Sequence[int], limits: Limits | None = None) -> None:
        longest = getattr(model.config, "max_position_embeddings", 1 << 20)
        super().__init__(
            limits or Limits(max_batch_size=1, max_input_len=longest, max_seq_len=longest, max_beam_width=64),
            model.config.vocab_size,
            end_ids,
            adapters=len(getattr(model, "peft_config", ())),
        )
        self.model = model

    @contextmanager
    def using(self, adapter: int) -> Iterator[None]:
        if adapter != BASE:
            self.model.set_adapter(str(adapter))
        with torch.no_grad(), self.model.disable_adapter() if self.adapters and adapter == BASE else nullcontext():
            yield

    def close(self) -> None:
        self.model = None

    def _score(self, prompt: Prompt) -> np.ndarray:
        with self.using(prompt.adapter):
            ids = torch.tensor([list(prompt.ids)], device=self.model.device)
            return self.model(input_ids=ids, use_cache=False).logits[0].float().cpu().numpy()

    def _fits(self, branches: Sequence[Branch]) -> bool:
        rows = {branch.fed for branch in branches}
        one_prompt = len({branch.prompt for branch in branches}) == 1
        return one_prompt and len(rows) <= self.limits.max_batch_size and len(rows) * max(map(len, rows)) <= 2 * SLICE

    def _logprobs(self, branches: Sequence[Branch]) -> list[Logprob]:
        """Each row is a whole text, padded on the right. It shares no cache, so that it can judge those that do."""
        first = branches[0]
        rows = list(dict.fromkeys(branch.fed for branch in branches))
        width = max(map(len, rows))
        texts = [first.prompt + row + first.prompt[:1] * (width - len(row)) for row in rows]
        with self.using(first.adapter):
            ids = torch.tensor(texts, device=self.model.device)
            kept = self.model(input_ids=ids, use_cache=False, logits_to_keep=width + 1).logits[:, -width - 1 :]
        logits = require_finite(kept.float().cpu().numpy())
        return [branch.logprob([logits[rows.index(branch.fed), : len(branch.continuation)]]) for branch in branches]

    def _generate(self, prompts: Sequence[Prompt], sampling: Sampling, on_tokens: OnTokens | None) -> list[Completion]:
        if len({prompt.adapter for prompt in prompts}) == 1:
            return self._generate_alike(prompts, sampling, on_tokens)
        return [self._generate_alike([one], sampling, renumbered(on_tokens, row))[0] for row, one in enumerate(prompts)]

    def _generate_alike(
        self, prompts: Sequence[Prompt], sampling: Sampling, on_tokens: OnTokens | None
    ) -> list[Completion]:
        start = max(len(prompt.ids) for prompt in prompts)
        gaps = [start - len(prompt.ids) for prompt in prompts]
        # The repetition penalty counts padding too, so a row is padded with a token that it has anyway.
        padded = [[prompt.ids[0]] * gap + list(prompt.ids) for prompt, gap in zip(prompts, gaps, strict=True)]
        ids = torch.tensor(padded, device=self.model.device)
        mask = torch.tensor([[0] * gap + [1] * (start - gap) for gap in gaps], device=self.model.device)
        width = sampling.num_beams

        def stopped(rows: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            answers = rows[:, start:].tolist()
            if on_tokens:
                for row, answer in enumerate(answers):
                    on_tokens(row, answer)
            hits = [any(ends_with(answer, word) for word in sampling.stop_words) for answer in answers]
            return torch.tensor(hits, device=rows.device)

        def finite(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            require_finite(scores.amax(-1).cpu().numpy())
            return scores

        torch.manual_seed(sampling.seed)
        with self.using(prompts[0].adapter):
            result = self.model.generate(
                input_ids=ids,
                attention_mask=mask,
                generation_config=self._settings(sampling),
                stopping_criteria=StoppingCriteriaList([stopped]),
                logits_processor=LogitsProcessorList([finite]),
            )
        cut = self._cutter(sampling)
        answers = [cut(row) for row in result.sequences[:, start:].tolist()]
        logits = torch.stack(result.logits, 1).float().cpu().numpy() if sampling.keep_logits else None
        return [
            Completion(
                answers[row * width : (row + 1) * width], None if logits is None else logits[row, : len(answers[row])]
            )
            for row in range(len(prompts))
        ]

    def _settings(self, sampling: Sampling) -> Any:
        drawn = {"temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p or 1.0}
        beams = {"length_penalty": sampling.length_penalty, "early_stopping": False}
        return GenerationConfig(
            max_new_tokens=sampling.max_new_tokens,
            num_beams=sampling.num_beams,
            num_return_sequences=sampling.num_beams,
            do_sample=not sampling.greedy,
            repetition_penalty=float(sampling.repetition_penalty),
            # `bad_words_ids` is this too, but it drops a word that is an end token.
            sequence_bias=dict.fromkeys(sampling.bad_words, -float("inf")) or None,
            eos_token_id=None if sampling.ignore_end else list(self.end_ids),
            pad_token_id=self.end_ids[0],
            use_cache=True,
            return_dict_in_generate=True,
            output_logits=sampling.keep_logits,
            **({} if sampling.greedy else drawn),
            **(beams if sampling.num_beams > 1 else {}),
        )

    def _cutter(self, sampling: Sampling) -> Callable[[list[int]], list[int]]:
        """`generate` returns no lengths. Among new tokens, the first end token or stop word is where it stopped."""
        tails = [*sampling.stop_words, *(() if sampling.ignore_end else ((end,) for end in self.end_ids))]

        def cut(row: list[int]) -> list[int]:
            ends = (size for size in range(1, len(row)) if any(ends_with(row[:size], tail) for tail in tails))
            return row[: next(ends, len(row))]

        return cut


class LayeredRunner(OriginalRunner):
    """For each token it loads again the blocks that `layered.room` could not keep. That changes no result."""

    def __init__(self, layered: Layered, end_ids: Sequence[int] = ()) -> None:
        super().__init__(layered.model, end_ids)
        self.layered = layered
        self.adapters = layered.adapters

    @contextmanager
    def using(self, adapter: int) -> Iterator[None]:
        self.layered.choose(adapter)
        with torch.no_grad(), FastProducts():
            yield
