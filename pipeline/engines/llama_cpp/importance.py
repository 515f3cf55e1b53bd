"""The importance matrix that steers llama.cpp's own quantizer: for each column, the mean square of its input."""

import numpy as np
import torch
from safetensors.torch import load_file

from pipeline.checkpoints.info import IMPORTANCE_FILE
from pipeline.checkpoints.reader import Checkpoint
from pipeline.engines.llama_cpp.folding import RowGains
from pipeline.engines.llama_cpp.layout import LAYOUTS
from pipeline.engines.llama_cpp.names import ROUTED, linear_names

_FLOOR = 0.01  # of the median column's. A column that the text never uses is still rounded with some care.


def importance_matrix(checkpoint: Checkpoint, gains: RowGains) -> dict[str, np.ndarray]:
    """float32, by the name of a tensor in the file. Those of experts follow one another."""
    decoder = checkpoint.model.described()
    measured = load_file(checkpoint.folder / IMPORTANCE_FILE)
    by_module = {name: one + (_FLOOR * float(one.median()) or 1e-12) for name, one in measured.items()}
    by_tensor = {"output": by_module[decoder.head]}
    if decoder.tied:
        by_tensor["token_embd"] = by_module[decoder.head]
    for layer, block in enumerate(decoder.blocks):
        for role, name in linear_names(LAYOUTS[decoder.family], block).items():
            if (own := by_module.get(block.linears[role].modules[0])) is not None:
                by_tensor[f"blk.{layer}.{name}"] = gains.columns(own, role, layer)
        if block.experts:
            for role, name in ROUTED.items():
                modules = (expert.linears[role].modules[0] for expert in block.experts.routed)
                by_tensor[f"blk.{layer}.{name}"] = torch.cat([by_module[module] for module in modules])
    return {f"{name}.weight": one.contiguous().numpy() for name, one in by_tensor.items()}
