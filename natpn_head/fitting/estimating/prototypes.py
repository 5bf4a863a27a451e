"""Places each class from its name, its rows, and the unlabelled inputs that lie around it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from natpn_head.density.latent_map import directions
from natpn_head.density.moments import group_means
from natpn_head.density.prototypes import Prototypes, seen_from
from natpn_head.evidence.names import NEIGHBOUR_POWER, Relevance
from natpn_head.fitting.gathering.sample import Sample

# `benchmarks/names.py --only constants` moves these on training splits.
# How many rows a name is worth, and the unlabelled inputs that a class attracts.
NAME_ROWS, UNLABELLED_ROWS = 2.0, 6.0
# A direction that is worth this many rows is half noise.
NOISE_ROWS = 1.0
# The share of an input's smoothed latent that comes from its neighbours.
SMOOTHING = 0.9
# Log odds per unit of cosine, with which the classes share out the unlabelled inputs.
SHARPNESS = 30.0
SMOOTHING_STEPS, ROUNDS = 10, 4
FEWEST_UNLABELLED, FEWEST_NEIGHBOURS, MOST_NEIGHBOURS = 20, 5, 20
# Rows of fewer classes than this, or than half of all, cannot show where the inputs' centre is.
CLASSES_TO_CENTRE = 5


@dataclass(frozen=True)
class Crowd:
    """Distinct unlabelled inputs as directions, and the same smoothed over their neighbours.

    Smoothing draws the inputs of one topic together, so that a name matches the topic as a whole.
    """

    points: Tensor
    smoothed: Tensor
    neighbours: int

    @classmethod
    def of(cls, points: Tensor, classes: int) -> "Crowd":
        count = min(max(len(points) // (3 * classes), FEWEST_NEIGHBOURS), MOST_NEIGHBOURS)
        nearest = (points @ points.T).topk(count + 1)
        weights = nearest.values.clamp(min=0) ** NEIGHBOUR_POWER + 1e-9
        weights, smoothed = weights / weights.sum(1, keepdim=True), points
        for _ in range(SMOOTHING_STEPS):
            around = functional.embedding_bag(
                nearest.indices, smoothed, mode="sum", per_sample_weights=weights
            )
            smoothed = points.lerp(around, SMOOTHING)
        return cls(points, directions(smoothed), count)

    def matched(self, seeds: Tensor, worth: Tensor) -> tuple[Tensor, Tensor]:
        """Moves (C, D) directions that are worth so many rows towards the inputs that fit them.

        Also gives each input's relevance: its best cosine, against that class's best matches.
        Inputs of other topics have little, and so pull little.
        """
        cosines = self.smoothed @ seeds.T
        top = max(2, len(cosines) // (4 * len(seeds)))
        best = cosines.topk(top, dim=0).values.mean(0).clamp(min=1e-3)
        # A name that matches nothing well must not make its poor matches relevant.
        best = best.clamp(min=0.5 * float(best.median()))
        relevance, means = (cosines / best).amax(1), seeds
        cosines = cosines * (best.sqrt().mean() / best.sqrt())
        for _ in range(ROUNDS):
            shares = (SHARPNESS * cosines).softmax(1) * relevance.clamp(0, 1)[:, None] ** 2
            pull = shares.sum(0).clamp(max=UNLABELLED_ROWS)[:, None]
            means = directions(worth[:, None] * seeds + pull * directions(shares.T @ self.points))
            cosines = self.points @ means.T
        return means, relevance


class Placer:
    """Fits prototypes on any of a sample's rows. All is on the CPU."""

    def __init__(self, sample: Sample) -> None:
        names, table, self.classes = sample.names, sample.table, sample.classes
        assert names is not None
        unlabelled = table.latent[:0]
        if (given := sample.unlabelled) is not None:
            unlabelled = given.latent[np.unique(given.keys.numpy(), return_index=True)[1]]
        has_crowd, self.is_named = len(unlabelled) >= FEWEST_UNLABELLED, sample.is_named()
        own = group_means(directions(table.latent), table.targets, self.classes)[
            sample.totals() > 0
        ]
        is_varied = len(own) >= max(min(CLASSES_TO_CENTRE, self.classes / 2), 2)
        self.is_centred = has_crowd or is_varied or not sample.rests_on_names
        self.centre, words = torch.zeros(table.latent.shape[1]), directions(names.latent)
        if self.is_centred:
            self.centre = (directions(unlabelled) if has_crowd else own).mean(0)
            if names.scales is None:
                words = seen_from((self.centre + words.mean(0)) / 2, words)
            elif len(words) > 1:  # another tower's latents share nothing with the inputs' centre
                words = seen_from(words.mean(0), words)
        self.words = directions(group_means(words, names.targets, self.classes))
        self.rows, self.targets = seen_from(self.centre, table.latent), table.targets
        self.crowd = None
        if has_crowd:
            self.crowd = Crowd.of(seen_from(self.centre, unlabelled), self.classes)

    def fit(self, rows: Tensor) -> tuple[Prototypes, Relevance | None]:
        """The prototypes from the masked rows, and with unlabelled inputs the term that they give."""
        if not self.is_centred:  # what all inputs share would favour the classes that have rows
            rows = rows & ~self.is_named[self.targets]
        worth = NAME_ROWS * self.is_named + self.targets[rows].bincount(minlength=self.classes)
        means = directions(
            (NAME_ROWS * self.words).index_add(0, self.targets[rows], self.rows[rows])
        )
        relevance = None
        if (crowd := self.crowd) is not None:
            means, each = crowd.matched(means, worth)
            relevance = Relevance(self.centre, crowd.points, each, crowd.neighbours)
            worth = worth + UNLABELLED_ROWS
        gains = (1 + NOISE_ROWS / worth.clamp(min=1)).sqrt()
        return Prototypes(self.centre, means * (gains / gains.min())[:, None]), relevance
