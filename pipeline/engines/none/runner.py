"""Runs the folder's own checkpoint in PyTorch, on the CPU."""

import torch
from transformers import GenerationConfig

from pipeline.checkpoints.reader import Checkpoint
from pipeline.checkpoints.simulation import simulate
from pipeline.engines.jobs import OpenJob
from pipeline.engines.none.engine import Options
from pipeline.runtime.original import OriginalRunner
from pipeline.runtime.runner import Runner


def open_runner(job: OpenJob[Options]) -> Runner:
    if threads := job.options.thread_limit():
        torch.set_num_threads(threads)
    model = simulate(Checkpoint(job.folder)).requires_grad_(False)
    model.generation_config = GenerationConfig()  # or the end token of config.json would apply unasked
    return OriginalRunner(model, job.manifest.end_ids, job.manifest.limits)
