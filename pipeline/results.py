"""What a run measures and concludes: the records behind the files of `artifacts/metrics/`.

Their keys are a promise to users. A key that release 0.1 did not write has a default, so that its files still open.
"""

from pathlib import Path
from typing import Any, Literal, Self

from pipeline.errors import ArtifactError, ConfigError
from pipeline.files import read_json, write_json
from pipeline.records import Record, optional

Blame = Literal["quantization", "engine"]
# What a finding's value is. `evaluation/verdict.py` has the limit of each.
Measure = Literal[
    "faults",  # how many things are plainly wrong
    "share",  # an error, as a share of what is allowed
    "short_kl",  # from what the engine should give: the worst mean over a few positions in a row, in nats
    "long_kl",  # the same, over a few hundred positions
    "total_kl",  # likewise, but from the original model
    "logits",  # the worst difference of scores
]


class Metrics(Record):
    """The content of one file under `artifacts/metrics/`."""

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.parse(read_json(path))
        except ConfigError as error:
            raise ArtifactError(f"{path} is damaged, or from a later release.", "Run `dvc repro`.") from error

    def write(self, path: Path) -> None:
        write_json(path, self.plain())


class Finding(Record):
    """What a check measured. `evaluate` records findings, and `report` holds them to the limits of the day."""

    name: str  # the kind of check, a dot, and the check
    measure: Measure
    value: float
    detail: str  # what was compared and, for the worst value, where
    blame: Blame | None = "engine"  # if it fails


class NotRun(Record):
    name: str
    reason: str


class Distance(Record):
    """Between two models, over the evaluation text."""

    kl: float  # in nats a token
    top1: float  # the share of positions with the same top token


class TotalDistance(Distance):
    kl_low: float  # the 95% interval of `kl`
    kl_high: float
    kl_p99: float
    perplexity_original: float
    perplexity_engine: float


class AssistantDistance(Distance):
    """From the original to the engine, over the tokens of the assistant's turns."""

    tokens: int


class Loss(Record):
    total: TotalDistance  # from the original to the engine
    quantization: Distance | None = optional()  # from the original to the simulated checkpoint, if there is one
    engine: Distance | None = optional()  # from there to the engine
    assistant: AssistantDistance | None = optional()  # if the evaluation text has chats


class Departure(Record):
    """Where an answer of the engine first leaves the reference's."""

    case: str
    adapter: int
    batch: int = 0
    row: int
    beam: int
    position: int
    margin: float | None  # the original's logit for its own token there, less that for the engine's


class GoldenAgreement(Record):
    compared: int
    equal: int
    differences: tuple[Departure, ...]


class Positions(Record):
    checked: int
    built: int


class Quality(Metrics):
    """Without a reference it has only the findings and the conversation."""

    total: TotalDistance | None = optional()
    quantization: Distance | None = optional()
    engine: Distance | None = optional()
    assistant: AssistantDistance | None = optional()
    tokens: int | None = optional()
    adapters: dict[str, Loss] | None = optional()  # by uid
    goldens: GoldenAgreement | None = optional()
    positions: Positions | None = optional()
    conversation: dict[str, Any] | None = optional()
    findings: tuple[Finding, ...] = ()
    not_run: tuple[NotRun, ...] = ()

    @property
    def losses(self) -> dict[int | None, Loss]:
        """By adapter, and last the base model's under None. An engine that has an adapter is run with it."""
        if self.total is None:
            return {}
        adapters = self.adapters or {}
        losses: dict[int | None, Loss] = {int(uid): adapters[uid] for uid in sorted(adapters, key=int)}
        losses[None] = Loss(
            total=self.total, quantization=self.quantization, engine=self.engine, assistant=self.assistant
        )
        return losses


class Rates(Record):
    """Medians over the rounds. Rates count all rows of the batch; a spread is (largest - smallest) / median."""

    first_token_ms: float
    prefill_tokens_per_s: float
    prefill_spread: float
    decode_tokens_per_s: float
    decode_spread: float


class Speed(Rates, Metrics):
    baseline: Rates | None = optional()  # of transformers
    speedup: float | None = optional()  # if it was asked for and is None, `speedup_note` says why
    speedup_spread: float | None = optional()
    speedup_note: str | None = optional()
    threads: int | None = None
    peak_memory_mb: float
    engine_mb: float
    hardware: str

    def plain(self) -> dict[str, Any]:
        return super().plain() | ({"speedup": self.speedup} if self.baseline else {})


class TaskScore(Record):
    """`tasks.json` has one for each task. Without a reference it has only the engine's score."""

    original: float | None  # shares of 1
    engine: float
    samples: int
    flips: int | None  # samples that one side got right and the other wrong
    p_value: float | None


class Check(Record):
    name: str
    passed: bool
    reason: str
    blame: Blame | None = None  # on failure, where that can be told


class Verdict(Metrics):
    passed: bool
    fidelity_measured: bool
    approved_replayed: bool = False
    blame: tuple[Blame, ...]
    reasons: tuple[str, ...]  # of the failures if there are any, else of every check
    checks: tuple[Check, ...]
    not_run: tuple[NotRun, ...] = ()
    warnings: tuple[str, ...] = ()
    max_task_drop: float | None = optional()  # if tasks were held to it; `verify` holds an export to it again
