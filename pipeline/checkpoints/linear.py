"""One linear layer as a checkpoint stores it, and the arithmetic of each number format."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pipeline.formats import NVFP4_GROUP, Kind

FP8_MAX = 448.0
IQ4_NL_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # llama.cpp's
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True, kw_only=True)
class Linear:
    """y = round_input(x * pre_scale) @ (values * scales).T + bias"""

    kind: Kind
    # [out, in], unpacked. Integers of any width are torch.int8, fp8 is float8_e4m3fn, the others are floating point.
    values: Tensor
    # float32 [out, groups]; each scale covers in / groups columns. A per-tensor scale is repeated for each row.
    scales: Tensor | None = None
    bias: Tensor | None = None
    pre_scale: Tensor | None = None  # float32 [in]: the smoothing of AWQ or SmoothQuant, where no norm absorbed it
    input_scale: Tensor | None = None  # float32 scalar: activations are quantized too, to `input_kind`
    input_kind: Kind = "float"

    @property
    def group_size(self) -> int:
        return self.values.shape[1] // (1 if self.scales is None else self.scales.shape[1])

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """[out, in], without `pre_scale`."""
        if self.scales is None:
            return self.values.to(dtype)
        grouped = self.values.to(torch.float32, copy=True).unflatten(1, (self.scales.shape[1], -1))
        return grouped.mul_(self.scales[..., None]).flatten(1).to(dtype)

    def rows(self, index: slice | Tensor) -> "Linear":
        """Some of the output rows, or all in another order."""
        return replace(
            self,
            values=self.values[index],
            scales=None if self.scales is None else self.scales[index],
            bias=None if self.bias is None else self.bias[index],
        )

    def scaled(self, gains: Tensor) -> "Linear":
        """With each output multiplied by its entry of float32 [out]. No integer changes."""
        bias = None if self.bias is None else self.bias * gains
        if self.scales is None:
            return replace(self, values=self.values * gains[:, None], bias=bias)
        return replace(self, scales=self.scales * gains[:, None], bias=bias)


def stack(parts: list[Linear]) -> Linear:
    """Projections of one input as one layer. The export gives such siblings the same format and input scales."""
    first = parts[0]
    if len(parts) == 1:
        return first
    for part in parts[1:]:
        pairs = (first.pre_scale, part.pre_scale), (first.input_scale, part.input_scale)
        if part.kind != first.kind or not all(
            a is b or (a is not None and b is not None and a.equal(b)) for a, b in pairs
        ):
            raise ValueError("Sibling projections differ in format or input scale, and cannot be stacked.")

    def joined(tensors: list[Tensor | None]) -> Tensor | None:
        return None if tensors[0] is None else torch.cat([tensor for tensor in tensors if tensor is not None])

    return replace(
        first,
        values=torch.cat([part.values for part in parts]),
        scales=joined([part.scales for part in parts]),
        bias=joined([part.bias for part in parts]),
    )


def file_tensors(name: str, linear: Linear) -> dict[str, Tensor]:
    """Its values and scales, as ModelOpt would store them. The kinds that it lacks have a byte for each value."""
    assert linear.scales is not None
    values = linear.values.contiguous()
    if linear.kind == "int4":
        nibbles = values.view(torch.uint8) & 15
        values = nibbles[0::2] | (nibbles[1::2] << 4)
    scales = linear.scales.squeeze(1) if linear.kind in ("int8", "fp8") else linear.scales
    return {f"{name}.weight": values, f"{name}.weight_scale": scales.contiguous()}


def float16_above(sizes: Tensor) -> Tensor:
    """For each, the least float16 that is not smaller. Rounding a tiny scale down could clip its group."""
    nearest = sizes.half()
    return (nearest.view(torch.int16) + (nearest < sizes)).view(torch.float16).float()


def two_level(scales: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each `count` scales of a row as a float16 [rows, n, 1] times 8-bit integers [rows, n, count]."""
    grouped = scales.unflatten(1, (-1, count))
    peaks = grouped.abs().amax(2, keepdim=True)
    outer = float16_above(peaks / 127 * (1 - 2**-20)).clamp(min=2**-24)
    return outer, (grouped / outer).round()


def unpack_int4(packed: Tensor) -> Tensor:
    """uint8 [out / 2, in] to int8 [out, in]. The low nibble is the even row; both are two's complement."""
    signed = packed.view(torch.int8)
    return torch.stack(((signed << 4) >> 4, signed >> 4), dim=1).flatten(0, 1)


def unpack_fp4(packed: Tensor) -> Tensor:
    """uint8 [out, in / 2] to float16 [out, in]. The low nibble is the even column; bit 3 is the sign."""
    table = torch.tensor([*_FP4_VALUES, *(-value for value in _FP4_VALUES)], dtype=torch.float16)
    return table[torch.stack((packed & 15, packed >> 4), dim=-1).flatten(1).int()]


def round_to(kind: Kind, x: Tensor, scale: Tensor) -> Tensor:
    """`x` as it is after a trip through `kind` with the static, per-tensor `scale`."""
    scaled = x.float() / scale
    if kind == "int8":
        rounded = scaled.round().clamp(-128, 127)
    elif kind == "fp8":
        rounded = _round_fp8(scaled)
    else:
        blocks = scaled.unflatten(-1, (-1, NVFP4_GROUP))
        steps = _round_fp8(blocks.abs().amax(-1, keepdim=True) / _FP4_VALUES[-1]).clamp(min=2**-9)
        grid = torch.tensor(_FP4_VALUES, device=x.device)
        nearest = torch.bucketize(blocks.abs() / steps, (grid[1:] + grid[:-1]) / 2)
        rounded = (grid[nearest] * blocks.sign() * steps).flatten(-2)
    return (rounded * scale).to(x.dtype)


def _round_fp8(x: Tensor) -> Tensor:
    return x.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float()
