"""Holds the golden answers, as they are stored, to the engine's own prefill."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pipeline.evaluation.findings import Result, faults, worst
from pipeline.evaluation.generation import Bench
from pipeline.goldens.arrays import Batch
from pipeline.goldens.choices import ending_fault
from pipeline.runtime.runner import Prompt


def check_answers(bench: Bench, batches: Sequence[Batch]) -> Iterator[Result]:
    runner = bench.runner
    gaps: dict[str, float] = {}
    wrong = []
    seen = set()
    for batch in batches:
        sampling = batch.sampling
        # A beam's token is among its parent's best few, of which some may have been set aside as ends.
        beam_tokens = replace(sampling, top_k=sampling.num_beams * (1 + len(runner.end_ids)))
        for row, (ids, beams) in enumerate(zip(batch.case.prompts, batch.case.answers, strict=True)):
            where = f"{batch.name} row {row}"
            for answer in beams:
                if fault := ending_fault(answer, sampling, runner.end_ids):
                    wrong.append(f"{where}: {fault}")
                key = (batch.adapter, sampling, tuple(ids), tuple(answer))
                if not answer or key in seen:
                    continue
                seen.add(key)
                scored = answer[: runner.longest_text + 1 - len(ids)]
                admitted = beam_tokens if sampling.num_beams > 1 else sampling
                gap = bench.shortfall(Prompt(ids, batch.adapter), scored, admitted) * min(
                    sampling.repetition_penalty, 1
                )
                detail = f"a token of {where} below those that the decoder could pick"
                gaps[detail] = max(gap, gaps.get(detail, 0.0))
    yield faults("goldens.endings", wrong, "each golden answer ends at an end token or at its limit")
    yield worst("goldens.tokens", "logits", gaps)
