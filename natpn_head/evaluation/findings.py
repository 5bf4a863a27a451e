"""What the report shows beside the metrics: confused pairs, suspect labels, new groups and a map."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from natpn_head.basics.precision import float32_by_default
from natpn_head.data.rows import at_most
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.labels import Label
from natpn_head.review.describing import described
from natpn_head.review.grouping import new_groups
from natpn_head.review.results import Audit, Group
from natpn_head.review.space import Space
from natpn_head.review.traffic import Traffic

PAIRS, GROUPS, EXAMPLES, MAPPED_ROWS = 10, 20, 3, 1000
UNFAMILIAR = -1

Display = Callable[[list[int]], list[Any]]


@dataclass(frozen=True)
class Confusion:
    """A class that is often taken for another. `share` is of its rows; `shown` are some of their inputs."""

    truth: Label
    predicted: Label
    rows: int
    share: float
    shown: list[Any]


@dataclass(frozen=True)
class Map:
    """Points to draw: (N, H) latents, with each one's class or `UNFAMILIAR`, and its new group or −1."""

    points: np.ndarray
    classes: np.ndarray
    groups: np.ndarray


@dataclass
class Findings:
    """What the review methods find, or None where they do not apply. `audit` runs when it is called."""

    confusions: list[Confusion] | None = None
    groups: list[tuple[Group, list[Any]]] | None = None
    latents: Map | None = None
    audit: Callable[[], Audit] | None = field(default=None, repr=False)


@float32_by_default()
def findings_of(
    traffic: Traffic, classes: Tensor, sample: Sample | None, display: Display
) -> Findings:
    """Reviews the items. `classes` are their true ones: `UNFAMILIAR` for strays, 0 if a task has none."""
    found = Findings()
    if traffic.family.strata:
        found.confusions = _confusions(traffic, classes, display)
    if sample is not None:
        groups, gaps = new_groups(traffic, sample)
        largest = described(groups, gaps, display)[:GROUPS]
        examples = _shown([group.examples for group in largest], display)
        found.groups = list(zip(largest, examples, strict=True))
        rows = traffic.readable.nonzero()[:, 0]
        rows = rows[at_most(len(rows), MAPPED_ROWS)]
        points = Space.of(sample).points(traffic.latent[rows])
        shown = torch.where(groups < GROUPS, groups, -1)
        found.latents = Map(points.numpy(), classes[rows].numpy(), shown[rows].numpy())
    return found


def _confusions(traffic: Traffic, classes: Tensor, display: Display) -> list[Confusion]:
    names, predicted = traffic.labels.classes, traffic.strata
    wrong = defaultdict(list)
    for row in ((classes != predicted) & (classes != UNFAMILIAR)).nonzero()[:, 0].tolist():
        wrong[int(classes[row]), int(predicted[row])].append(row)
    worst = sorted(wrong.items(), key=lambda pair: -len(pair[1]))[:PAIRS]
    examples = _shown([rows for _, rows in worst], display)
    sizes = Counter(classes.tolist())
    return [
        Confusion(names[truth], names[taken_for], len(rows), len(rows) / sizes[truth], shown)
        for ((truth, taken_for), rows), shown in zip(worst, examples, strict=True)
    ]


def _shown(lists: list[list[int]], display: Display) -> list[list[Any]]:
    """The first few inputs of each list of rows, fetched in one call, as a stream is read anew for each."""
    inputs = iter(display([row for rows in lists for row in rows[:EXAMPLES]]))
    return [[next(inputs) for _ in rows[:EXAMPLES]] for rows in lists]
