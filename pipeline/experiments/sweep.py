"""Runs trials on Ray, and records each as a DVC experiment."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.console import log
from pipeline.errors import EnginesmithError
from pipeline.experiments.cluster import Scheduler, connected
from pipeline.experiments.repository import GitProject
from pipeline.experiments.trials import Step, Trial, plan_steps
from pipeline.experiments.worker import Job, WorkSite
from pipeline.files import write_text

_ALWAYS = ("configure", "gate")


@dataclass(frozen=True, kw_only=True)
class Sweep:
    repository: GitProject
    site: WorkSite
    remote: str | None  # its name in the user's project
    address: str | None
    cpus: int
    params: Path
    shared_files: dict[str, str]  # given to every trial
    recorded: tuple[Path, ...]  # the files and folders that a run leaves for Git
    logs: Path

    def run(self, trials: Sequence[Trial]) -> dict[Trial, str]:
        """Returns those that failed, with the reason."""
        steps = plan_steps(trials)
        failures: dict[Trial, str] = {}
        with connected(self.address):
            scheduler = Scheduler(self.repository.archive(), self._job, self.cpus)
            for count, (step, done) in enumerate(scheduler.run(steps), 1):
                path = self.logs / f"{step.trials[0].name}.{(step.stages or ['benchmark'])[0]}.log"
                write_text(path, done.log)
                problem = None if done.ok else f"{_problem(done.log)} See {path}"
                if done.ok and step.last:
                    problem = self._record(step.trials[0], done.files)
                if problem:
                    failures |= dict.fromkeys(step.trials, problem)
                ran = [name for name in re.findall(r"Running stage '(\w+)'", done.log) if name not in _ALWAYS]
                outcome = f"FAILED: {problem}" if problem else f"ran {', '.join(ran)}" if ran else "cached"
                log.info("[%d/%d] %s: %s", count, len(steps), step.label, outcome)
        return failures

    def _job(self, step: Step) -> Job:
        trial = step.trials[0]
        return Job(
            site=self.site,
            experiment=trial.name,
            stages=step.stages or ["gate"],
            files=self.shared_files | {self.params.as_posix(): trial.params},
            wanted=tuple(path.as_posix() for path in self.recorded) if step.last else (),
        )

    def _record(self, trial: Trial, files: dict[str, bytes]) -> str | None:
        try:
            self.repository.commit(trial.name, f"Sweep: {' '.join(trial.overrides)}", files, self.remote)
        except EnginesmithError as error:
            return error.problem
        return None


def _problem(output: str) -> str:
    """Our own message if a stage gave one, else DVC's."""
    found = re.search(r"^error: (.*)", output, re.M) or re.search(r"^ERROR: (.*)", output, re.M)
    return found[1].rstrip(".") + "." if found else "DVC stopped with no message."
