"""PEFT adapters as the GGUF files that llama.cpp applies at run time."""

from collections.abc import Sequence
from pathlib import Path

import gguf
import torch
from safetensors.numpy import load_file, save_file

from pipeline.engines.jobs import LORA, load_adapters
from pipeline.engines.llama_cpp.folding import RowGains
from pipeline.engines.llama_cpp.layout import LAYOUTS
from pipeline.engines.llama_cpp.names import linear_names
from pipeline.engines.llama_cpp.tensors import add_floats, writing
from pipeline.models.decoder import Decoder

_GAINS_FILE = "gains.safetensors"


def keep_gains(gains: RowGains, engine_folder: Path) -> None:
    """For `convert_adapters`, which may be given another adapter long after the checkpoint is gone."""
    save_file(gains.gains, engine_folder / LORA / _GAINS_FILE)


def convert_adapters(
    engine_folder: Path, decoder: Decoder, sources: Sequence[Path], outputs: Sequence[Path], float_type: str
) -> None:
    layout = LAYOUTS[decoder.family]
    gains = RowGains(decoder, load_file(engine_folder / LORA / _GAINS_FILE))
    for adapter, output in zip(load_adapters(engine_folder, decoder, sources), outputs, strict=True):
        with writing(output, layout.name) as writer:
            writer.add_type(gguf.GGUFType.ADAPTER)
            writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
            # Each module's own alpha / rank is in its B already. Zero tells llama.cpp to apply none.
            writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0.0)
            for layer, block in enumerate(decoder.blocks):
                for role, name in linear_names(layout, block).items():
                    if delta := adapter.delta(block.linears[role]):
                        delta = gains.delta(delta, role, layer)
                        for half, matrix in (("a", delta.a), ("b", delta.b)):
                            tensor = torch.from_numpy(matrix)
                            add_floats(writer, f"blk.{layer}.{name}.weight.lora_{half}", tensor, float_type)
