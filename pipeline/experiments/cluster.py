"""Starts or joins Ray, and runs steps on it."""

import ipaddress
import logging
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from pipeline import machine
from pipeline.console import clock, log
from pipeline.errors import InputError, UnsupportedError
from pipeline.experiments.trials import Step
from pipeline.experiments.worker import Job, StepResult, run_job

ATTEMPTS = 3
# Without this Ray finds its own address by routing to a public one, and listens there. It is read on import.
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_POLL_S = 5


@contextmanager
def without_api_server() -> Iterator[None]:
    """Even with the dashboard and statistics off, Ray 2.61 starts a process that asks the clouds' metadata servers."""
    with mock.patch("ray._private.node.Node.start_api_server"):
        yield


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """To the cluster at `address`, or to one of our own on loopback."""
    if machine.version("ray") is None:
        raise UnsupportedError("A sweep needs Ray.", f"Run `{machine.install_command('sweep', 'ray')}`.")
    if address is None or _is_loopback(address):
        os.environ.update(LOOPBACK)
    if address is None:
        # Other users of this machine can reach loopback too. Left to itself, Ray would keep a token in the home folder.
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray

    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address:
            try:
                ray.init(address, **quiet)
            except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
                raise InputError(f"Cannot join Ray at {address}: {error}", "Check it with `ray status`.") from error
        else:
            with without_api_server():
                resources = {"num_cpus": machine.cores(), "num_gpus": len(machine.gpus())}
                ray.init("local", include_dashboard=False, object_store_memory=1 << 28, **resources, **quiet)
        yield
    finally:
        ray.shutdown()


def _is_loopback(address: str) -> bool:
    try:
        host = urlsplit(address if "//" in address else f"//{address}").hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Node:
    id: str
    cpus: float
    gpus: float
    memory: float  # bytes


def live_nodes() -> list[Node]:
    import ray

    nodes = (
        Node(node["NodeID"], *(node["Resources"].get(kind, 0) for kind in ("CPU", "GPU", "memory")))
        for node in ray.nodes()
        if node["Alive"]
    )
    return [node for node in nodes if node.cpus >= 1]


def reservation(step: Step, nodes: Sequence[Node], cpus: int, near: str | None) -> dict[str, Any] | None:
    """What to ask of Ray, and under `node` where; None if no node has the GPUs.

    GPUs are reserved whole. A benchmark on the CPU takes a whole node: `near`, which has its engine, if that lives.
    """
    trial = step.trials[0]
    if not (able := [node for node in nodes if node.gpus >= trial.gpus]):
        return None
    if step.last:
        node = next((node for node in able if node.id == near), able[0])
        share = node.cpus if trial.timed_on_cpu else min(cpus, node.cpus)
        return {"num_cpus": share, "num_gpus": trial.gpus, "node": node.id}
    roomiest = max(able, key=lambda node: node.memory)
    return {
        "num_cpus": min(cpus, *(node.cpus for node in able)),
        "num_gpus": trial.gpus,
        "memory": int(min(step.memory_gb * 1e9, 0.9 * roomiest.memory)),
    }


def _run_here(job: Job, project: bytes) -> tuple[StepResult, str]:
    import ray

    return run_job(job, project), ray.get_runtime_context().get_node_id()


class Scheduler:
    def __init__(self, project: bytes, job_for: Callable[[Step], Job], cpus: int) -> None:
        """`cpus` is what a step reserves, unless it is a benchmark."""
        import ray

        self._ray = ray
        self._job_for = job_for
        self._cpus = cpus
        self._project = ray.put(project)
        self._task = ray.remote(max_retries=0)(_run_here)
        self._running: dict[Any, Step] = {}
        self._attempts: dict[Step, int] = {}
        self._places: dict[Step, str] = {}  # of the steps that succeeded

    def run(self, steps: Sequence[Step]) -> Iterator[tuple[Step, StepResult]]:
        """Each step as it ends. Those that wait for a failed one are never started."""
        waiting = list(steps)
        while True:
            for step in [step for step in waiting if all(earlier in self._places for earlier in step.after)]:
                waiting.remove(step)
                if not self._submit(step):
                    wanted = f"{step.trials[0].gpus} GPUs" if live_nodes() else "a CPU"
                    remedy = "Add one, and run the sweep again: finished trials are kept."
                    yield step, StepResult(False, f"error: No node of the cluster has {wanted}. {remedy}")
            if not self._running:
                return
            for task in self._wait():
                step = self._running.pop(task)
                if (done := self._collect(task, step)) is None:
                    waiting.append(step)
                else:
                    yield step, done

    def _wait(self) -> list[Any]:
        """For some task to end. Ray would keep one waiting for ever whose last fit node is lost."""
        first, *rest = self._running.values()
        with clock(first.label + (f", and {len(rest)} more" if rest else "")):
            while not (ended := self._ray.wait(list(self._running), timeout=_POLL_S)[0]):
                nodes = live_nodes()
                for task, step in self._running.items():
                    if reservation(step, nodes, self._cpus, None) is None:
                        self._ray.cancel(task, force=True)
        return ended

    def _submit(self, step: Step) -> bool:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        near = self._places[step.after[-1]] if step.after else None
        if (wanted := reservation(step, live_nodes(), self._cpus, near)) is None:
            return False
        if node := wanted.pop("node", None):
            wanted["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node, soft=False)
        job = self._job_for(step)
        hidden: dict[str, str | None] = {} if wanted["num_gpus"] else {"CUDA_VISIBLE_DEVICES": ""}
        if step.last:
            # Ray sets this to the CPUs reserved, and timings should be those of a plain `dvc repro`.
            hidden["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS")
        job = replace(job, environment=job.environment | hidden)
        self._running[self._task.options(**wanted).remote(job, self._project)] = step
        self._attempts[step] = self._attempts.get(step, 0) + 1
        return True

    def _collect(self, task: Any, step: Step) -> StepResult | None:
        """None if the step is to run again. A stage that fails would fail again, so only a lost worker counts."""
        try:
            done, node = self._ray.get(task)
        except self._ray.exceptions.RayTaskError as error:
            return StepResult(False, f"{error}\nerror: {error.cause!r}")
        except self._ray.exceptions.RayError as error:
            if self._attempts[step] >= ATTEMPTS:
                return StepResult(False, f"{error}\nerror: Its worker was lost {ATTEMPTS} times.")
            log.warning("The worker of %s was lost; trying again.", step.label)
            return None
        if done.ok:
            self._places[step] = node
        return done
