"""The rounding, the search for widths, and llama.cpp's blocks, each against a slow and plain oracle."""

from itertools import product

import gguf
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from pipeline.budget import Packaging
from pipeline.checkpoints.allowances import allowance, excess
from pipeline.checkpoints.linear import IQ4_NL_VALUES
from pipeline.formats import PRESETS, Scheme
from pipeline.quantization.gptq import Factors, round_matrices
from pipeline.quantization.head import round_table
from pipeline.quantization.knapsack import Knapsack
from pipeline.quantization.moments import Moments

INT4 = Scheme(weights="int4", group=32)
SCHEMES = [
    INT4,
    Scheme(weights="int6", group=16),
    *(Scheme(weights=kind, group=32) for kind in ("iq4_nl", "int5", "int8")),
]
each_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: scheme.weights)


def layer(seed=0, rows=6, columns=256, tokens=2048):
    """Weights, and the moments of correlated inputs with a few large columns."""
    random = torch.Generator().manual_seed(seed)
    x = torch.randn(tokens, columns, generator=random)
    x += torch.randn(tokens, 8, generator=random) @ torch.randn(8, columns, generator=random)
    x *= torch.randn(columns, generator=random).exp()
    moments = Moments()
    for part in x.split(700):
        moments.add(part)
    return 0.05 * torch.randn(rows, columns, generator=random), x, moments


def rounded(weight, hessian, scheme, signed=True):
    return round_matrices(weight[None], Factors.of(hessian[None]), scheme, signed=signed)[0]


def test_the_hessian_is_the_mean_outer_product_with_a_larger_diagonal():
    _, x, moments = layer(columns=600)
    surplus = moments.hessian() - x.T @ x / len(x)
    assert (surplus.diagonal() > 0).all()
    assert surplus.fill_diagonal_(0).abs().max() < 1e-5 * moments.energies().max()


def test_the_integers_are_those_of_the_method_as_published(monkeypatch):
    """It updates the remaining weights after each column, by the inverse of what is left of the Hessian."""
    monkeypatch.setattr("pipeline.quantization.gptq._MOST_DRIFT", 1e9)
    weight, _, moments = layer(columns=96)
    ours = rounded(weight, moments.hessian(), INT4)
    scales = ours.scales.repeat_interleave(32, 1).double()
    remaining = weight.double()
    inverse = moments.hessian().double().inverse()
    expected = torch.zeros_like(remaining)
    for column in moments.hessian().diagonal().argsort(descending=True):
        expected[:, column] = (remaining[:, column] / scales[:, column]).round().clamp(-8, 7)
        error = (remaining[:, column] - expected[:, column] * scales[:, column]) / inverse[column, column]
        remaining -= error[:, None] * inverse[column]
        inverse = inverse - inverse[:, column, None] * inverse[column] / inverse[column, column]
    assert ours.values.equal(expected.to(torch.int8))


def test_the_output_is_far_nearer_than_by_rounding_to_nearest_and_nearer_with_signed_scales():
    weight, x, moments = layer(rows=64)
    nearest = round_table(weight, None, INT4)
    positive, signed = (rounded(weight, moments.hessian(), INT4, signed) for signed in (False, True))
    errors = [float((x @ (one.dequantize() - weight).T).square().mean()) for one in (nearest, positive, signed)]
    assert errors[2] < errors[1] < errors[0] / 4
    assert (positive.scales > 0).all() and (signed.scales < 0).any()


@each_scheme
@given(seed=st.integers(0, 1000), tokens=st.sampled_from([1, 40, 2048]), signed=st.booleans())
@example(seed=69, tokens=2048, signed=False)  # a few outliers make up all of the mean error
def test_no_weight_leaves_its_allowance_whatever_the_text(scheme, seed, tokens, signed):
    weight, _, moments = layer(seed, tokens=tokens)
    weight[0] = 0
    weight[1] *= 1e-5
    weight[2, ::37] *= 50
    stored = rounded(weight, moments.hessian(), scheme, signed)
    assert excess(stored.dequantize(), weight, allowance(scheme, PRESETS["auto"].method)) <= 1
    levels = 2 ** (scheme.bits - 1)
    assert set(stored.values.unique().tolist()) <= set(
        IQ4_NL_VALUES if scheme.weights == "iq4_nl" else range(-levels, levels)
    )


def test_a_layer_that_reads_only_zeros_is_still_rounded():
    weight, x, _ = layer()
    moments = Moments()
    moments.add(0 * x)
    assert (rounded(weight, moments.hessian(), INT4).dequantize() - weight).abs().max() < 0.03


@each_scheme
@pytest.mark.parametrize("gain", [1, 1 / 25])
def test_gguf_reads_each_kind_of_block_back_at_the_size_that_was_counted(scheme, gain, tmp_path):
    from pipeline.engines.llama_cpp.tensors import add_linear, writing

    weight, _, moments = layer(columns=512)
    stored = rounded(weight, moments.hessian(), scheme).scaled(torch.full([len(weight)], gain))
    with writing(tmp_path / "file.gguf", "llama") as writer:
        add_linear(writer, "matrix", stored, "F16", experts=2)
    (tensor,) = gguf.GGUFReader(tmp_path / "file.gguf").tensors
    found = gguf.dequantize(tensor.data, tensor.tensor_type).reshape(weight.shape)
    # A gain makes the scales round again, to 16 bits or, in Q6_K, to 8.
    np.testing.assert_allclose(found, stored.dequantize(), rtol=0 if gain == 1 else 0.02)
    packaging = Packaging(fused=(), scale_bytes=2, float_bytes=2, block_bytes=0)
    assert tensor.n_bytes == packaging.matrix_bytes(scheme, *weight.shape)


options = st.lists(st.tuples(st.integers(1, 400), st.floats(0, 1)), min_size=1, max_size=3)


@given(st.lists(options, min_size=1, max_size=5), st.floats(0, 1), st.sampled_from([1, 100_003]))
def test_the_knapsack_finds_what_trying_everything_finds(groups, share, factor):
    knapsack = Knapsack(
        [[size * factor for size, _ in group] for group in groups], [[loss for _, loss in group] for group in groups]
    )
    place = int(share * (len(knapsack.sizes) - 1))
    size, loss = np.sum([group[pick] for group, pick in zip(groups, knapsack.choice(place), strict=True)], 0)
    assert size * factor <= knapsack.sizes[place] and loss == pytest.approx(knapsack.losses[place])
    slack = 0 if factor == 1 else 1  # what rounding each size up to its bucket can cost
    sums = (np.sum(choice, 0) for choice in product(*groups))
    assert all(loss <= other + 1e-9 for total, other in sums if (total + slack) * factor <= knapsack.sizes[place])
