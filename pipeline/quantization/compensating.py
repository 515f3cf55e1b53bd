"""Smooths one block, and rounds each of its matrices by GPTQ, in every scheme that it may end up in."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor

from pipeline.batch_sizes import ROUNDED_WEIGHTS
from pipeline.checkpoints.linear import Linear
from pipeline.formats import Scheme
from pipeline.models.decoder import Block
from pipeline.quantization.gptq import Factors, round_matrices
from pipeline.quantization.moments import Input, Moments
from pipeline.quantization.smoothing import fold_into_norm, input_factors

Reader = tuple[str, ...]


@dataclass
class Rounded:
    """All by module."""

    candidates: dict[str, dict[Scheme, Linear]] = field(default_factory=dict)
    factors: dict[str, Tensor] = field(default_factory=dict)  # on its input, wherever they are applied
    folds: dict[str, Tensor] = field(default_factory=dict)  # see `join_siblings`


def round_block(
    tensors: dict[str, Tensor],
    block: Block,
    inputs: Sequence[Input],
    moments: Mapping[Reader, Moments],
    schemes: Sequence[Scheme],
    *,
    unsmoothed: Collection[str],
    signed: bool,
) -> Rounded:
    """`tensors` lose the matrices that are rounded, and get the smoothing."""
    rounded = Rounded()
    listed = {one.module for one in block.dense_modules}
    if block.experts:
        listed.add(block.experts.router.scores.module)
    for one in inputs:
        if any(name in unsmoothed for name in one.modules):
            continue
        hessian = Moments.pooled([moments[reader] for reader in one.readers]).hessian()
        factors = input_factors((tensors[f"{name}.weight"] for name in one.modules), hessian, one.repeats)
        if one.norm:
            fold_into_norm(tensors, one.norm, one.floats, factors)
            rounded.folds |= {name: factors.cpu().clone() for name in (*one.modules, *one.floats) if name in listed}
        else:
            factors = factors.to(tensors[f"{one.modules[0]}.weight"].dtype)
            tensors |= {f"{name}.pre_quant_scale": factors.clone() for name in one.modules}
        rounded.factors |= dict.fromkeys(one.modules, factors.float())
    for batch in _batches(tensors, moments):
        _round_batch(tensors, batch, moments, schemes, signed, rounded)
    return rounded


def _batches(tensors: Mapping[str, Tensor], readers: Collection[Reader]) -> Iterator[list[Reader]]:
    """Those of one shape go together, since each column is a step in Python, and a layer may have many experts."""
    shapes = {reader: [tuple(tensors[f"{name}.weight"].shape) for name in reader] for reader in readers}
    for shape, found in groupby(sorted(readers, key=shapes.__getitem__), shapes.__getitem__):
        alike = list(found)
        columns = shape[0][1]
        count = max(1, ROUNDED_WEIGHTS // (columns * max(columns, sum(rows for rows, _ in shape))))
        yield from (alike[start : start + count] for start in range(0, len(alike), count))


def _round_batch(
    tensors: dict[str, Tensor],
    batch: list[Reader],
    moments: Mapping[Reader, Moments],
    schemes: Sequence[Scheme],
    signed: bool,
    rounded: Rounded,
) -> None:
    heights = [len(tensors[f"{name}.weight"]) for name in batch[0]]
    weights = torch.stack([torch.cat([tensors.pop(f"{name}.weight") for name in reader]).float() for reader in batch])
    hessians = torch.stack([moments[reader].hessian() for reader in batch])
    for reader, weight, hessian in zip(batch, weights, hessians, strict=True):
        if (factors := rounded.factors.get(reader[0])) is not None:
            weight /= factors
            hessian.mul_(factors).mul_(factors[:, None])
    factored = Factors.of(hessians)
    del hessians
    for scheme in schemes:
        if not any(scheme.fits(rows, weights.shape[2]) for rows in heights):
            continue
        for reader, stacked in zip(batch, round_matrices(weights, factored, scheme, signed=signed), strict=True):
            top = 0
            for name, rows in zip(reader, heights, strict=True):
                if scheme.fits(rows, weights.shape[2]):
                    rounded.candidates.setdefault(name, {})[scheme] = stacked.rows(slice(top, top + rows))
                top += rows
