"""Recurrent layers in the graph. Padding comes only before a row's first token, so it is made to leave a state of 0."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.engines.openvino.constants import F32, Node, floats, ints, reshaped, split, swap_axes
from pipeline.engines.openvino.writer import Writer
from pipeline.models.mixers import DeltaNet, ShortConv

_END = np.iinfo(np.int64).max


def short_conv(writer: Writer, x: Node, mixer: ShortConv, layer: int) -> Node:
    b, c, y = split(writer.linear(x, "conv_in", layer), 2, *[mixer.channels] * 3)
    mixed = _convolved(writer, ops.multiply(b, y), mixer, mixer.tensors["conv"], layer)
    if "conv_bias" in mixer.tensors:
        mixed = ops.add(mixed, writer.tensor(mixer.tensors["conv_bias"], 1, 1, -1))
    return writer.linear(ops.multiply(c, mixed), "conv_out", layer)


def delta_net(writer: Writer, x: Node, mixer: DeltaNet, layer: int) -> Node:
    heads = mixer.value_heads
    keys = mixer.key_heads * mixer.key_dim
    mixed = _convolved(writer, writer.linear(x, "delta_qkv", layer), mixer, mixer.tensors["delta_conv"], layer)
    q, k, v = split(ops.swish(mixed), 2, keys, keys, mixer.o.columns)
    v = reshaped(v, 0, 0, heads, mixer.value_dim)
    steps = ops.add(writer.linear(x, "delta_a", layer), writer.tensor(mixer.tensors["step_bias"], 1, 1, -1))
    rates = ops.negative(ops.exp(writer.tensor(mixer.tensors["log_rate"], 1, 1, -1)))
    log_decay = ops.multiply(ops.softplus(steps), rates)
    beta = ops.sigmoid(writer.linear(x, "delta_b", layer))
    past, keep = writer.state(f"delta.{layer}", [heads, mixer.key_dim, mixer.value_dim])
    output, state = _delta_rule(_unit_heads(q, mixer), _unit_heads(k, mixer), v, log_decay, beta, past, mixer)
    keep(reshaped(state, 0, 0, 0, 0))  # `assign` takes a node, and not one of several outputs
    normed = reshaped(writer.norm(output, mixer.norm, rank=4), 0, 0, mixer.o.columns)
    return writer.linear(ops.multiply(normed, ops.swish(writer.linear(x, "delta_z", layer))), "delta_out", layer)


def _convolved(writer: Writer, x: Node, mixer: ShortConv | DeltaNet, weight: str, layer: int) -> Node:
    """[batch, new, channels], and the same. The state is the last inputs."""
    new = ops.gather(ops.shape_of(writer.ids), ints([1]), ints(0))
    real = ops.slice(writer.mask, ops.negative(new), ints([_END]), ints([1]), ints([1]))
    x = ops.multiply(x, ops.unsqueeze(ops.convert(real, F32), ints(2)))
    past, keep = writer.state(f"conv.{layer}", [mixer.channels, mixer.kernel - 1])
    whole = ops.concat([past, swap_axes(x, rank=3)], 2)
    keep(ops.slice(whole, ints([1 - mixer.kernel]), ints([_END]), ints([1]), ints([2])))
    filters = writer.tensor(weight, mixer.channels, 1, 1, mixer.kernel)
    return swap_axes(ops.group_convolution(whole, filters, [1], [0], [0], [1]), rank=3)


def _unit_heads(x: Node, mixer: DeltaNet) -> Node:
    """Queries or keys, as [batch, new, value_heads, key_dim] of unit length."""
    owners = np.arange(mixer.value_heads) // (mixer.value_heads // mixer.key_heads)
    x = ops.gather(reshaped(x, 0, 0, mixer.key_heads, mixer.key_dim), ints(owners.tolist()), ints(2))
    length = ops.sqrt(ops.add(ops.reduce_sum(ops.multiply(x, x), ints(-1), True), floats(mixer.unit_eps)))
    return ops.multiply(x, ops.divide(floats(1), length))


def _delta_rule(
    q: Node, k: Node, v: Node, log_decay: Node, beta: Node, past: Node, mixer: DeltaNet
) -> tuple[Node, Node]:
    """The output [batch, new, heads, value_dim] and the new state.

    It is a loop over the tokens, in the one form that the plugin replaces with its own kernel.
    """
    key_dim = ops.convert(ops.gather(ops.shape_of(q), ints(3), ints(0)), F32)  # a constant would not be recognized
    sequences = [ops.divide(swap_axes(q), ops.power(key_dim, floats(0.5))), swap_axes(k), swap_axes(v)]
    sequences += [swap_axes(log_decay, rank=3), swap_axes(beta, rank=3)]
    blank = ops.broadcast(floats(0), ops.shape_of(sequences[2]))
    body = _one_token(mixer)
    _, *tokens, state, outputs = body.get_parameters()
    _, next_state, next_outputs = (result.output(0) for result in body.get_results())
    new = ops.gather(ops.shape_of(v), ints(1), ints(0))
    loop = ops.loop(new.output(0), ops.constant(True).output(0))
    loop.set_function(body)
    loop.set_special_body_ports([0, 0])
    for token, sequence in zip(tokens, sequences, strict=True):
        loop.set_sliced_input(token, sequence.output(0), 0, 1, 1, -1, 2)
    loop.set_merged_input(state, past.output(0), next_state)
    loop.set_merged_input(outputs, blank.output(0), next_outputs)
    output = loop.get_iter_value(next_outputs, -1)
    last_state = loop.get_iter_value(next_state, -1)
    loop.validate_and_infer_types()
    return swap_axes(output), last_state


def _one_token(mixer: DeltaNet) -> ov.Model:
    heads = mixer.value_heads
    step = ops.parameter([], ov.Type.i64)
    q, k, v = (ops.parameter([-1, heads, 1, size], F32) for size in (mixer.key_dim, mixer.key_dim, mixer.value_dim))
    log_decay, beta = (ops.parameter([-1, heads, 1], F32) for _ in range(2))
    state = ops.parameter([-1, heads, mixer.key_dim, mixer.value_dim], F32)
    outputs = ops.parameter([-1, heads, -1, mixer.value_dim], F32)

    def column(x: Node) -> Node:
        return ops.unsqueeze(ops.squeeze(x, ints(2)), ints(-1))

    decayed = ops.multiply(state, ops.unsqueeze(ops.exp(log_decay), ints(-1)))
    key = column(k)
    recalled = ops.reduce_sum(ops.multiply(decayed, key), ints(-2), False)
    correction = ops.multiply(ops.subtract(ops.squeeze(v, ints(2)), recalled), beta)
    next_state = ops.add(decayed, ops.multiply(key, ops.unsqueeze(correction, ints(-2))))
    output = ops.reduce_sum(ops.multiply(next_state, column(q)), ints(-2), True)
    next_outputs = ops.scatter_update(outputs, ops.unsqueeze(step, ints(0)), output, ints(2))
    return ov.Model([ops.constant(True), next_state, next_outputs], [step, q, k, v, log_decay, beta, state, outputs])
