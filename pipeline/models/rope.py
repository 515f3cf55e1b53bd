"""Rotary positions: every supported scaling, reduced to fixed frequencies and one magnitude."""

import math
from typing import Any

from pipeline.errors import UnsupportedError
from pipeline.models.pieces import Rope, RopeKind

_COMMON = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}
_PARAMETERS = {
    "default": set(),
    "linear": {"factor"},
    "dynamic": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "attention_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow", "truncate"},
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor"},
    "proportional": {"factor"},
}
_YARN_RAMP = {"beta_fast": 32, "beta_slow": 1}
_STILL = 1e30  # the slowdown of a pair that does not rotate


def rope_parameters(config: dict[str, Any]) -> dict[str, Any]:
    return dict(config.get("rope_scaling") or config.get("rope_parameters") or {})


def describe_rope(
    config: dict[str, Any],
    given: dict[str, Any],
    head_dim: int,
    *,
    interleaved: bool,
    partial: bool,
    aliases: dict[str, RopeKind],
) -> Rope:
    """`given` are the parameters of this RoPE. In the old spelling, some of them lie at the top of `config`."""
    kind = given.get("rope_type", given.get("type", "default"))
    if kind in aliases:
        kind = aliases[kind]
    if kind not in _PARAMETERS:
        raise UnsupportedError(f"config.json: RoPE scaling of type {kind!r} is not supported.", _supported())
    share = given.get("partial_rotary_factor", config.get("partial_rotary_factor")) or 1.0
    if share != 1.0 and not partial and kind != "proportional":
        raise UnsupportedError(
            f"config.json: partial_rotary_factor={share} is not supported for {config['model_type']} models.",
            "transformers rotates whole heads in this family; remove the field if that is right for the model.",
        )
    theta = float(given.get("rope_theta", config.get("rope_theta")) or 10000.0)
    dims = head_dim if kind == "proportional" else int(head_dim * share)
    longest = config["max_position_embeddings"]
    original = config.get("original_max_position_embeddings") or given.get("original_max_position_embeddings", longest)
    factor = given.get("factor") or longest / original
    wavelengths = [2 * math.pi * theta ** (2 * pair / dims) for pair in range(dims // 2)]

    slowdown = [1.0] * len(wavelengths)
    magnitude = 1.0
    valid_up_to = None
    if kind == "linear":
        slowdown = [factor] * len(wavelengths)
    elif kind == "dynamic":
        valid_up_to = longest
    elif kind == "llama3":
        low, high = given["low_freq_factor"], given["high_freq_factor"]
        slowdown = [_blend((original / length - low) / (high - low), factor) for length in wavelengths]
    elif kind == "yarn":
        slowdown, magnitude = _yarn(given, theta, dims, original, factor)
    elif kind == "proportional":
        rotated = int(share * head_dim // 2)
        slowdown = [given.get("factor", 1.0)] * rotated + [_STILL] * (dims // 2 - rotated)
    elif kind == "longrope":
        slowdown = given["short_factor"]
        valid_up_to = int(original)
        magnitude = math.sqrt(1 + math.log(factor) / math.log(original)) if factor > 1 else 1.0
    return Rope(
        kind=kind,
        theta=theta,
        dims=dims,
        interleaved=interleaved,
        slowdown=tuple(map(float, slowdown)),
        magnitude=given.get("attention_factor") or magnitude,
        valid_up_to=valid_up_to,
        factor=factor,
        original_length=int(original),
        own_ramp=any(given.get(key) not in (None, default) for key, default in _YARN_RAMP.items()),
        fractional_ramp=not given.get("truncate", True),
        ignored=tuple(sorted(set(given) - _COMMON - _PARAMETERS[kind])) or None,
    )


def yarn_growth(factor: float, weight: float = 1.0) -> float:
    """By how much YaRN lengthens a query or a key."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _supported() -> str:
    return f"Supported types: {', '.join(_PARAMETERS)}."


def _blend(unscaled_share: float, factor: float) -> float:
    share = min(max(unscaled_share, 0.0), 1.0)
    return 1 / (share + (1 - share) / factor)


def _yarn(given: dict[str, Any], theta: float, dims: int, original: int, factor: float) -> tuple[list[float], float]:
    def pair_with_rotations(rotations: float) -> float:
        return dims * math.log(original / (rotations * 2 * math.pi)) / (2 * math.log(theta))

    first = pair_with_rotations(given.get("beta_fast") or _YARN_RAMP["beta_fast"])
    last = pair_with_rotations(given.get("beta_slow") or _YARN_RAMP["beta_slow"])
    if given.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dims - 1)
    slowdown = [_blend(1 - (pair - first) / (last - first or 0.001), factor) for pair in range(dims // 2)]
    if given.get("mscale") and given.get("mscale_all_dim"):
        return slowdown, yarn_growth(factor, given["mscale"]) / yarn_growth(factor, given["mscale_all_dim"])
    return slowdown, yarn_growth(factor)
