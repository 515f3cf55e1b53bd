"""What the build tells the runner, and how the two call a compiled program."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from pipeline.models.decoder import Model
from pipeline.models.mixers import Attending, DeltaNet, Mixer
from pipeline.records import Dtype, Record

CHUNK = 512  # the most tokens in one pass of a prefill
ENTRY_FILE = "weights/entry.safetensors"
HEAD_FILE = "weights/head.safetensors"
Weights = dict[str, Tensor]


def layer_file(layer: int) -> str:
    return f"weights/layer-{layer}.safetensors"


def program_file(name: str) -> str:
    return f"programs/{name}.pt2"


class Setup(Record):
    """What the programs of an engine are compiled for. Only the cache may differ between layers."""

    device: str
    dtype: Dtype
    fp8_cache: bool
    cache_shape: tuple[int, int, int, int, int]  # of one layer: keys and values, slots, kv_heads, tokens, head_dim
    parts: int  # of the residual stream in a decode step; see `linears.project`
    recurrent: bool = False  # the cache is a state; see `recurrent.py`

    @property
    def cuda(self) -> bool:
        return self.device == "cuda"

    @property
    def few_rows(self) -> bool:
        """Whether the GPU's kernels are tuned for a small batch, at the cost of a large one."""
        return self.cuda and self.cache_shape[1] <= 16

    @property
    def compute(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def cache_type(self) -> torch.dtype:
        if self.recurrent:
            return torch.float32
        return torch.float8_e4m3fn if self.fp8_cache and self.cuda else self.compute

    @property
    def rotated_pairs(self) -> int:
        """The width of `LayerInputs.rotation`."""
        return 1 if self.recurrent else self.cache_shape[4] // 2

    def by_layer(self, model: Model) -> list["Setup"]:
        return [self._with_cache(block.mixer) for block in model.blocks] or [self] * model.layers

    def _with_cache(self, mixer: Mixer) -> "Setup":
        _, slots, _, tokens, _ = self.cache_shape
        if isinstance(mixer, Attending):
            return replace(self, cache_shape=(2, slots, mixer.kv_heads, tokens, max(mixer.head_dim, mixer.value_dim)))
        size = mixer.channels * (mixer.kernel - 1)
        if isinstance(mixer, DeltaNet):
            size += mixer.value_heads * mixer.key_dim * mixer.value_dim
        return replace(self, cache_shape=(2, slots, 1, 1, size), recurrent=True)


class Programs(Record):
    """The manifest's `details`."""

    version: Literal[1] = 1  # of the weight files and of the programs' inputs
    setup: Setup
    prefill: tuple[str, ...]  # the program of each layer
    decode: tuple[str, ...]
    lora_ranks: dict[str, int]  # by role
    tensor_types: dict[str, int]
    emulated: tuple[str, ...]


class LayerInputs(NamedTuple):
    """The inputs of a layer's program, between the residual stream and the weights."""

    cache: Tensor
    slots: Tensor  # int64 [rows]: where in the cache each row lives
    positions: Tensor  # int64 [rows, new]: where in its slot each token goes
    rotation: Tensor  # float32 [rows, new, 2, head_dim / 2]: RoPE's cosines and sines
    span: Tensor  # int64 0, 1, ... up to the longest row, which bounds attention on the CPU
    own_input: Tensor | None = None  # float32 [rows, new, width], for a block with a `layer_input`


@dataclass(frozen=True, kw_only=True)
class Unit:
    """A layer or the head. Units with one `kind` and tensors of the same shapes and types share a program.

    A layer is `function(stream, step, weights, setup, decoding)`, and returns the next stream: float32
    [parts, rows, new, hidden], whose sum over the parts is the residual. The head is `function(x, weights, setup)`,
    from float32 [tokens, hidden] to float32 logits.
    """

    kind: str
    function: Callable[..., Tensor]
    tensors: Weights
    decodes_apart: bool = False  # its arithmetic for one token is so much cheaper that a CPU gets two programs too
    own_input_width: int = 0
