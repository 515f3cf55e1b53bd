"""Which expert multiplies which token. A pair is a token and one of its choices; a token's pairs are neighbours."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.models.feed_forward import Router

TILE = 32  # pairs that share one reading of their expert's weights, in a prefill


@dataclass(frozen=True, kw_only=True)
class Routing:
    experts: Tensor  # int64 [tiles]: the expert of each tile. Without `tiles`, each pair is one.
    share: int  # how many pairs read one row of the input
    tiles: Tensor | None = None  # int64 [tiles, TILE]: the pairs of each, and then -1
    places: Tensor | None = None  # int64 [pairs]: where each lies in `tiles`, counted through


def choose(logits: Tensor, router: Router, choice_bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """From [tokens, experts] to the chosen experts and their weights, as [tokens, choices]."""
    scores = logits.softmax(-1) if router.scoring == "softmax" else logits.sigmoid()
    ranked = scores if choice_bias is None else scores + choice_bias
    if router.groups > 1:
        grouped = ranked.unflatten(1, (router.groups, -1))
        worth = (grouped * (_ranks(grouped) < 2)).sum(-1)
        ranked = torch.where(_ranks(worth)[..., None] < router.chosen_groups, grouped, -torch.inf).flatten(1)
    picked = _ranks(ranked)[:, None] == torch.arange(router.chosen, device=logits.device)[:, None]
    chosen = (picked * torch.arange(logits.shape[1], device=logits.device)).amax(-1)
    weights = (picked * scores[:, None]).sum(-1)
    if router.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return chosen, weights * router.gain


def by_pair(chosen: Tensor) -> Routing:
    return Routing(experts=chosen.flatten(), share=chosen.shape[1])


def by_tile(chosen: Tensor, count: int) -> Routing:
    """There are as many tiles as any choices could need, so that no shape depends on them."""
    owners = chosen.flatten()
    pairs = owners.shape[0]
    owned = (owners == torch.arange(count, device=chosen.device)[:, None]).int()  # [experts, pairs]
    needed = (owned.sum(1) + TILE - 1) // TILE
    ends = needed.cumsum(0)
    places = (ends - needed)[owners] * TILE + (owned * (owned.cumsum(1) - 1)).sum(0)
    numbers = torch.arange(pairs // TILE + count, device=chosen.device)
    tiles = owners.new_full((numbers.shape[0] * TILE,), -1).scatter(
        0, places, torch.arange(pairs, device=chosen.device)
    )
    experts = (numbers[:, None] >= ends).sum(1).clamp(max=count - 1)
    return Routing(experts=experts, share=chosen.shape[1], tiles=tiles.view(-1, TILE), places=places)


def _ranks(x: Tensor) -> Tensor:
    """How many along the last axis come before each, from the highest down. Unlike `topk`, this fuses."""
    index = torch.arange(x.shape[-1], device=x.device)
    others = x[..., None, :]
    own = x[..., None]
    return ((others > own) | ((others == own) & (index < index[:, None]))).sum(-1)
