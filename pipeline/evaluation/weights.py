"""Holds each tensor of a checkpoint, and its config, to the original's: a lost layer can hide in a mean KL."""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pipeline.checkpoints.allowances import FLOAT, Allowance, allowance, excess
from pipeline.checkpoints.info import FOLDS_FILE
from pipeline.checkpoints.reader import Checkpoint
from pipeline.checkpoints.requantized import Requantized
from pipeline.console import track
from pipeline.errors import ArtifactError
from pipeline.evaluation.findings import Result, faults, worst
from pipeline.evaluation.plain_reader import PlainReader
from pipeline.formats import Method
from pipeline.models.decoder import Model
from pipeline.models.layered import Layered
from pipeline.models.loading import built_in_config, stored_tensors
from pipeline.models.separate_experts import separate_experts
from pipeline.results import Blame, Finding, NotRun

# Fields of a config that do not change what the model computes.
_INERT = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache", "*_token_id")
_OUTPUT_ROUNDING = 0.05  # by what share two ways to sum in bfloat16 may differ


def check_config(checkpoint: Checkpoint, original: Any) -> Finding:
    """The simulation is made from the checkpoint's config, and some engines are too."""
    ours = built_in_config(checkpoint.info.model_config).to_dict()
    wrong = [
        f"the checkpoint has {key}={ours.get(key)!r}, and the original {value!r}"
        for key, value in original.config.to_dict().items()
        if ours.get(key) != value and not any(fnmatchcase(key, pattern) for pattern in _INERT)
    ]
    return faults("weights.config", wrong, "the checkpoint's config is the original's", "quantization")


@torch.no_grad()
def check_checkpoint(checkpoint: Checkpoint, original: Layered) -> Result:
    """`original` has the merged adapters in it."""
    if checkpoint.info.recipe.rescales_inputs and not checkpoint.model.blocks:
        return NotRun(name="weights.modules", reason="the smoothing of a family that is not described cannot be undone")
    folds = _folds(checkpoint)
    shares: dict[str, float] = {}
    blame: Blame = "engine"
    for layer in track([None, *range(original.layers)], "Checking the weights", "parts"):
        model = original.model if layer is None else original.load(layer).view
        description = checkpoint.model.only(layer)
        if (wrong := worst("weights.modules", "share", _separate(description, model), "quantization")).value > 1:
            return wrong
        own = dict(_compare(checkpoint, description, model, folds))
        # The engine's writer reads as `checkpoint` does. If the files themselves are sound, the build is to blame.
        plain = _compare(PlainReader(checkpoint.folder), description, model, folds) if _exceed(own.items()) else ()
        blame = "quantization" if _exceed(plain) else blame
        shares |= own
        del model  # before the next is loaded
    if _exceed(shares.items()) and blame == "engine":
        return worst("weights.modules", "share", {f"as the build reads it, {key}": one for key, one in shares.items()})
    return worst("weights.modules", "share", shares, "quantization")


def _exceed(shares: Iterable[tuple[str, float]]) -> bool:
    return any(share > 1 for _, share in shares)


@torch.no_grad()
def check_requantized(engine: Checkpoint, checkpoint: Checkpoint, allowances: Mapping[str, Allowance]) -> Finding:
    """For an engine that rounds for itself: the modules in its own file, against the checkpoint's."""
    shares = {}
    for name, allowed in track(list(allowances.items()), "Checking the engine's weights"):
        share = excess(engine.module(name).dequantize(), checkpoint.module(name).dequantize(), allowed)
        shares[f"{name} in the engine's file, for {allowed.name}"] = share
    return worst("weights.engine", "share", shares)


def check_own_type(own: Requantized) -> Finding:
    """The allowances follow the types in the file, so they would pass a sound file of another type."""
    wrong = [] if own.file_type == own.asked_type else [f"the engine's file is {own.file_type}, not {own.asked_type}"]
    return faults("weights.type", wrong, f"the engine's file is {own.asked_type}")


def _separate(description: Model, original: Any) -> dict[str, float]:
    """The checkpoint was made with the same code, so each expert is first held to transformers' own, by its output."""
    described = [block.experts for block in description.blocks if block.experts]
    fused = [original.get_submodule(experts.module) for experts in described]
    shares = {"no experts": 0.0}
    for experts, theirs, ours in zip(described, fused, separate_experts(original, description), strict=True):
        x = torch.randn(experts.count, experts.hidden, generator=torch.Generator().manual_seed(0)).to(original.dtype)
        inputs = x, torch.arange(experts.count)[:, None], torch.ones_like(x[:, :1])
        expected = theirs(*inputs).float()
        errors = (ours(*inputs) - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)
        shares[f"the output of {experts.module}.{int(errors.argmax())}"] = float(errors.max()) / _OUTPUT_ROUNDING
    return shares


def _compare(
    checkpoint: Checkpoint, description: Model, original: Any, folds: dict[str, Tensor]
) -> Iterator[tuple[str, float]]:
    """For each tensor of a part of the original: a description, and its error as a share of what is allowed."""
    embedding = original.get_input_embeddings()
    head = original.get_output_embeddings()
    stored_embedding, stored_head = checkpoint.ends(*checkpoint.info.ends)
    ends = {embedding: stored_embedding, head: stored_head}
    norms = {norm.module: norm for block in description.blocks for norm in block.norms.values()}
    for name, module in original.named_modules():
        try:
            if isinstance(module, nn.Linear | Conv1D) or module is embedding:
                stored = ends.get(module, name)
                yield from _compare_matrix(checkpoint, stored, module, folds, head=stored == stored_head)
                continue
            for key, tensor in stored_tensors(module).items():
                found = checkpoint.tensor(f"{name}.{key}").float()
                expected = tensor.float()
                if name in norms:
                    found = found + norms[name].offset
                    expected = (expected + norms[name].offset) * folds.get(name, 1)
                elif key == "weight":  # a router is no linear module
                    expected = expected / folds.get(name, 1)
                yield _compared(f"{name}.{key}", found, expected, FLOAT)
        except ArtifactError:
            yield f"{name}, which the checkpoint lacks", 1e9


def _compare_matrix(
    checkpoint: Checkpoint, name: str, module: Any, folds: dict[str, Tensor], *, head: bool
) -> Iterator[tuple[str, float]]:
    stored = checkpoint.module(name)
    recipe = checkpoint.info.recipe
    expected = module.weight.T if isinstance(module, Conv1D) else module.weight
    # Smoothing multiplies a layer's input, in the norm before it or by a scale of its own, and divides its columns.
    for scale in (folds.get(name), stored.pre_scale):
        if scale is not None and scale.shape == expected.shape[1:]:
            expected = expected / scale
    spared = any(fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}") for pattern in recipe.exclude)
    # The recipe sets the bound, and not the scheme that the checkpoint claims for the module.
    scheme = recipe.head_scheme if head else recipe.scheme
    if recipe.method.search:  # the one recipe that leaves the scheme open
        scheme = checkpoint.scheme(name)
    allowed = allowance(scheme, Method() if head and not recipe.method.compensate else recipe.method)
    if stored.kind == "float" or (spared and not head):
        allowed = FLOAT
    yield _compared(name, stored.dequantize(), expected, allowed)
    bias = getattr(module, "bias", None)
    if bias is not None or (stored.bias is not None and not isinstance(module, nn.Embedding)):
        zeros = torch.zeros(len(expected))
        ours, theirs = (zeros if one is None else one for one in (stored.bias, bias))
        yield _compared(f"{name}.bias", ours, theirs, FLOAT)


def _compared(name: str, stored: Tensor, expected: Tensor, allowed: Allowance) -> tuple[str, float]:
    if stored.shape != expected.shape:
        return f"{name}, which is {list(stored.shape)} and should be {list(expected.shape)}", 1e9
    ours, theirs = (tensor.reshape(-1, tensor.shape[-1] if tensor.ndim else 1) for tensor in (stored, expected))
    return f"{name}, for {allowed.name}", excess(ours, theirs, allowed)


def _folds(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The smoothing that went into norms: the factor on each such norm, and on the input of the layers after it."""
    path = checkpoint.folder / FOLDS_FILE
    if not path.exists():
        return {}
    folds = load_file(path)
    for block in checkpoint.model.blocks:
        for siblings in block.siblings:
            listed = next((name for name in siblings.modules if name in folds), None)
            if listed and siblings.norm:
                folds |= dict.fromkeys([siblings.norm.module, *siblings.modules], folds[listed])
    return folds
