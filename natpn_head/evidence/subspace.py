"""The distance to the nearest class mean, in the few directions in which the classes differ."""

from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from natpn_head.basics.precision import decomposable
from natpn_head.density.moments import group_means
from natpn_head.evidence.term import Term, Training, Views


class Subspace(Term):
    """`basis` (V · W, C − 1) spans the class means, and `means` (C, C − 1) are in that basis."""

    name = "subspace"
    basis: Tensor
    means: Tensor
    squares: Tensor

    def __init__(self, basis: Tensor, means: Tensor, squares: Tensor) -> None:
        super().__init__()
        self.keep(basis=basis, means=means, squares=squares)

    @classmethod
    def fit(cls, training: Training) -> Self | None:
        if training.classes is None or training.typical_votes is None:
            return None
        present, classes = training.classes.unique(return_inverse=True)
        means = group_means(training.joined(training.rows), classes, len(present))
        spanning = torch.linalg.svd(decomposable(means.T), full_matrices=False).U
        basis = spanning[:, : len(present) - 1].contiguous().to(means)
        means = means @ basis
        return cls(basis, means, means.square().sum(1))

    def forward(self, views: Views) -> Tensor:
        inside: Tensor = views.near.joined @ self.basis
        nearest = functional.linear(-2 * inside, self.means, self.squares).amin(-1)
        return -((nearest + (inside * inside).sum(-1)).abs() + 1e-4).sqrt()
