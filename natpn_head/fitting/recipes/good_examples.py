"""The recipe of task="anomaly": the default's evidence without a decoder, and that of patches."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from natpn_head.data.rows import Patches
from natpn_head.density.latent_map import directions
from natpn_head.density.moments import tame_deviation
from natpn_head.evidence.gaps import Gaps
from natpn_head.evidence.patches import WHOLE_WEIGHT, WORST, PatchMap, WorstPatches, worst
from natpn_head.families import Family
from natpn_head.families.no_target import no_target
from natpn_head.fitting.estimating.cross_fitting import CrossFit, cross_fit
from natpn_head.fitting.estimating.shares import TERM_NAMES
from natpn_head.fitting.gathering.patch_pool import Memories, condensed, ranks_from_farthest
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.fitting.recipes.base import Candidate
from natpn_head.fitting.recipes.evidence_only import EvidenceOnly
from natpn_head.fitting.splitting.folds import Folds
from natpn_head.network import PosteriorNetwork
from natpn_head.network.anomaly import AnomalyNetwork

# Good examples lie around their own mean, so their directions from it are only noise. Nor can they
# show which view matters. `anomalies.py --only choices` tries other shares for the latent's view.
SHARES = dict.fromkeys(TERM_NAMES, 0.0) | {"closeness": 1.0}
LATENT_SHARE = 0.7
# Of the log distance of the worst patches, and of the closeness of the whole.
LEAST_DEVIATIONS = (0.02, 0.3)
# A map's 1 is the worst patch of the good picture at this quantile.
MAP_QUANTILE = 0.95
# Where good pictures are alike, the whole must not drown a small defect. Where they are as varied
# as photographs of a kind, each has patches of its own, and only the whole knows another kind.
# `anomalies.py --only choices` tries each onset alone.
VARIETIES, ONSETS = (0.1, 0.2), (1.5, -0.5)


@dataclass(frozen=True)
class GoodExamples(EvidenceOnly):
    """Fits evidence alone, on rows that all belong to one kind."""

    refuse = staticmethod(no_target)

    def candidates(self, families: list[Family], folds: Folds) -> list[Candidate]:
        crossed = cross_fit(self._placed, folds, self.context, None, SHARES, LATENT_SHARE)
        patch_map = kept = None
        if self.sample.patches is not None:
            crossed, patch_map, kept = self._with_patches(folds.or_by_row(), crossed)
        evidence, log_evidence = crossed.evidence(families[0], self.context)
        width, nothing = self.sample.table.latent.shape[1], torch.zeros(len(log_evidence), 0)
        network = AnomalyNetwork(width, families[0], evidence, patch_map)
        return [Candidate(network, nothing, log_evidence, 0.0, patches=kept)]

    def around(self, trained: PosteriorNetwork, folds: Folds) -> Candidate:
        return self.best(folds)

    def _with_patches(self, folds: Folds, crossed: CrossFit) -> tuple[CrossFit, PatchMap, Patches]:
        """Adds the gap of a picture's worst patches to those of the picture as a whole.

        Also gives what measures the patches, and the patches to remember.
        """
        patches = self.sample.patches
        assert patches is not None
        memories = Memories(patches.vectors, self.context.device)
        memory, members = memories.of(torch.ones(len(patches), dtype=torch.bool))
        distances = held_out_distances(self.sample, folds, memories)
        if (is_unseen := distances.isnan()).any():
            distances[is_unseen] = memories.distances(memory, is_unseen)
        largest = largest_per_row(self.sample, distances)[folds.scored]
        onset = float(np.interp(self._variety(distances, memories), VARIETIES, ONSETS))
        scores = torch.cat([-worst(largest)[:, None], crossed.scores], 1)
        crossed = replace(crossed, gaps=_led_by_patches(crossed.gaps, scores, onset), scores=scores)
        patch_map = PatchMap(memory.cpu(), largest[:, 0].quantile(MAP_QUANTILE))
        return crossed, patch_map, condensed(patches, distances, members)

    def _variety(self, distances: Tensor, memories: Memories) -> float:
        """How varied the good pictures are, from 0 for copies upwards.

        The variance of the latents' directions, times the share of a patch that is new.
        """
        spread = directions(self.sample.table.latent).var(0, correction=0).sum()
        return float(spread * distances.median().square() / (memories.variance + 1e-20))


def _led_by_patches(whole: Gaps, scores: Tensor, onset: float) -> Gaps:
    """Puts the worst patches' gap first. Closeness, which is next, is heard `onset` deviations out."""
    # Few pictures say little of how much the next will differ.
    least = torch.tensor(LEAST_DEVIATIONS) * (1 + 10 / len(scores))
    of_patches, of_whole = tame_deviation(scores[:, :2]).maximum(least)
    centres = [scores[:, 0].median(), whole.centres[0] - onset * of_whole, *whole.centres[1:]]
    units = [of_patches, of_whole / WHOLE_WEIGHT, *whole.units[1:]]
    terms, weights = [WorstPatches(), *whole.terms], torch.cat([torch.ones(1), whole.weights])
    return Gaps(terms, torch.stack(centres), torch.stack(units), weights, whole.width)


def worst_of_each(sample: Sample, folds: Folds, device: torch.device) -> Tensor:
    """How far each picture's worst patches lie from other pictures', or the median if it is in no fold."""
    assert sample.patches is not None
    distances = held_out_distances(sample, folds, Memories(sample.patches.vectors, device))
    found = worst(largest_per_row(sample, distances))
    return torch.where(found.isnan(), found.nanmedian(), found).nan_to_num()


def held_out_distances(sample: Sample, folds: Folds, memories: Memories) -> Tensor:
    """Each patch's distance from a memory that was chosen without its fold; NaN if it is in none.

    Leaving a picture's patches out of one memory would not do: they kept others from being chosen.
    """
    assert sample.patches is not None
    keys = sample.patches.keys
    distances = torch.full((len(keys),), torch.nan)
    for fold in range(folds.count):
        is_held = torch.isin(keys, sample.table.keys[folds.assignment == fold])
        if not is_held.all():
            distances[is_held] = memories.distances(memories.of(~is_held)[0], is_held)
    return distances


def largest_per_row(sample: Sample, distances: Tensor) -> Tensor:
    """(rows, WORST): the distances of each picture's farthest patches, falling."""
    assert sample.patches is not None
    keys, pictures = sample.patches.keys.unique(return_inverse=True)
    ranks = ranks_from_farthest(pictures, distances)
    is_worst = ranks < WORST
    largest = torch.zeros(len(keys), WORST)
    largest[pictures[is_worst], ranks[is_worst]] = distances[is_worst]
    return largest[torch.searchsorted(keys, sample.table.keys)]
