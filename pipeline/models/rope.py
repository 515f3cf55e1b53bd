"""Rotary positions: every supported scaling, reduced to fixed frequencies and one magnitude."""

import math
from dataclasses import dataclass
from typing import Any

from pipeline.errors import UnsupportedError

_COMMON = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}
_PARAMETERS = {
    "default": set(),
    "linear": {"factor"},
    "dynamic": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "attention_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow", "truncate"},
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor"},
}


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Pair i of the first `dims` channels of a head turns by `position * frequencies[i]` and grows by `magnitude`."""

    kind: str
    theta: float
    dims: int
    interleaved: bool  # pairs are (2i, 2i + 1), rather than (i, i + dims / 2)
    slowdown: tuple[float, ...]  # by how much scaling divides each frequency
    magnitude: float
    valid_up_to: int | None  # past this many tokens transformers changes the frequencies
    parameters: dict[str, Any]

    @property
    def frequencies(self) -> list[float]:
        return [self.theta ** (-2 * pair / self.dims) / factor for pair, factor in enumerate(self.slowdown)]


def describe_rope(config: dict[str, Any], head_dim: int, *, interleaved: bool, partial: bool) -> Rope:
    """Read the old spelling (`rope_theta`, `rope_scaling`) or the new one (`rope_parameters`)."""
    given = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    kind = given.get("rope_type", given.get("type", "default"))
    if config["model_type"] == "phi3" and kind in ("su", "yarn"):
        kind = "longrope"
    if kind not in _PARAMETERS:
        raise UnsupportedError(f"config.json: RoPE scaling of type {kind!r} is not supported.", _supported())
    if unknown := sorted(set(given) - _COMMON - _PARAMETERS[kind]):
        raise UnsupportedError(f"config.json: {kind} RoPE has the unknown parameter {unknown[0]}.", _supported())
    share = given.get("partial_rotary_factor", config.get("partial_rotary_factor")) or 1.0
    if share != 1.0 and not partial:
        raise UnsupportedError(
            f"config.json: partial_rotary_factor={share} is not supported for {config['model_type']} models.",
            "transformers rotates whole heads in this family; remove the field if that is right for the model.",
        )
    theta = float(given.get("rope_theta", config.get("rope_theta")) or 10000.0)
    dims, longest = int(head_dim * share), config["max_position_embeddings"]
    original = config.get("original_max_position_embeddings") or given.get("original_max_position_embeddings", longest)
    factor = given.get("factor") or longest / original
    wavelengths = [2 * math.pi * theta ** (2 * pair / dims) for pair in range(dims // 2)]

    slowdown, magnitude, valid_up_to = [1.0] * len(wavelengths), 1.0, None
    if kind == "linear":
        slowdown = [factor] * len(wavelengths)
    elif kind == "dynamic":
        valid_up_to = longest
    elif kind == "llama3":
        low, high = given["low_freq_factor"], given["high_freq_factor"]
        slowdown = [_blend((original / length - low) / (high - low), factor) for length in wavelengths]
    elif kind == "yarn":
        slowdown, magnitude = _yarn(given, theta, dims, original, factor)
    elif kind == "longrope":
        slowdown, valid_up_to = given["short_factor"], original
        magnitude = math.sqrt(1 + math.log(factor) / math.log(original)) if factor > 1 else 1.0
    return Rope(
        kind=kind,
        theta=theta,
        dims=dims,
        interleaved=interleaved,
        slowdown=tuple(map(float, slowdown)),
        magnitude=given.get("attention_factor") or magnitude,
        valid_up_to=valid_up_to,
        parameters={**given, "factor": factor, "original_max_position_embeddings": original},
    )


def _supported() -> str:
    return f"Supported types: {', '.join(_PARAMETERS)}."


def _blend(unscaled_share: float, factor: float) -> float:
    share = min(max(unscaled_share, 0.0), 1.0)
    return 1 / (share + (1 - share) / factor)


def _yarn(given: dict[str, Any], theta: float, dims: int, original: int, factor: float) -> tuple[list[float], float]:
    def pair_turning(turns: float) -> float:
        return dims * math.log(original / (turns * 2 * math.pi)) / (2 * math.log(theta))

    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_turning(given.get("beta_fast") or 32), pair_turning(given.get("beta_slow") or 1)
    if given.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dims - 1)
    slowdown = [_blend(1 - (pair - first) / (last - first or 0.001), factor) for pair in range(dims // 2)]
    if given.get("mscale") and given.get("mscale_all_dim"):
        return slowdown, growth(given["mscale"]) / growth(given["mscale_all_dim"])
    return slowdown, growth(1)
