"""The KL that each candidate would cost, from one backward pass of the original model.

Under labels that the model draws itself, the square of the gradient along an error is, on average, twice the KL that
the error causes. Errors in different rows are independent, so each row of each window is a sample of that.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pipeline.batch_sizes import GRADIENT_TOKENS
from pipeline.checkpoints.linear import Linear
from pipeline.console import log, track
from pipeline.formats import Scheme
from pipeline.models.backward import differentiable
from pipeline.models.decoder import Decoder
from pipeline.models.layered import Layered, Part
from pipeline.models.passage import Rows
from pipeline.models.products import linear
from pipeline.models.separate_experts import separate_experts
from pipeline.quantization.candidates import Candidates, Losses

_WEIGHTS_AT_ONCE = 1 << 20


def estimate_losses(
    model: Layered, decoder: Decoder, windows: np.ndarray, folder: Path, schemes: Sequence[Scheme]
) -> Losses:
    """The candidates in `folder` must not have been fitted to `windows`, or their losses would seem smaller."""
    estimate = _Estimate(model, decoder, folder, schemes, windows.shape[1])
    log.info("Estimating what each width would cost in each layer")
    for batch in track(Rows.split(windows, GRADIENT_TOKENS), "Estimating", "batches"):
        estimate.add(torch.tensor(batch.ids, dtype=torch.int64, device=model.device))
    return {
        name: {kind: total / (2 * windows.size) for kind, total in totals.items()}
        for name, totals in estimate.totals.items()
    }


class _Estimate:
    def __init__(self, model: Layered, decoder: Decoder, folder: Path, schemes: Sequence[Scheme], length: int) -> None:
        self._model = model
        self._decoder = decoder
        self._folder = folder
        self._schemes = schemes
        self._length = length
        self._random = torch.Generator().manual_seed(0)
        self.totals: Losses = defaultdict(lambda: defaultdict(float))

    def add(self, ids: Tensor) -> None:
        whole = self._model.model.requires_grad_(False)
        ends = Candidates(self._folder, None)
        embedding = whole.get_input_embeddings()
        looked_up: list[Any] = []

        def on_embedding(_: Any, __: Any, output: Tensor) -> None:
            looked_up.append(output.requires_grad_())

        with differentiable(self._model, self._watch), embedding.register_forward_hook(on_embedding):
            states = whole.get_decoder()(input_ids=ids, use_cache=False).last_hidden_state
        states.backward(torch.stack([self._through_head(window.detach(), ends) for window in states]))
        name = self._decoder.head if self._decoder.tied else self._decoder.embedding
        gradient = looked_up[0].grad.flatten(0, 1).float() * float(getattr(embedding, "embed_scale", 1))
        for kind in ends.kinds(name, self._schemes):
            error = _error(ends.linear(name, kind), embedding.weight, ids.flatten())
            self.totals[name][kind] += float((error * gradient).sum(1).square().sum())

    def _through_head(self, states: Tensor, ends: Candidates) -> Tensor:
        """The gradient at the final states of one window."""
        head = self._model.model.get_output_embeddings()
        with head.register_forward_hook(self._hook(self._decoder.head, ends)):
            logits = head(states.requires_grad_()).float() * self._decoder.logit_gain
        if cap := self._decoder.logit_softcap:
            logits = cap * torch.tanh(logits / cap)
        draws = torch.rand(len(logits), 1, generator=self._random).to(logits.device)
        labels = torch.searchsorted(logits.detach().softmax(-1).cumsum_(-1), draws).clamp(max=logits.shape[1] - 1)
        return torch.autograd.grad(nn.functional.cross_entropy(logits, labels[:, 0], reduction="sum"), states)[0]

    def _watch(self, part: Part) -> None:
        description = self._decoder.only(part.index)
        separate_experts(part.view, description)
        if not torch.is_grad_enabled():
            return
        candidates = Candidates(self._folder, part.index)
        for name in {one.module for one in description.blocks[0].modules if not one.keep_float}:
            part.view.get_submodule(name).register_forward_hook(self._hook(name, candidates))

    def _hook(self, name: str, candidates: Candidates) -> Callable[..., None]:
        def on_forward(layer: Any, inputs: tuple[Tensor], output: Tensor) -> None:
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            x = inputs[0].detach()
            output.register_hook(lambda gradient: self._count(name, candidates, weight, x, gradient))

        return on_forward

    def _count(self, name: str, candidates: Candidates, weight: Tensor, x: Tensor, gradient: Tensor) -> None:
        options = [candidates.linear(name, kind) for kind in candidates.kinds(name, self._schemes)]
        if not options:
            return
        inputs, gradients = (one.flatten(0, -2).float().split(self._length) for one in (x, gradient))
        inputs = tuple(one.T.contiguous() for one in inputs)
        step = max(1, _WEIGHTS_AT_ONCE // weight.shape[1])
        for rows in (slice(top, top + step) for top in range(0, len(weight), step)):
            errors = [_error(option, weight, rows) for option in options]
            for own_input, own_gradient in zip(inputs, gradients, strict=True):
                slopes = linear(own_gradient[:, rows].T.contiguous(), own_input)
                for option, error in zip(options, errors, strict=True):
                    self.totals[name][option.kind] += float(torch.linalg.vecdot(error, slopes).square().sum())


def _error(candidate: Linear, weight: Tensor, rows: slice | Tensor) -> Tensor:
    rounded = candidate.rows(rows if isinstance(rows, slice) else rows.cpu()).dequantize()
    if candidate.pre_scale is not None:
        rounded *= candidate.pre_scale
    return rounded.to(weight.device).sub_(weight[rows])
