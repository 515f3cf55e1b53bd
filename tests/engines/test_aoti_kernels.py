"""The Triton kernels against plain torch, at sizes that fit no tile.

Without a GPU, `test_aoti_interpreted.py` runs this file under Triton's interpreter.
"""

from dataclasses import replace

import pytest
import torch

from pipeline.checkpoints.linear import Linear, round_to
from pipeline.engines.aoti.attention import attend, attention_settings
from pipeline.engines.aoti.cuda_graph import StepGraph
from pipeline.engines.aoti.linears import fused_gate, pack, place, project, project_routed
from pipeline.engines.aoti.plan import LayerInputs, Setup
from pipeline.engines.aoti.routing import by_pair, by_tile
from tests.support import triton_interpreter
from tests.support.triton_interpreter import INTERPRETED

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
pytestmark = [] if INTERPRETED else needs_gpu
DEVICE = "cpu" if INTERPRETED else "cuda"
SETUP = (triton_interpreter.KernelsOnTheCpu if INTERPRETED else Setup)(
    device=DEVICE, dtype="bfloat16", fp8_cache=False, cache_shape=(2, 3, 2, 1200, 96), parts=4
)
# Relative error: a few roundings of the compute type.
TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}
# The interpreter takes milliseconds for each step of each block.
PAST, TOKENS, PARTS = (90, 2, [None]) if INTERPRETED else (1090, 19, [None, 1, 8])


@pytest.fixture(autouse=INTERPRETED)
def interpreter(monkeypatch):
    triton_interpreter.fill_gaps(monkeypatch)


def error(expected, actual):
    return float((actual.cpu() - expected).norm() / expected.norm())


def random_linear(kind, rows, columns, group=64):
    return Linear(
        kind=kind,
        values=torch.randint(-8, 8, (rows, columns)).to(
            {"float": torch.float32, "fp8": torch.float8_e4m3fn}.get(kind, torch.int8)
        ),
        scales=None if kind == "float" else torch.rand(rows, columns // group if kind == "int4" else 1),
        bias=30 * torch.randn(rows),
        input_scale=torch.tensor(2.0**-8) if kind == "fp8" else None,
    )


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("kind", ["float", "int8", "int4", "fp8"])
def test_the_product_equals_float64(kind, dtype):
    torch.manual_seed(0)
    setup, rows, columns = replace(SETUP, dtype=dtype), 208, 576
    linear = random_linear(kind, rows, columns)
    weights = place(pack("layer", linear, setup.compute), setup)
    for tokens, decoding in ((1, True), (19, True), (19, False)):
        x, residual = torch.randn(tokens, 1, columns), 30 * torch.randn(tokens, 1, rows)
        seen = round_to("fp8", x, linear.input_scale) if kind == "fp8" else x
        expected = seen.double() @ linear.dequantize(torch.float64).T + linear.bias + residual
        actual = project(x.to(DEVICE), weights, "layer", setup, decoding, residual.to(DEVICE)).sum(0)
        assert error(expected, actual) < TOLERANCE[dtype]
    if dtype != "float32":
        gate, up = (expected - residual).chunk(2, -1)
        weights = place(pack("gate_up", linear, setup.compute), setup)
        inner = torch.nn.functional.silu(gate) * up
        if dtype == "bfloat16":  # these outputs would overflow float16
            assert error(inner, fused_gate(x.to(DEVICE), weights, setup).float()) < 2 * TOLERANCE[dtype]
        scale = inner.abs().max().float() / 600  # so that some are clamped
        rounded = fused_gate(x.to(DEVICE), weights | {"down.input_scale": scale.to(DEVICE)}, setup)
        assert error(round_to("fp8", inner, scale), rounded.float() * scale) < 0.04


@pytest.mark.parametrize(
    ("kind", "rows", "columns", "group", "slots"),
    [
        ("int4", 8200, 640, 128, 3),
        ("int4", 200, 4224, 128, 3),
        ("int4", 200, 4128, 32, 3),
        ("int4", 200, 256, 128, 3),
        ("int4", 200, 576, 32, 17),
        ("fp8", 200, 3072, None, 3),
        pytest.param("float", 17000, 320, None, 3, marks=needs_gpu),
    ],
)
def test_each_tiling_equals_float64_in_any_number_of_parts(kind, rows, columns, group, slots):
    torch.manual_seed(0)
    setup = replace(SETUP, cache_shape=(2, slots, 2, 1200, 96))
    linear = random_linear(kind, rows, columns, group)
    weights = place(pack("layer", linear, setup.compute), setup)
    x = torch.randn(TOKENS, 1, columns)
    seen = round_to("fp8", x, linear.input_scale) if kind == "fp8" else x
    expected = seen.double() @ linear.dequantize(torch.float64).T + linear.bias
    for parts in PARTS:
        actual = project(x.to(DEVICE), weights, "layer", setup, True, parts=parts).sum(0)
        assert error(expected, actual) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize("kind", ["float", "int8", "int4", "fp8"])
def test_each_pair_is_multiplied_by_its_own_expert(kind):
    torch.manual_seed(0)
    count, rows, columns = 5, 208, 576
    experts = [random_linear(kind, rows, columns) for _ in range(count)]
    packed = [pack("gate_up", expert, SETUP.compute) for expert in experts]
    stored = {
        name: torch.stack([one[name] for one in packed]) if first.ndim else first for name, first in packed[0].items()
    }
    weights = place(stored, SETUP)
    for tokens, route in (
        (3, by_pair),
        (1, lambda chosen: by_tile(chosen, count)),
        (70, lambda chosen: by_tile(chosen, count)),
    ):
        x = torch.randn(tokens, columns)
        chosen = torch.rand(tokens, count - 1).argsort(1)[:, :2]  # the last expert gets no token
        seen = round_to("fp8", x, experts[0].input_scale) if kind == "fp8" else x
        pairs = [(seen[token], experts[index]) for token in range(tokens) for index in chosen[token]]
        expected = torch.stack([expert.dequantize() @ row + expert.bias for row, expert in pairs])
        routing = route(chosen.to(DEVICE))
        assert error(expected, project_routed(x.to(DEVICE), weights, "gate_up", SETUP, routing)) < TOLERANCE["bfloat16"]
        gate, up = expected.chunk(2, -1)
        inner = fused_gate(x.to(DEVICE), weights, SETUP, routing).float()
        assert error(torch.nn.functional.silu(gate) * up, inner) < 2 * TOLERANCE["bfloat16"]


@pytest.mark.parametrize(
    ("dtype", "fp8", "window", "softcap"),
    [("float32", False, None, 0), ("float32", True, 70, 5), ("bfloat16", True, None, 0), ("float16", False, 70, 0)],
)
@pytest.mark.parametrize("heads", [2, 6])
def test_attention_equals_the_cpu_and_reads_only_the_live_cache(heads, dtype, fp8, window, softcap):
    torch.manual_seed(0)
    gpu = replace(SETUP, dtype=dtype, fp8_cache=fp8)
    cpu = Setup.parse(gpu.plain() | {"device": "cpu", "dtype": "float32"})
    caches = [torch.full(gpu.cache_shape, torch.nan).to(one.device, one.cache_type) for one in (cpu, gpu)]
    settings = attention_settings(0.1, window, (0.5, 0.25))
    sinks = 3 * torch.randn(heads) if window else None
    for slots, positions, decoding in (
        ([1], [range(PAST)], False),
        ([1], [range(PAST, PAST + 11)], False),
        ([2], [[0]], False),
        ([2, 1, 0], [[1], [PAST + 11], [0]], True),
        ([1], [[PAST + 12]], True),
    ):
        positions = torch.tensor(positions)
        qkv = torch.randn(2 if decoding else 1, *positions.shape, heads + 4, 96)
        angles = 6 * torch.rand(*positions.shape, 48)
        rest = [torch.tensor(slots), positions, torch.stack([angles.cos(), angles.sin()], 2), torch.arange(PAST + 13)]
        expected = attend(qkv, LayerInputs(caches[0], *rest), settings, cpu, decoding, softcap, sinks)
        step = LayerInputs(caches[1], *(tensor.to(DEVICE) for tensor in rest))
        actual = attend(
            qkv.to(DEVICE), step, settings.to(DEVICE), gpu, decoding, softcap, sinks.to(DEVICE) if window else None
        )
        # A last-bit difference now and then tips a key into the next FP8 value.
        assert error(expected, actual) < max(TOLERANCE[dtype], 1e-3 * fp8)
    scale = actual.abs().max() / 600  # so that some are clamped
    rounding = (sinks.to(DEVICE) if window else None, torch.float8_e4m3fn, scale)
    rounded = attend(qkv.to(DEVICE), step, settings.to(DEVICE), gpu, True, softcap, *rounding)
    assert error(round_to("fp8", actual, scale).cpu(), rounded.float() * scale) < 0.01


@pytest.mark.parametrize("scale", [None, 0.005])
def test_the_norm_equals_torch(scale):
    from pipeline.engines.aoti.norm_kernel import rms_norm

    torch.manual_seed(0)
    stream, weight, eps = torch.randn(4, 3, 1, 576), torch.randn(576), torch.tensor(0.5)
    expected = torch.nn.functional.rms_norm(stream.sum(0), [576], weight, 0.5)
    rounding = (torch.float8_e4m3fn, torch.tensor(scale).to(DEVICE)) if scale else (torch.bfloat16, None)
    x, operand = rms_norm(stream.to(DEVICE), weight.to(DEVICE), eps.to(DEVICE), *rounding)
    assert error(stream.sum(0), x) < 1e-6
    expected = round_to("fp8", expected, torch.tensor(scale)) if scale else expected
    assert error(expected, operand.float() * (scale or 1)) < 5e-3


@needs_gpu
@pytest.mark.parametrize("kind", ["float", "int4", "fp8"])
def test_kernels_that_start_early_change_no_bit(kind):
    from pipeline.engines.aoti.norm_kernel import rms_norm

    torch.manual_seed(0)
    hidden, layers = 2048, 20
    weights = place(pack("layer", random_linear(kind, hidden, hidden), SETUP.compute), SETUP)
    gain, eps, table = (
        torch.randn(hidden).to(DEVICE),
        torch.tensor(0.5).to(DEVICE),
        torch.randn(9, 4, 1, 1, hidden).to(DEVICE),
    )
    operand = (torch.float8_e4m3fn, weights["layer.input_scale"]) if kind == "fp8" else (SETUP.compute, None)

    def step(inputs):
        stream = table[inputs[0]].squeeze(0)
        for _ in range(layers):
            x, normed = rms_norm(stream, gain, eps, *operand)
            stream = project(normed, weights, "layer", SETUP, True, x)
        return stream.sum(0).flatten(1)

    graph = StepGraph(step, [[0]] * 4, None, 100)
    assert graph.early_kernels == (2 * layers - 1 if torch.cuda.get_device_capability() >= (9, 0) else 0)
    for token in [*range(9)] * 5:
        inputs = [[token], [0], [0], [0]]
        assert torch.equal(torch.tensor(graph.run(inputs)), step(torch.tensor(inputs).to(DEVICE)).cpu())


@needs_gpu
@pytest.mark.parametrize(("detour", "ahead"), [(None, 1), (12, 0)])
def test_steps_started_on_a_guess_change_no_logit_and_stay_in_the_cache(detour, ahead):
    torch.manual_seed(0)
    table, room = torch.randn(50, 50, device="cuda"), 20
    cache = torch.full((3, room + 1), -1, device="cuda")

    def step(inputs):
        cache[inputs[1], inputs[2]] = inputs[0]
        return table[(inputs[0] + inputs[3]) % 50]

    ids = [1, 2, 3]
    graph = StepGraph(step, [ids, [0, 1, 2], [0] * 3, [0] * 3], None, room)
    for position in range(room):
        logits = graph.run([ids, [0, 1, 2], [position] * 3, [position] * 3])
        assert cache[:, position].tolist() == ids
        assert torch.equal(torch.tensor(logits), table[(torch.tensor(ids) + position) % 50].cpu())
        ids = (logits.argmin(-1) if position == detour else logits.argmax(-1)).tolist()
        if position == 17:
            assert int((cache[0] >= 0).sum()) == position + 1 + ahead
    assert cache[:, room].tolist() == [-1] * 3
