"""Linear layers: how they are stored, and their product.

The layer `name` is the tensor `name.values` [out, in] and, where it has them, `name.scales` [groups, out],
`name.bias`, `name.pre_scale`, `name.input_scale`, `name.lora_a` and `name.lora_b`. INT4 values are uint8
[out / 2, in]: the low nibbles are the first half of the rows. For the experts of a layer, the values, scales and
biases have a further first axis.
"""

import torch
from torch import Tensor

from pipeline.checkpoints.linear import FP8_MAX, Linear
from pipeline.engines.aoti.plan import Setup, Weights
from pipeline.engines.aoti.routing import Routing

FIELDS = ("values", "scales", "bias", "pre_scale", "input_scale")


def pack(name: str, linear: Linear, dtype: torch.dtype) -> Weights:
    values = linear.values
    if linear.kind == "int4":
        low, high = values.view(torch.uint8).chunk(2)
        values = (low & 15) | (high << 4)
    elif linear.kind == "float" and values.itemsize > dtype.itemsize:
        values = values.to(dtype)
    scales = None if linear.scales is None else linear.scales.T
    fields = zip(FIELDS, (values, scales, linear.bias, linear.pre_scale, linear.input_scale), strict=True)
    return {f"{name}.{field}": tensor.contiguous() for field, tensor in fields if tensor is not None}


def place(stored: Weights, setup: Setup) -> Weights:
    """Stored tensors as a program takes them.

    On a GPU they stay quantized. On a CPU every linear layer becomes floats with a bias, which is faster than
    expanding it at each step, and lets formats and families share a program.
    """
    weights = dict(stored)
    for name in [key.removesuffix(".values") for key in stored if key.endswith(".values")]:
        if not setup.cuda:
            matrix = _expand(weights[f"{name}.values"], weights.pop(f"{name}.scales", None))
            if (pre_scale := weights.pop(f"{name}.pre_scale", None)) is not None:
                matrix = matrix * pre_scale
            weights[f"{name}.values"] = matrix.to(setup.compute)
            weights.setdefault(f"{name}.bias", torch.zeros(matrix.shape[:-1]))
        elif f"{name}.scales" not in weights:
            weights[f"{name}.values"] = weights[f"{name}.values"].to(setup.compute)
    return {name: tensor.to(setup.device) for name, tensor in weights.items()}


def in_order(weights: Weights) -> list[Tensor]:
    return [weights[name] for name in sorted(weights)]


def to_fp8(x: Tensor) -> Tensor:
    return x.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)


def project(
    x: Tensor,
    weights: Weights,
    name: str,
    setup: Setup,
    decoding: bool,
    residual: Tensor | None = None,
    parts: int | None = None,
) -> Tensor:
    """float32 [..., in] to float32 [parts, ..., out], whose sum over the parts is the layer's output plus `residual`.

    With few tokens, a GPU is kept busy only if the columns are split too. Whichever kernel comes next adds the
    parts up as it reads them, so that costs no launch. Otherwise there is one part.
    """
    values = weights[f"{name}.values"]
    scales = weights.get(f"{name}.scales")
    bias = weights.get(f"{name}.bias")
    if f"{name}.lora_a" in weights:
        update = (x.to(setup.compute) @ weights[f"{name}.lora_a"].T @ weights[f"{name}.lora_b"].T).float()
        residual = update if residual is None else residual + update
    rows, input_scale = _operand(x, weights, name, setup)
    if setup.cuda and decoding:
        from pipeline.engines.aoti.product_kernel import product

        y = product(rows, values, scales, input_scale, bias, residual, parts, few_rows=setup.few_rows)
        return y.unflatten(1, x.shape[:-1])
    if input_scale is not None and scales is not None:
        one = torch.ones((), device=x.device)
        y = torch._scaled_mm(rows, values.T, input_scale, one, out_dtype=torch.float32) * scales
    else:
        y = (rows @ _expand(values, scales).to(setup.compute).T).float()
    y = (y if bias is None else y + bias).unflatten(0, x.shape[:-1])
    return (y if residual is None else y + residual)[None]


def project_routed(x: Tensor, weights: Weights, name: str, setup: Setup, routing: Routing) -> Tensor:
    """float32 [tokens or pairs, in] to float32 [pairs, out]: each pair through its own expert."""
    values, scales, bias = (weights.get(f"{name}.{field}") for field in FIELDS[:3])
    assert values is not None
    rows, input_scale = _operand(x, weights, name, setup)
    if setup.cuda:
        from pipeline.engines.aoti.product_kernel import product

        return product(rows, values, scales, input_scale, bias, routing=routing, few_rows=setup.few_rows).sum(0)
    assert bias is not None
    if routing.tiles is None:
        # Inductor fuses the lookup into the sum, so no matrix is copied.
        rows = rows.repeat_interleave(routing.share, 0)
        return (values[routing.experts].float() * rows[:, None].float()).sum(-1) + bias[routing.experts]
    tiled = rows[routing.tiles.clamp(min=0) // routing.share]
    outputs = (tiled @ values[routing.experts].mT).float() + bias[routing.experts][:, None]
    return outputs.flatten(0, 1)[routing.places]


def fused_operand(weights: Weights, name: str, setup: Setup, decoding: bool) -> torch.dtype | None:
    """The type in which a kernel of ours may write the input of a layer, or None if the layer needs it in full."""
    if (
        not (setup.cuda and decoding)
        or setup.dtype == "float32"
        or {f"{name}.lora_a", f"{name}.pre_scale"} & {*weights}
    ):
        return None
    return torch.float8_e4m3fn if f"{name}.input_scale" in weights else setup.compute


def can_fuse_gate(weights: Weights, setup: Setup, decoding: bool) -> bool:
    """Whether `fused_gate` applies. With the tiles for many rows, INT4 is too slow in one part."""
    plain = (setup.few_rows or weights["gate_up.values"].dtype != torch.uint8) and "gate_up.lora_a" not in weights
    return plain and fused_operand(weights, "down", setup, decoding) is not None


def fused_gate(x: Tensor, weights: Weights, setup: Setup, routing: Routing | None = None) -> Tensor:
    """The input of `down` from that of `gate_up`, with SiLU, in one kernel."""
    from pipeline.engines.aoti.product_kernel import product

    rows, input_scale = _operand(x, weights, "gate_up", setup)
    scales, bias, next_scale = map(weights.get, ("gate_up.scales", "gate_up.bias", "down.input_scale"))
    next_type = setup.compute if next_scale is None else torch.float8_e4m3fn
    inner = product(
        rows,
        weights["gate_up.values"],
        scales,
        input_scale,
        bias,
        gated_type=next_type,
        gated_scale=next_scale,
        routing=routing,
        few_rows=setup.few_rows,
    )
    return inner[0] if routing else inner[0].unflatten(0, x.shape[:-1])


def look_up(ids: Tensor, weights: Weights, name: str) -> Tensor:
    """Rows `ids` [n] of a matrix, as float32 [n, in]."""
    values = weights[f"{name}.values"]
    scales = weights.get(f"{name}.scales")
    if scales is None:
        return values[ids].float()
    rows = values.view(torch.int8)[ids % len(values)]
    if values.dtype == torch.uint8:
        rows = torch.where(ids[:, None] < len(values), rows << 4, rows) >> 4
    else:
        rows = rows.view(values.dtype)
    return _expand(rows, scales[:, ids])


def _operand(x: Tensor, weights: Weights, name: str, setup: Setup) -> tuple[Tensor, Tensor | None]:
    """A layer's input as [tokens, in] of the type that is multiplied, and its scale if that is FP8."""
    x = x.flatten(0, -2)
    scale = weights.get(f"{name}.input_scale")
    if f"{name}.pre_scale" in weights:
        x = x * weights[f"{name}.pre_scale"]
    if scale is None:
        return x.to(setup.compute), None
    if x.dtype != torch.float8_e4m3fn:
        x = to_fp8(x / scale)
    # FP8 tensor cores keep fewer bits of their sums than strict precision allows.
    if setup.cuda and setup.dtype != "float32":
        return x, scale
    return (x.float() * scale).to(setup.compute), None


def _expand(values: Tensor, scales: Tensor | None) -> Tensor:
    if scales is None:
        return values
    if values.dtype == torch.uint8:
        shifts = 4 * torch.arange(2, device=values.device, dtype=torch.uint8)[:, None, None]
        values = (((values[..., None, :, :] >> shifts) & 15 ^ 8).float() - 8).flatten(-3, -2)
    return (values.float().unflatten(-1, (scales.shape[-2], -1)) * scales.mT[..., None]).flatten(-2)
