"""A mixture of experts in the graph. The plugin multiplies by the chosen ones alone, and keeps them compressed."""

import openvino.opset13 as ops
from openvino.opset17 import grouped_matmul

from pipeline.checkpoints.linear import Linear
from pipeline.engines.openvino.constants import Node, floats, ints, reshaped
from pipeline.engines.openvino.writer import ACTIVATIONS, Writer
from pipeline.models.feed_forward import Experts


def routed_experts(writer: Writer, x: Node, experts: Experts) -> Node:
    """[batch, new, hidden], and the same. Each pair of a token and a choice is a row, in the order of the experts."""
    choices = experts.router.chosen
    chosen, weights = _route(writer, x, experts)
    pairs = reshaped(chosen, -1)
    count = ops.gather(ops.shape_of(pairs), ints(0), ints(0))
    owners, order = ops.topk(pairs, count, 0, "min", "value", "i64").outputs()
    owned = ops.less_equal(ops.unsqueeze(pairs, ints(0)), ints([[index] for index in range(experts.count)]))
    ends = ops.reduce_sum(ops.convert(owned, "i32"), ints([1]), False)

    def product(rows: Node, stored: Linear) -> Node:
        y = grouped_matmul(rows, writer.matrix(stored, experts=experts.count).decompressed(), ends)
        if stored.bias is None:
            return y
        return ops.add(y, ops.gather(floats(stored.bias.view(experts.count, -1)), owners, ints(0)))

    stored = writer.checkpoint.routed(experts)
    rows = ops.gather(reshaped(x, -1, experts.hidden), ops.divide(order, ints(choices)), ints(0))
    outputs = product(_gated(product(rows, stored["gate"]), product(rows, stored["up"]), experts), stored["down"])
    places = ops.scatter_update(order, order, ops.range(ints(0), count, ints(1), "i64"), ints(0))
    by_token = reshaped(ops.gather(outputs, places, ints(0)), -1, choices, experts.hidden)
    mixed = ops.reduce_sum(ops.multiply(by_token, ops.unsqueeze(weights, ints(2))), ints([1]), False)
    return ops.reshape(mixed, ops.shape_of(x), False)


def _gated(gate: Node, up: Node, experts: Experts) -> Node:
    clamp = experts.clamp
    if clamp is None:
        return ops.multiply(ACTIVATIONS[experts.activation](gate), up)
    gate = ops.swish(ops.minimum(gate, floats(clamp.limit)), floats(clamp.slope))
    return ops.multiply(gate, ops.add(ops.clamp(up, -clamp.limit, clamp.limit), floats(1)))


def _route(writer: Writer, x: Node, experts: Experts) -> tuple[Node, Node]:
    """The chosen experts and their weights, as [tokens, choices]."""
    router = experts.router
    logits = reshaped(writer.product(x, writer.checkpoint.module(router.scores.module), exact=True), -1, experts.count)
    scores = ops.softmax(logits, 1) if router.scoring == "softmax" else ops.sigmoid(logits)
    ranked = ops.add(scores, writer.tensor(router.choice_bias, 1, -1)) if router.choice_bias else scores
    if router.groups > 1:
        grouped = reshaped(ranked, -1, router.groups, experts.count // router.groups)
        worth = ops.reduce_sum(_best(grouped, 2)[0], ints([2]), False)
        kept = ops.one_hot(_best(worth, router.chosen_groups)[1], ints(router.groups), floats(1), floats(0), -1)
        shut = ops.multiply(ops.subtract(floats(1), ops.reduce_sum(kept, ints([1]), False)), floats(-1e30))
        ranked = reshaped(ops.add(grouped, ops.unsqueeze(shut, ints(2))), -1, experts.count)
    chosen = _best(ranked, router.chosen)[1]
    weights = ops.gather_elements(scores, chosen, 1)
    if router.normalize:
        weights = ops.divide(weights, ops.add(ops.reduce_sum(weights, ints([1]), True), floats(1e-20)))
    return chosen, ops.multiply(weights, floats(router.gain))


def _best(x: Node, count: int) -> list[Node]:
    """The highest values along the last axis, and their indices."""
    return ops.topk(x, ints(count), -1, "max", "value", "i64").outputs()
