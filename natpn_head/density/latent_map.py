"""The map from the backbone's features to the coordinates that the densities live in."""

import contextlib
from typing import Self

import torch
from torch import Generator, Tensor
from torch.nn import functional

from natpn_head.basics.limits import MIN_SPREAD
from natpn_head.basics.part import Part
from natpn_head.basics.precision import decomposable
from natpn_head.density.moments import Moments
from natpn_head.density.reductions import length

# Below this width the length of a latent is signal, and is not divided out.
MIN_EMBEDDING_WIDTH = 128
# Columns whose spreads differ by more are in different units, as in a table.
MAX_EMBEDDING_IMBALANCE = 30.0
# A column that is rarely non-zero has a tiny deviation; its range says more.
DEVIATIONS_PER_RANGE = 8.0
# How far eigenvalues move towards their mean. Columns of a table need little.
EMBEDDING_SHRINKAGE, TABLE_SHRINKAGE = 0.5, 0.05


def usual_shrinkage(is_embedding: bool) -> float:
    return EMBEDDING_SHRINKAGE if is_embedding else TABLE_SHRINKAGE


def is_embedding(features: Tensor) -> bool:
    """Whether (N, D) features are wide and of one kind, so that their direction is what counts."""
    if features.shape[1] < MIN_EMBEDDING_WIDTH:
        return False
    spreads = features.amax(0) - features.amin(0)
    varying = spreads[spreads > MIN_SPREAD]
    return bool(len(varying) and varying.max() < MAX_EMBEDDING_IMBALANCE * varying.median())


def column_scales(features: Tensor) -> Tensor:
    """(D,) positive spreads; a constant column takes a typical one."""
    ranges = features.amax(0) - features.amin(0)
    scales = torch.maximum(features.std(0, correction=0), ranges / DEVIATIONS_PER_RANGE)
    varying = ranges > (1e-6 * features.abs().amax(0)).clamp(min=MIN_SPREAD)
    return torch.where(varying, scales, scales[varying].median() if varying.any() else 1.0)


def directions(features: Tensor) -> Tensor:
    return features / (length(features, keepdim=True) + 1e-18)


class LatentMap(Part):
    """w = A(a − mean a), where a is x/‖x‖ for an embedding and x itself otherwise."""

    name = "latent_map"
    centre: Tensor
    whitening: Tensor

    def __init__(self, unit: bool, centre: Tensor, whitening: Tensor) -> None:
        super().__init__()
        self.unit = unit
        self.keep(centre=centre, whitening=whitening)

    def forward(self, features: Tensor) -> Tensor:
        """(..., D) to (..., H)."""
        return self.whitened(self.centred(features))

    def centred(self, features: Tensor) -> Tensor:
        return (directions(features) if self.unit else features) - self.centre

    def whitened(self, points: Tensor) -> Tensor:
        return functional.linear(points, self.whitening)

    @classmethod
    def fit(cls, moments: Moments, scales: Tensor | None, shrinkage: float) -> Self:
        """Whitens the within-group covariance, its eigenvalues shrunk towards their mean.

        `scales` are the columns' units, or None for the moments of an embedding's directions.
        """
        overall = moments.pooled()
        units = moments.scatter.new_ones(len(moments.scatter)) if scales is None else scales
        within, total = (
            part.scatter / units / units[:, None] / moments.counts.sum()
            for part in (moments, overall)
        )
        variances, axes = principal_axes(within)
        typical = max(float(variances.mean()), 1e-4 * float(total.diagonal().mean())) or 1.0
        whitening = axes / ((1 - shrinkage) * variances + shrinkage * typical).sqrt()
        return cls(scales is None, overall.means[0], (whitening / units[:, None]).T.contiguous())


def leading_directions(
    rows: Tensor, count: int, random: Generator, rounds: int = 4
) -> tuple[Tensor, Tensor]:
    """Singular values and directions, by a randomized SVD that leaves the global generator alone."""
    if count < min(rows.shape):
        basis = torch.randn(len(rows), count, generator=random).to(rows.device)
        for _ in range(rounds):
            basis = torch.linalg.qr(decomposable(rows @ directions(basis.T @ rows).T)).Q.to(rows)
        rows = basis.T @ rows
    found, singular, _ = torch.linalg.svd(decomposable(rows.T), full_matrices=False)
    return singular.to(rows), found.T.to(rows)


def principal_axes(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Ascending eigenvalues, and eigenvectors as columns."""
    matrix = decomposable(covariance)
    # Many repeated eigenvalues can defeat float32, with an error or with NaN.
    with contextlib.suppress(RuntimeError):
        values, vectors = torch.linalg.eigh(matrix)
        if values.isfinite().all() and vectors.isfinite().all():
            return values.clamp(min=0).to(covariance), vectors.to(covariance)
    values, vectors = torch.linalg.eigh(matrix.double())
    return values.clamp(min=0).to(covariance), vectors.to(covariance)
