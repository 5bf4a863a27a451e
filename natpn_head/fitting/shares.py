"""How much each term counts in the evidence, in units of its held-out deviation.

The figures maximise the mean AUROC on classes hidden from training splits; see docs/method.md.
"""

import math

import torch
from torch import Tensor

from natpn_head.data.rows import at_most
from natpn_head.density.latent_map import directions
from natpn_head.evidence import Evidence
from natpn_head.fitting.folds import Folds
from natpn_head.fitting.sample import Sample

TWO_CLASSES = {"latent": 0.27, "neighbours": 0.33, "logits": 0.33, "contrast": 0.07}
MANY_CLASSES = {"latent": 0.27, "neighbours": 0.08, "logits": 0.3, "contrast": 0.35}
MANY_FROM = 20
NO_CLASSES = {"latent": 0.15, "neighbours": 0.45, "direction": 0.4, "logits": 0.3}
TABLE = {"latent": 0.5, "neighbours": 0.4, "logits": 0.1}
# Classes of several modes: one Gaussian and one logit each describe them badly.
SEVERAL_MODES = {"latent": 0.1, "neighbours": 0.85, "logits": 0.05, "contrast": 0.0}
MAX_CHECKED_ROWS, MAX_NEIGHBOURS = 1000, 10_000
# Added to both counts of errors, so that a handful decide nothing.
PSEUDO_ERRORS = 10


def shares_of(evidence: Evidence, sample: Sample, folds: Folds, logits: Tensor) -> dict[str, float]:
    """`logits` (N, C) are held-out ones, where the rows have classes."""
    if not sample.is_embedding():
        return TABLE
    if all(term.name != "contrast" for term in evidence.terms):
        return NO_CLASSES
    many = math.log(sample.classes / 2) / math.log(MANY_FROM / 2)
    by_count = _between(TWO_CLASSES, MANY_CLASSES, many)
    return _between(by_count, SEVERAL_MODES, math.log2(_lead_of_neighbours(sample, folds, logits)))


def _lead_of_neighbours(sample: Sample, folds: Folds, logits: Tensor) -> float:
    """How many times more often the linear decoder errs than the nearest neighbour does."""
    table, held = sample.table, folds.held.nonzero()[:, 0]
    rows, others = held[at_most(len(held), MAX_CHECKED_ROWS)], at_most(len(table), MAX_NEIGHBOURS)
    similarity = table.latent[rows] @ directions(table.latent[others]).T
    same_fold = folds.assignment[rows, None] == folds.assignment[others]
    nearest = others[similarity.masked_fill(same_fold, -torch.inf).argmax(1)]
    guesses = (logits[rows].argmax(1), table.targets[nearest])
    linear, neighbour = (
        int((guess != table.targets[rows]).sum()) + PSEUDO_ERRORS for guess in guesses
    )
    return linear / neighbour


def _between(start: dict[str, float], end: dict[str, float], share: float) -> dict[str, float]:
    share = min(max(share, 0.0), 1.0)
    return {name: (1 - share) * start[name] + share * end[name] for name in start}
