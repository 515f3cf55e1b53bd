"""Runs the OpenVINO IR on the CPU."""

from pipeline.engines.jobs import OpenJob
from pipeline.engines.openvino.engine import Options
from pipeline.engines.openvino.paged import PagedStepper
from pipeline.engines.openvino.stateful import StatefulStepper
from pipeline.runtime.runner import Runner
from pipeline.runtime.stepping import SteppingRunner


def open_runner(job: OpenJob[Options]) -> Runner:
    stepper = PagedStepper(job) if job.options.pages(job.manifest.model) else StatefulStepper(job)
    return SteppingRunner(stepper, job.manifest, len(job.adapters))
