"""A bank of centres of training rows, seen in every view: each earlier layer, then the latent."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from natpn_head.basics.part import Part
from natpn_head.density.latent_map import directions

NEIGHBOURS = 3
# The kernel is exp(SHARPNESS · (cosine − 1)). In a table, where length is signal, it is a Gaussian:
# exp(−TABLE_SHARPNESS · squared distance).
SHARPNESS, TABLE_SHARPNESS = 3.0, 0.6
# Logits are the votes' signed roots, made linear within this of zero.
VOTE_KNEE = 0.2


class Nearness(NamedTuple):
    """Where inputs lie among a bank's M centres."""

    # (..., V): how near the nearest centres are in each view, in deviations of held-out rows.
    closeness: Tensor
    # (..., V · W): the whitened views side by side.
    joined: Tensor
    # (..., M): between those and the centres. The distances are squared.
    distances: Tensor
    cosines: Tensor
    kernels: Tensor
    # (..., C): the kernel regression onto the classes, if there are any.
    votes: Tensor | None


def stacked_views(latent: Tensor, layers: Tensor | None) -> Tensor:
    """(V, rows, W), padded with zeros to the widest view."""
    latent = latent.reshape(1, -1, latent.shape[-1])
    if layers is None:
        return latent
    views, width = (layers.to(latent.dtype).transpose(0, 1), latent), latent.shape[-1]
    if width == layers.shape[-1]:
        return torch.cat(views)
    width = max(width, layers.shape[-1])
    return torch.cat([functional.pad(view, (0, width - view.shape[-1])) for view in views])


def side_by_side(points: Tensor) -> Tensor:
    """(V, rows, W) to (rows, V · W)."""
    return points.transpose(0, 1).flatten(1)


def compared(
    distances: Tensor, own: Tensor, theirs: Tensor, is_embedding: bool
) -> tuple[Tensor, Tensor]:
    """Cosines and kernels, from squared distances and the two sides' squared lengths."""
    cosines = (own + theirs - distances) * (4 * own * theirs + 1e-12).rsqrt()
    exponent = (
        SHARPNESS * cosines - SHARPNESS if is_embedding else -TABLE_SHARPNESS * distances.abs()
    )
    return cosines, exponent.exp()


def kernels_between(a: Tensor, b: Tensor, is_embedding: bool) -> Tensor:
    """(..., D) and (M, D) joined views to (..., M)."""
    own, theirs = (a * a).sum(-1, keepdim=True), (b * b).sum(-1)
    return compared(own + theirs - 2 * (a @ b.T), own, theirs, is_embedding)[1]


def vote_logits(votes: Tensor) -> Tensor:
    """Votes are nearly probabilities, so small ones must part more than large ones."""
    return votes * (votes * votes + VOTE_KNEE**2) ** -0.25


class Whitener(Part):
    """Shrinks each view's widest directions within a class: w = (a + a·U·G·Uᵀ) · factor.

    a is the centred unit vector of an embedding, or with `scales` a table's standardised row.
    """

    name = "whitener"
    centre: Tensor  # (V, 1, W)
    scales: Tensor | None  # (V, 1, W)
    axes: Tensor  # (V, W, R)
    gains: Tensor  # (V, 1, R)
    factors: Tensor  # (V, 1, 1)

    def __init__(
        self, centre: Tensor, scales: Tensor | None, axes: Tensor, gains: Tensor, factors: Tensor
    ) -> None:
        super().__init__()
        self.keep(centre=centre, scales=scales, axes=axes, gains=gains, factors=factors)

    def forward(self, views: Tensor) -> Tensor:
        """(V, rows, W) to the same."""
        a = (
            directions(views) - self.centre
            if self.scales is None
            else (views - self.centre) / self.scales
        )
        return torch.baddbmm(a, a @ self.axes * self.gains, self.axes.mT) * self.factors


class Bank(Part):
    """The same M centres in each of V views."""

    name = "bank"
    centres: Tensor  # (V, M, W), whitened
    squares: Tensor  # (V, 1, M): their squared lengths
    floors: Tensor  # (V, 1): added to squared distances, which rounding rules below that
    typical: Tensor  # (V,): the mean and the deviation of held-out rows' log squared distances
    deviations: Tensor
    votes: Tensor | None  # (M, C): the coefficients of the kernel regression

    def __init__(
        self,
        whitener: Whitener,
        centres: Tensor,
        squares: Tensor,
        floors: Tensor,
        typical: Tensor,
        deviations: Tensor,
        votes: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.whitener = whitener
        self.keep(centres=centres, squares=squares, floors=floors, votes=votes)
        self.keep(typical=typical, deviations=deviations)

    def forward(self, latent: Tensor, layers: Tensor | None) -> Nearness:
        w = self.whitener.forward(stacked_views(latent, layers if len(self.centres) > 1 else None))
        own, distances = self.distances(w)
        total = distances.sum(0)
        likeness = compared(total, own.sum(0), self.squares.sum(0), self.is_embedding)
        closeness = (self.typical - self.log_distances(distances)) / self.deviations
        found = [closeness, side_by_side(w), total, *likeness]
        if latent.ndim != 2:
            found = [x.reshape(*latent.shape[:-1], x.shape[-1]) for x in found]
        closeness, joined, total, cosines, kernels = found
        votes = None if self.votes is None else kernels @ self.votes
        return Nearness(closeness, joined, total, cosines, kernels, votes)

    @property
    def is_embedding(self) -> bool:
        return self.whitener.scales is None

    def distances(self, w: Tensor) -> tuple[Tensor, Tensor]:
        """Whitened views' (V, rows, 1) squared lengths, and (V, rows, M) squared distances."""
        own = (w * w).sum(-1, keepdim=True)
        return own, torch.baddbmm(own + self.squares, w, self.centres.mT, alpha=-2)

    def log_distances(self, distances: Tensor) -> Tensor:
        """(rows, V): the log of the mean squared distance to the nearest centres."""
        nearest = distances.topk(min(NEIGHBOURS, self.centres.shape[1]), largest=False).values
        return (nearest.mean(-1).abs() + self.floors).log().T
