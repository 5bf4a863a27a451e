"""The latent's own density: a flow onto one Gaussian per class."""

from typing import Self

import torch
from torch import Tensor

from natpn_head.density import Density
from natpn_head.density.clusters import clusters
from natpn_head.density.descent import descend
from natpn_head.density.mixture import Mixture
from natpn_head.evidence.term import Term, Training, Views

# They set the mixture's size and latency.
MAX_RANK, MAX_NUMBERS = 32, 2**18
# Learned layers overfit wide latents. On narrow ones they stay if they gain this many nats.
MAX_LEARNED_WIDTH, MIN_LEARNED_ROWS, LEARNED_LAYERS, MIN_GAIN = 32, 200, 4, 0.1


class LatentDensity(Term):
    name = "latent"
    is_in_density = True

    def __init__(self, density: Density) -> None:
        super().__init__()
        self.density = density

    def level(self) -> Tensor:
        # In hundreds of dimensions, a σ that differs by 1% moves log p by several nats.
        return self.density.base.log_scale()

    def unit(self, held_out: Tensor) -> Tensor:
        # A log density that varies less is flat, and its noise is not to be magnified.
        return super().unit(held_out).clamp(min=0.5)

    def forward(self, views: Views) -> Tensor:
        return self.density.forward(views.whitened)

    @classmethod
    def fit(cls, training: Training) -> Self | None:
        if training.latent_map is None:
            return None
        w = training.latent_map(training.rows.latent)
        groups = training.classes
        random = training.random
        if groups is None:
            groups = torch.zeros(len(w)).long() if training.is_embedding else clusters(w, random)
        rank = min(MAX_RANK, MAX_NUMBERS // (len(groups.unique()) * w.shape[1]))
        return cls(_with_layers(Density(Mixture.fit(w, groups, rank, random)), w, training))


def _with_layers(plain: Density, w: Tensor, training: Training) -> Density:
    """Unless the settings ask for them, layers stay only if they raise the validation likelihood."""
    settings = training.settings
    validation = training.validation
    layers = training.settings.flow_layers
    is_promising = w.shape[1] <= MAX_LEARNED_WIDTH and len(w) >= MIN_LEARNED_ROWS
    if layers == 0 or (layers is None and not (is_promising and validation.any())):
        return plain
    density = plain.with_layers(settings.flow, layers or LEARNED_LAYERS, training.random)
    density.to(w.device)
    gain = descend(
        density.parameters(),
        lambda rows: -density(w[rows]),
        (~validation).nonzero()[:, 0],
        validation.nonzero()[:, 0],
        training.random,
        learning_rate=20 * settings.learning_rate,
        rounds=settings.epochs or 20,
        patience=settings.patience or 3,
    )
    return plain if layers is None and gain < MIN_GAIN else density
