"""A stateful decoder graph, written from the checkpoint with the opset API.

Its inputs are those that OpenVINO's own tools expect: `input_ids`, `attention_mask`, `position_ids` and `beam_idx`.
Norms, RoPE and attention follow the node patterns that the CPU plugin fuses; an unfused graph runs at half the speed.
"""

import openvino as ov
import openvino.opset13 as ops

from pipeline.console import track
from pipeline.engines.openvino.attention import AttentionWriter
from pipeline.engines.openvino.constants import Node, floats, ints, reshaped, soft_cap
from pipeline.engines.openvino.experts import routed_experts
from pipeline.engines.openvino.recurrent import delta_net, short_conv
from pipeline.engines.openvino.writer import ACTIVATIONS, Writer
from pipeline.models.decoder import LayerInputs
from pipeline.models.feed_forward import Experts, Mlp
from pipeline.models.mixers import DeltaNet, Mixer, ShortConv


class DecoderGraph:
    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.attention = AttentionWriter(writer)

    def model(self) -> ov.Model:
        writer = self.writer
        checkpoint = writer.checkpoint
        decoder = writer.decoder
        embedding = writer.matrix(checkpoint.embedding())
        x = ops.gather(embedding.decompressed(), writer.ids, ints(0))  # [batch, new, hidden]
        x = _times(x, decoder.embedding_gain * decoder.input_gain)
        if decoder.positions:
            x = ops.add(x, self._look_up(decoder.positions, writer.positions))
        layer_inputs = self._layer_inputs(x, decoder.layer_inputs) if decoder.layer_inputs else None
        for layer in track(range(decoder.layers), "Writing layers"):
            x = self._block(x, layer, layer_inputs)
        head = embedding if decoder.tied else writer.matrix(checkpoint.head())
        logits = ops.matmul(writer.norm(x, decoder.final_norm), head.decompressed(), False, True, name="head")
        logits = _times(logits, decoder.logit_gain)
        if decoder.logit_softcap:
            logits = soft_cap(logits, decoder.logit_softcap)
        logits.output(0).set_names({"logits"})
        return ov.Model([ops.result(logits)], writer.assigns, writer.inputs, "decoder")

    def _look_up(self, module: str, indices: Node) -> Node:
        return ops.gather(self.writer.matrix(self.writer.checkpoint.module(module)).decompressed(), indices, ints(0))

    def _layer_inputs(self, x: Node, given: LayerInputs) -> Node:
        """[batch, new, layers, width]"""
        writer = self.writer
        shape = (0, 0, writer.decoder.layers, given.width)
        projected = writer.product(x, writer.checkpoint.module(given.projection.module))
        normed = writer.norm(reshaped(_times(projected, writer.decoder.hidden**-0.5), *shape), given.norm, rank=4)
        embedded = _times(reshaped(self._look_up(given.embedding, writer.ids), *shape), given.width**0.5)
        return _times(ops.add(normed, embedded), 2**-0.5)

    def _block(self, x: Node, layer: int, layer_inputs: Node | None) -> Node:
        writer = self.writer
        block = writer.decoder.blocks[layer]
        mixed = self._mixer(writer.norm(x, block.mixer_norm), block.mixer, layer)
        x = ops.add(x, _times(writer.norm(mixed, block.mixer_post_norm), block.residual_gain))
        fed = self._ffn(writer.norm(x, block.ffn_norm), block.ffn, layer)
        x = ops.add(x, _times(writer.norm(fed, block.ffn_post_norm), block.residual_gain))
        if block.layer_input:
            gate = ACTIVATIONS[block.layer_input.activation](writer.linear(x, "layer_gate", layer))
            gated = ops.multiply(gate, ops.gather(layer_inputs, ints(layer), ints(2)))
            x = ops.add(x, writer.norm(writer.linear(gated, "layer_out", layer), block.layer_input.norm))
        return ops.multiply(x, writer.tensor(block.output_gain)) if block.output_gain else x

    def _mixer(self, x: Node, mixer: Mixer, layer: int) -> Node:
        if isinstance(mixer, DeltaNet):
            return delta_net(self.writer, x, mixer, layer)
        if isinstance(mixer, ShortConv):
            return short_conv(self.writer, x, mixer, layer)
        return self.attention.write(x, mixer, layer)

    def _ffn(self, x: Node, ffn: Mlp | Experts, layer: int) -> Node:
        if isinstance(ffn, Mlp):
            return self._mlp(x, ffn, layer)
        routed = routed_experts(self.writer, x, ffn)
        if ffn.shared is None:
            return routed
        shared = self._mlp(x, ffn.shared, layer)
        if ffn.shared_gate:
            shared = ops.multiply(shared, ops.sigmoid(self.writer.linear(x, "shared_gate", layer)))
        return ops.add(routed, shared)

    def _mlp(self, x: Node, mlp: Mlp, layer: int) -> Node:
        linear = self.writer.linear
        activate = ACTIVATIONS[mlp.activation]
        up = linear(x, "up", layer)
        inner = ops.multiply(activate(linear(x, "gate", layer)), up) if mlp.gate else activate(up)
        return linear(inner, "down", layer)


def _times(x: Node, gain: float) -> Node:
    return x if gain == 1 else ops.multiply(x, floats(gain))
