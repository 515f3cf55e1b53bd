"""Gives the modules that read one input a common smoothing and input scale, and moves AWQ's into the norm before them.

ModelOpt's export would find such modules by running the model. It would miss experts that the run does not reach, and
routers, which read the same norm. It would also undo the clipping.
"""

from typing import Any

import torch
from modelopt.torch.export.quant_format import FUSION_FREE_FORMATS
from modelopt.torch.export.quant_utils import get_quantization_format, preprocess_linear_fusion
from torch import Tensor

from pipeline.models.decoder import Decoder
from pipeline.models.pieces import Norm, Siblings


def join_siblings(model: Any, decoder: Decoder, *, fold: bool) -> dict[str, Tensor]:
    """Returns the folds: for each module whose input now arrives smoothed, the factors on it.

    Routed experts have none of their own there. Theirs is the router's.
    """
    folds: dict[str, Tensor] = {}
    for block in decoder.blocks:
        listed = {projection.module for projection in block.dense_modules}
        if block.experts:
            listed.add(block.experts.router.scores.module)
            _share_input_scale([model.get_submodule(expert.down.module) for expert in block.experts.routed])
        for siblings in block.siblings:
            layers = [model.get_submodule(name) for name in siblings.quantized]
            if len(layers) > 1 and get_quantization_format(layers[0]) not in FUSION_FREE_FORMATS:
                preprocess_linear_fusion(layers)
            _share_input_scale(layers)
            if fold and siblings.norm and layers[0].input_quantizer.pre_quant_scale is not None:
                factors = _fold(model, siblings.norm, siblings)
                folds |= {name: factors.cpu().clone() for name in siblings.modules if name in listed}
    return folds


def _share_input_scale(layers: list[Any]) -> None:
    """Each expert has seen other tokens, and engines round an input once for all of them."""
    quantizers = [layer.input_quantizer for layer in layers]
    if quantizers[0].is_enabled and quantizers[0].amax is not None:
        peak = torch.stack([quantizer.amax for quantizer in quantizers]).amax(0)
        for quantizer in quantizers:
            quantizer.amax = peak


def _fold(model: Any, norm: Norm, siblings: Siblings) -> Tensor:
    factors = model.get_submodule(siblings.quantized[0]).input_quantizer.pre_quant_scale.float()
    module = model.get_submodule(norm.module)
    # In 16 bits, a weight near -1 would lose most of what is left of it after the offset.
    dtype = torch.float32 if norm.offset else module.weight.dtype
    module.weight.data = ((module.weight.float() + norm.offset) * factors - norm.offset).to(dtype)
    if getattr(module, "bias", None) is not None:
        module.bias.data = (module.bias * factors).to(dtype)
    quantized = set(siblings.quantized)
    for name in siblings.modules:
        layer = model.get_submodule(name)
        if name in quantized:
            del layer.input_quantizer._pre_quant_scale
            layer.fused_with_prequant = True  # so ModelOpt still exports it as AWQ
        else:
            layer.weight.data = (layer.weight / factors).to(layer.weight.dtype)
    return factors
