"""Compiles units into packages, once for each kind."""

import hashlib
import json
import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from filelock import FileLock
from torch import Tensor
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor.choices import InductorChoices
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._inductor.utils import fresh_cache
from torch._inductor.virtualized import V
from torch.export import Dim

from pipeline import machine
from pipeline.console import working
from pipeline.engines.aoti.engine import MOST_ROWS
from pipeline.engines.aoti.linears import in_order, place
from pipeline.engines.aoti.plan import CHUNK, LayerInputs, Setup, Unit, Weights, program_file
from pipeline.files import sha256


class _Program(torch.nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, inputs: list[Tensor], weights: list[Tensor]) -> Tensor:
        return self.function(inputs, weights)


class _OnePassNorms(InductorChoices):
    """Inductor reads a row of more than 1024 twice to normalise it, which doubles the time of so short a kernel."""

    @staticmethod
    def should_use_persistent_reduction(features: Any, cooperative_reduction: bool) -> bool:
        return V.graph.sizevars.statically_known_leq(features.reduction_numel, 8192)


class Compiler:
    """Writes programs into an engine folder.

    A program holds no weights, so other builds often need the same one. Packages are therefore also kept in
    Inductor's cache folder, under a digest of everything that they depend on.
    """

    def __init__(self, output: Path, setup: Setup, hidden: int) -> None:
        self.output = output
        self.setup = setup
        self.hidden = hidden
        self._names: dict[str, str] = {}
        self._context = [
            setup.dtype,
            setup.few_rows,
            hidden,
            machine.versions("torch", "triton", "transformers"),
            machine.hardware(setup.device).plain(),
            [sha256(path) for path in sorted(Path(__file__).parent.glob("*.py"))],
        ]

    def layer(self, unit: Unit, lora: Weights, setup: Setup) -> tuple[str, str]:
        """The names of the programs for prefill and for decoding. On a CPU they are mostly one."""
        weights = place(unit.tensors, setup) | lora
        if not (setup.cuda or unit.decodes_apart):
            return (self._layer("layer", unit, weights, setup, rows=True, new=True),) * 2
        return (
            self._layer("prefill", unit, weights, setup, rows=False, new=True),
            self._layer("decode", unit, weights, setup, rows=True, new=False),
        )

    def head(self, unit: Unit) -> None:
        weights = place(unit.tensors, self.setup)

        def function(inputs: list[Tensor], values: list[Tensor]) -> Tensor:
            return unit.function(inputs[0], dict(zip(sorted(weights), values, strict=True)), self.setup)

        x = torch.zeros(2, self.hidden, device=self.setup.device)
        tokens = Dim("tokens", min=1, max=max(CHUNK, MOST_ROWS))
        self._compile("head", self._digest("head", unit, weights, None), function, [x], [{0: tokens}], weights)

    def _layer(self, job: str, unit: Unit, weights: Weights, setup: Setup, *, rows: bool, new: bool) -> str:
        """`rows` and `new` say which of those two counts may be other than 1."""
        digest = self._digest(job, unit, weights, setup)
        if digest in self._names:
            return self._names[digest]
        decoding = not new
        name = self._names[digest] = f"{job}-{sum(known.startswith(job) for known in self._names.values())}"

        def function(inputs: list[Tensor], values: list[Tensor]) -> Tensor:
            named = dict(zip(sorted(weights), values, strict=True))
            return unit.function(inputs[0], LayerInputs(*inputs[1:]), named, setup, decoding)

        _, slots, _, length, _ = self.setup.cache_shape
        # Inductor tunes its kernels for the sizes of the example.
        counts = (2 if rows else 1, 128 if new else 1)
        with torch.device(setup.device):
            inputs = [
                torch.zeros(setup.parts if decoding else 1, *counts, self.hidden),
                torch.empty(setup.cache_shape, dtype=setup.cache_type),
                torch.zeros(counts[0], dtype=torch.int64),
                torch.zeros(counts, dtype=torch.int64),
                torch.zeros(*counts, 2, setup.rotated_pairs),
                torch.arange(1 if setup.cuda else 200),
            ]
        row = Dim("rows", min=1, max=max(slots, 4)) if rows else Dim.STATIC
        token = Dim("new", min=1, max=CHUNK) if new else Dim.STATIC
        span = Dim.STATIC if setup.cuda else Dim("span", min=1, max=max(length, CHUNK))
        shapes = [{1: row, 2: token}, None, {0: row}, {0: row, 1: token}, {0: row, 1: token}, {0: span}]
        if unit.own_input_width:
            inputs.append(torch.zeros(*counts, unit.own_input_width, device=setup.device))
            shapes.append({0: row, 1: token})
        self._compile(name, digest, function, inputs, shapes, weights)
        return name

    def _digest(self, job: str, unit: Unit, weights: Weights, setup: Setup | None) -> str:
        types = {name: (tensor.shape, str(tensor.dtype)) for name, tensor in weights.items()}
        facts = [self._context, job, unit.kind, types, setup and [setup.plain(), self.setup.cache_shape]]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()

    @torch.no_grad()
    def _compile(
        self,
        name: str,
        digest: str,
        function: Callable[..., Tensor],
        inputs: list[Tensor],
        shapes: Sequence[Any],
        weights: Weights,
    ) -> None:
        kept = Path(cache_dir()) / "enginesmith" / f"{digest}.pt2"
        kept.parent.mkdir(exist_ok=True)
        with FileLock(kept.with_suffix(".lock")):
            if not kept.exists():
                # Builds that run side by side would overwrite each other's files in a shared folder.
                with (
                    working(f"Compiling {name}"),
                    fresh_cache(),
                    V.set_choices_handler(_OnePassNorms()),
                    _pure_assembly(),
                ):
                    exported = torch.export.export(
                        _Program(function),
                        (inputs, in_order(weights)),
                        dynamic_shapes=(list(shapes), [None] * len(weights)),
                        strict=False,
                    )
                    partial = kept.with_name(f"{digest}-partial.pt2")
                    torch._inductor.aoti_compile_and_package(
                        exported, package_path=str(partial), inductor_configs=_inductor_settings(self.setup)
                    )
                partial.replace(kept)
        target = self.output / program_file(name)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(kept, target)


def _pure_assembly() -> AbstractContextManager[Any]:
    """torch takes a kernel with one of our `hints` to write to all of its arguments, and would copy the weights."""
    operation = triton_kernel_wrap.Op
    return patch.object(
        triton_kernel_wrap, "Op", lambda *values, **named: replace(operation(*values, **named), is_pure=True)
    )


def _inductor_settings(setup: Setup) -> dict[str, Any]:
    return {
        # The wrapper only launches kernels, and optimising it would be most of the build.
        "aot_inductor.compile_wrapper_opt_level": "O0",
        # Otherwise Inductor compiles and loads a trial program for each vector extension, even for a GPU.
        "cpp.vec_isa_ok": not setup.cuda,
        "cpp.dynamic_threads": True,
        # Sums over parts and splits are unrolled, so that they fuse into the kernel that reads them.
        "unroll_reductions_threshold": 17,
        # Padding would copy a weight at every call.
        "shape_padding": False,
        # A pool of workers takes longer to start than these few kernels take to compile.
        "compile_threads": 1,
    }
