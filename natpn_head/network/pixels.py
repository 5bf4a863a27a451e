"""From scores on the latent's grid to scores per pixel of the picture."""

import torch

from natpn_head.data.placements import Placement
from natpn_head.data.rows import Scores
from natpn_head.families import Family

# Each takes its four cells' estimates, which for many classes are large.
PIXELS_AT_ONCE = 2**16


def per_pixel(picture: Scores, family: Family) -> Scores:
    """One picture's scores, as a batch of one. χ and log n are interpolated between the cells."""
    assert picture.placements is not None
    placement, grid = Placement.unpacked(picture.placements)
    estimate, log_evidence = picture.estimate[grid].flatten(0, 1), picture.log_evidence[grid]
    cells, weights, is_seen = placement.neighbours(*log_evidence.shape)
    parts = []
    for near, shares in zip(
        *(x.flatten(1).split(PIXELS_AT_ONCE, 1) for x in (cells, weights)), strict=True
    ):
        log_shares = shares.log().view(*shares.shape, *[1] * (estimate.ndim - 1))
        pooled = family.pool(estimate[near], log_shares.to(log_evidence))
        own = (log_evidence.flatten()[near] * shares).sum(0)
        parts.append(Scores(estimate=pooled, log_evidence=own, value=family.value(pooled, own)))
    pixels = Scores.join(parts).map(lambda x: torch.unflatten(x, 0, (1, *is_seen.shape)))
    return Scores.of(pixels.tensors() | {"mask": is_seen[None]})
