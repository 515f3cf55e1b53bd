"""Expected failures. Commands print these without a traceback; anything else is a bug and keeps its own."""


class EnginesmithError(Exception):
    """What was wrong, with the value, and what to do about it."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(problem, remedy)
        self.problem = problem
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.problem}\n  {self.remedy}" if self.remedy else self.problem


class ConfigError(EnginesmithError):
    """A setting is unknown, mistyped or out of range."""


class UnsupportedError(EnginesmithError):
    """A valid request that this model, engine or machine cannot serve."""


class NoLogitsError(UnsupportedError):
    """The engine was built not to give logits. It is the one refusal for which the gate leaves a check out."""


class InputError(EnginesmithError):
    """A file, prompt or hub repository that the user named cannot be used."""


class ArtifactError(EnginesmithError):
    """A checkpoint, engine or golden is missing, damaged or computes nonsense."""
