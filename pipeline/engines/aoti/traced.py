"""The units of an opaque model: transformers' own modules, with our linear layers and our attention put in.

What surrounds the layers is learned by running the model with its layers switched off.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions
from transformers.pytorch_utils import Conv1D

from pipeline.checkpoints.reader import Checkpoint
from pipeline.engines.aoti.attention import attend, attention_settings
from pipeline.engines.aoti.linears import pack, project
from pipeline.engines.aoti.plan import LayerInputs, Setup, Unit, Weights
from pipeline.errors import UnsupportedError
from pipeline.models.loading import built_in_config

_IMPLEMENTATION = "enginesmith"
_HARMLESS = {"dropout", "position_ids", "cache_position", "use_cache", "sliding_window", "output_attentions"}


@dataclass
class _Call:
    """What the modules that we put in need to know of the call under way. No `setup` means a rehearsal."""

    weights: Weights = field(default_factory=dict)
    setup: Setup | None = None
    step: LayerInputs | None = None
    decoding: bool = True
    attentions: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class _Mask:
    window: int | None


class _Operations(TorchDispatchMode):
    """Lists the operations of a call with their constants, which tells layers that compute differently apart."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[str] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.append(f"{operation}{pytree.tree_map_only(Tensor, lambda x: x.shape, (args, kwargs))}")
        return operation(*args, **kwargs or {})


class TracedModel:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, length: int) -> None:
        self.checkpoint = checkpoint
        self.dtype = dtype
        self.length = length
        self.outline = checkpoint.model
        self.call = _Call()
        AttentionInterface.register(_IMPLEMENTATION, self._attention)
        AttentionMaskInterface.register(_IMPLEMENTATION, lambda local_size=None, **_: _Mask(local_size))
        with self._refusing():
            with init_empty_weights():
                config = built_in_config(checkpoint.info.model_config)
                self.model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=_IMPLEMENTATION)
            self.names = {module: name for name, module in self.model.eval().named_modules()}
            lists = (module for module in self.names if isinstance(module, nn.ModuleList))
            self.layers = max(lists, key=lambda modules: sum(p.numel() for p in modules.parameters()))
            self.trunk = self.model.get_submodule(self.names[self.layers].rpartition(".")[0])
            self.embedding = self.model.get_input_embeddings()
            self.output = self.model.get_output_embeddings()
            self._study_the_trunk()
            self._rehearse(0, self._tables(0))
        self.kv_heads, self.head_dim = self.call.attentions[0]["cache"]

    def layer(self, index: int) -> Unit:
        tables = self._tables(index)
        with self._refusing():
            operations = self._rehearse(index, tables)
        (found,) = self.call.attentions
        if found["cache"] != (self.kv_heads, self.head_dim):
            raise self._refusal("its layers differ in the shape of their cache")
        settings = attention_settings(found["scale"], found["window"], self.checkpoint.kv_scales(found["module"]))
        tensors = self._tensors(self.layers[index]) | tables | {"attention": settings}
        kind = f"{self.outline.family} {found['softcap']} {operations}"
        return Unit(kind=kind, function=partial(self._layer, index), tensors=tensors)

    def head(self) -> Unit:
        stored = self.checkpoint.ends(self.names[self.embedding], self.names[self.output])[1]
        tensors = pack("head", self.checkpoint.module(stored), self.dtype)
        self.output.forward = partial(self._linear, "head", self.outline.vocab, torch.float32)
        for number, module in enumerate(self.closing):
            tensors |= {f"{number}/{name}": tensor for name, tensor in self._tensors(module, f"{number}/").items()}
        with self._refusing(), _Operations() as operations:
            meta = {name: tensor.to("meta") for name, tensor in tensors.items()}
            self._head(torch.empty(2, self.outline.hidden, device="meta"), meta, None)
        return Unit(kind=str(operations.seen), function=self._head, tensors=tensors)

    def entry(self) -> Weights:
        """See `entry.Entry`."""
        if self.outline.tied:
            return self._entry
        return self._entry | pack("embed", self.checkpoint.module(self.names[self.embedding]), self.dtype)

    def _study_the_trunk(self) -> None:
        """Find each layer's arguments, what happens to embeddings before the layers, and the modules after them."""
        if any(isinstance(module, nn.Conv1d) for module in self.names):
            raise self._refusal("it has a convolution, whose state is no KV cache")
        for module in self.trunk.children():
            if module not in (self.layers, self.embedding):
                stored = {key: self.checkpoint.tensor(f"{self.names[module]}.{key}") for key in module.state_dict()}
                module.load_state_dict({key: tensor.float() for key, tensor in stored.items()}, assign=True)
        hidden = self.outline.hidden
        noise = torch.randn(1, min(8, self.length), hidden, generator=torch.Generator().manual_seed(0))
        (offsets, _), self.arguments, _ = self._without_layers(torch.zeros(1, self.length, hidden))
        (first, last), short, self.closing = self._without_layers(noise)
        for long, brief in zip(*map(_tensor_leaves, (self.arguments, short)), strict=True):
            if long.shape[:2] != (1, self.length):
                raise self._refusal("a layer takes a tensor that is no table by position")
            if not torch.allclose(long[:, : brief.shape[1]], brief, atol=1e-4):
                raise self._refusal(f"its RoPE changes below engine.max_seq_len={self.length}; lower that")
        moved = first - offsets[:, : first.shape[1]]
        gain = (moved * noise).sum() / noise.square().sum()
        for module in self.closing:
            first = module(first)
        if not torch.allclose(moved, gain * noise, atol=1e-3) or not torch.allclose(first, last):
            raise self._refusal("it does more around its layers than scale, add positions and normalise")
        ones = {"weight": torch.ones(self.outline.vocab, 1, dtype=self.dtype)}
        embed_gain = functional_call(self.embedding, ones, torch.tensor([0])).float().reshape(())
        self._entry = {name: value for name, value in (("embed_gain", embed_gain), ("input_gain", gain)) if value != 1}
        if offsets.any():
            self._entry["positions"] = offsets[0]

    def _without_layers(self, x: Tensor) -> tuple[tuple[Tensor, Tensor], list[Any], list[nn.Module]]:
        """The first layer's input and the trunk's output; each layer's other arguments; the modules that ran last."""
        inputs = []
        arguments = []
        closing: list[nn.Module] = []

        def skip(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            inputs.append(hidden_states)
            kwargs.pop("cache_position", None)
            arguments.append((args, kwargs))
            closing.clear()
            return hidden_states

        for layer in self.layers:
            layer.forward = skip
        hooks = [child.register_forward_hook(lambda ran, *_: closing.append(ran)) for child in self.trunk.children()]
        output = self.trunk(inputs_embeds=x, use_cache=False)[0]
        for hook in hooks:
            hook.remove()
        for layer in self.layers:
            del layer.forward
        if len(inputs) != self.outline.layers or not all(one.equal(inputs[0]) for one in inputs):
            raise self._refusal("its layers are not one plain stack")
        return (inputs[0], output), arguments, closing

    def _tables(self, index: int) -> Weights:
        """A layer's tensor arguments, such as RoPE's cosines, as [position, ...]."""
        leaves = _tensor_leaves(self.arguments[index])
        cast = (leaf.to(self.dtype) if leaf.is_floating_point() else leaf for leaf in leaves)
        return {f"table.{number}": leaf[0].clone() for number, leaf in enumerate(cast)}

    def _tensors(self, owner: nn.Module, prefix: str = "") -> Weights:
        """Read the tensors of a module, and put our product into its linear layers."""
        tensors: Weights = {}
        for name, module in owner.named_modules():
            if isinstance(module, nn.Linear | Conv1D):
                linear = self.checkpoint.module(self.names[module])
                tensors |= pack(name or "linear", linear, self.dtype)
                product = partial(self._linear, prefix + (name or "linear"), len(linear.values), self.dtype)
                module.forward = product  # type: ignore[method-assign]
                continue
            for key, own in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                stored = f"{self.names[module]}.{key}"
                value = self.checkpoint.tensor(stored) if own.is_meta or self.checkpoint.has(stored) else own.clone()
                tensors[f"{name}.{key}".lstrip(".")] = value.to(self.dtype) if value.is_floating_point() else value
        return tensors

    def _rehearse(self, index: int, tables: Weights) -> list[str]:
        """Run a layer on shapes alone. Returns its operations, and leaves its attention's settings in `call`."""
        tensors = {name: tensor.to("meta") for name, tensor in (self._tensors(self.layers[index]) | tables).items()}
        with torch.device("meta"):
            stream = torch.empty(1, 2, 3, self.outline.hidden)
            positions = torch.zeros(2, 3, dtype=torch.int64)
        with _Operations() as operations:
            self._layer(index, stream, LayerInputs(*[positions] * len(LayerInputs._fields)), tensors, None, False)
        if len(self.call.attentions) != 1:
            raise self._refusal("a layer does not call transformers' attention interface exactly once")
        return operations.seen

    def _layer(
        self, index: int, stream: Tensor, step: LayerInputs, weights: Weights, setup: Setup | None, decoding: bool
    ) -> Tensor:
        self.call = _Call(weights, setup, step, decoding)
        tables = (weights[f"table.{number}"][step.positions] for number in range(len(weights)))
        args, kwargs = pytree.tree_map_only(Tensor, lambda _: next(tables), self.arguments[index])
        return _run(self.layers[index], weights, "", stream[0].to(self.dtype), *args, **kwargs).float()[None]

    def _head(self, x: Tensor, weights: Weights, setup: Setup | None) -> Tensor:
        self.call = _Call(weights, setup)
        x = x[None].to(self.dtype)
        for number, module in enumerate(self.closing):
            x = _run(module, weights, f"{number}/", x)
        # The model's own forward then applies whatever it does to logits, such as a scale or a soft cap.
        self.trunk.forward = lambda *_, **__: BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=x)
        return self.model(inputs_embeds=x).logits[0].float()

    def _linear(self, name: str, rows: int, dtype: torch.dtype, x: Tensor) -> Tensor:
        call = self.call
        if call.setup is None:
            return x.new_empty((*x.shape[:-1], rows), dtype=dtype)
        return project(x.float(), call.weights, name, call.setup, call.decoding).sum(0).to(dtype)

    def _attention(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: _Mask,
        scaling: float | None = None,
        softcap: float | None = None,
        **others: Any,
    ) -> tuple[Tensor, None]:
        """transformers' attention interface: [rows, heads, new, head_dim] to [rows, new, heads, head_dim]."""
        call = self.call
        dim = query.shape[3]
        unknown = sorted(name for name, given in others.items() if given is not None and name not in _HARMLESS)
        if unknown or value.shape != key.shape or not getattr(module, "is_causal", True):
            raise self._refusal(f"its attention is not plain causal attention ({', '.join(unknown) or 'by its shape'})")
        call.attentions.append(
            {
                "module": self.names[module],
                "cache": (key.shape[1], dim),
                "scale": dim**-0.5 if scaling is None else scaling,
                "window": attention_mask.window,
                "softcap": softcap,
            }
        )
        if call.setup is None or call.step is None:
            return query.transpose(1, 2).contiguous(), None
        qkv = torch.cat([part.transpose(1, 2) for part in (query, key, value)], 2).float()[None]
        mixed = attend(qkv, call.step, call.weights["attention"], call.setup, call.decoding, softcap or 0.0)
        return mixed.unflatten(2, (-1, dim)).to(query.dtype), None

    def _refusal(self, reason: str) -> UnsupportedError:
        return UnsupportedError(
            f"engine=aoti cannot build this {self.outline.family} model: {reason}.",
            "It takes dense decoders whose layers use transformers' attention interface.",
        )

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        """The model's own code fails in these ways when it needs something that we took out."""
        try:
            with torch.no_grad():
                yield
        except (AttributeError, KeyError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
            raise self._refusal(f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}") from error


def _tensor_leaves(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _run(module: nn.Module, weights: Weights, prefix: str, *args: Any, **kwargs: Any) -> Tensor:
    """Call a module on the program's inputs in place of its own tensors. Linear layers find theirs by name."""
    linears = {name for name, part in module.named_modules() if isinstance(part, nn.Linear | Conv1D)}
    own = (name for name, _ in (*module.named_parameters(), *module.named_buffers()))
    given = {name: weights[prefix + name] for name in own if name.rpartition(".")[0] not in linears}
    return functional_call(module, given, args, kwargs)
