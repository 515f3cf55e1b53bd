"""The prompts on which engines are compared with their oracles, and the measures of it."""

import numpy as np
import pytest
import torch

from pipeline.checkpoints.info import CheckpointInfo
from pipeline.checkpoints.reader import Checkpoint
from pipeline.checkpoints.simulation import simulate
from pipeline.formats import UNIFIED
from pipeline.quantization.calibration import quantize_model
from pipeline.runtime.decoding import log_softmax
from pipeline.runtime.runner import Prompt, Sampling
from tests.support import tiny

TEXT = Prompt(tiny.token_rows([40], seed=1)[0])
# Unequal lengths, more than one batch, and a real end token inside a prompt.
PROMPTS = [Prompt(row) for row in tiny.token_rows([5, 17, 1], seed=2)] + [Prompt([9, tiny.END, 11, 12])]
GREEDY = Sampling(max_new_tokens=12)


def kl(expected, actual):
    p, q = log_softmax(expected.astype(np.float64)), log_softmax(actual.astype(np.float64))
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def beams(runner, prompts, sampling):
    return [completion.beams for completion in runner.generate(prompts, sampling)]


def simulated_logits(folder, adapters=()):
    if CheckpointInfo.read(folder).layout != UNIFIED:
        pytest.skip("this checkpoint layout cannot be simulated")
    checkpoint = Checkpoint(folder)
    model = simulate(checkpoint, adapters=adapters)
    with torch.no_grad():
        return model(input_ids=torch.tensor([TEXT.ids])).logits[0].numpy()


def quantize_whole(model, description, recipe):
    """ModelOpt on all blocks at once, with the zoo's calibration text."""
    ids = torch.tensor(tiny.token_rows([32] * 4, seed=7))
    return quantize_model(model, description, recipe, lambda _: model.base_model(input_ids=ids, use_cache=False))
