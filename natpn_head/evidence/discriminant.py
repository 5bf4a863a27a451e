"""A table's nearest rows in Fisher's discriminant directions, where noisy columns do not count."""

from typing import Self

import torch
from torch import Tensor

from natpn_head.basics.precision import decomposable
from natpn_head.density.latent_map import LatentMap, column_scales
from natpn_head.density.moments import Moments
from natpn_head.density.neighbourhood import Neighbourhood
from natpn_head.evidence.term import Term, Training, Views

# Classes may differ in a faint mix of columns, so small variances must stay small.
SHRINKAGE, SHRINKAGE_PER_COLUMN = 0.002, 0.1
SPACING_POWER = 0.5


class Discriminant(Term):
    """Cells are first squashed, past about two `spreads` from their column's median."""

    name = "discriminant"
    medians: Tensor
    spreads: Tensor

    def __init__(
        self, medians: Tensor, spreads: Tensor, projection: LatentMap, rows: Neighbourhood
    ) -> None:
        super().__init__()
        self.projection, self.rows = projection, rows
        self.keep(medians=medians, spreads=spreads)

    @classmethod
    def fit(cls, training: Training) -> Self | None:
        if training.is_embedding or training.classes is None:
            return None
        present, classes = training.classes.unique(return_inverse=True)
        latent = training.rows.latent
        medians = latent.median(0).values
        spreads = (latent - medians).abs().mean(0).maximum(0.01 * column_scales(latent))
        cells = _squashed((latent - medians) / spreads)
        moments = Moments.of(cells, classes, len(present))
        shrinkage = min(SHRINKAGE + SHRINKAGE_PER_COLUMN * cells.shape[1] / len(cells), 0.5)
        whitening = LatentMap.fit(moments, torch.ones_like(medians), shrinkage)
        means = decomposable(whitening(moments.means).T)
        axes = torch.linalg.svd(means, full_matrices=False).U[:, : max(len(present) - 1, 1)]
        projection = whitening.replace(whitening=axes.T.to(cells) @ whitening.whitening)
        return cls(
            medians, spreads, projection, Neighbourhood.fit(projection(cells), SPACING_POWER)
        )

    def forward(self, views: Views) -> Tensor:
        cells = _squashed((views.latent - self.medians) / self.spreads)
        return self.rows.forward(self.projection.forward(cells))

    def unit(self, held_out: Tensor) -> Tensor:
        return super().unit(held_out).clamp(min=0.1)


def _squashed(x: Tensor) -> Tensor:
    """Linear near zero and logarithmic far from it, so that heavy tails rule no covariance."""
    return (x / 2).asinh()
