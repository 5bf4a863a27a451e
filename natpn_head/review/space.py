"""The coordinates in which rows are compared: whitened by the spread within the known classes."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from natpn_head.density.clusters import clusters
from natpn_head.density.latent_map import LatentMap, column_scales, directions, usual_shrinkage
from natpn_head.density.moments import Moments, group_means
from natpn_head.fitting.gathering.sample import Sample

QUERIES_AT_ONCE = 512
MOST_COMPARED, CELL_ROWS = 4096, 256


@dataclass(frozen=True)
class Space:
    """The space in which items are compared. `known` (N, H) are the remembered rows in it.

    An embedding's points have unit length. A table's rows lie about 1 from their class's mean.
    """

    latent_map: LatentMap
    known: Tensor
    classes: Tensor

    @classmethod
    def of(cls, sample: Sample) -> Self:
        return cls.fit(sample.table.latent, sample.strata, sample.is_embedding())

    @classmethod
    def fit(cls, latent: Tensor, classes: Tensor, unit: bool) -> Self:
        """Fits the whitening to these latents and their classes. `unit` says that they are an embedding."""
        points = directions(latent) if unit else latent
        moments = Moments.of(points, classes, int(classes.max()) + 1)
        # With fewer rows than dimensions, the spread that was seen says little of the rest.
        width, spare = latent.shape[1], len(latent) - len(classes.unique())
        shrinkage = max(usual_shrinkage(unit), width / (width + spare))
        latent_map = LatentMap.fit(moments, None if unit else column_scales(latent), shrinkage)
        return cls(latent_map, _points(latent_map, latent), classes)

    def points(self, latent: Tensor) -> Tensor:
        return _points(self.latent_map, latent)

    def similarity(self, distances: Tensor) -> Tensor:
        """Distances as similarities, which are 1 for a copy. For embeddings it is the cosine."""
        halved = distances.square() / 2
        return 1 - halved if self.latent_map.unit else 1 / (1 + halved)


def nearest(
    queries: Tensor, points: Tensor, k: int, apart: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Each query's `k` nearest points: (Q, k) distances, rising, and indices.

    `apart` has a value per query and one per point. Pairs whose values are equal are infinitely
    far.
    """
    k, distances, indices = min(k, len(points)), [], []
    for part in torch.arange(len(queries)).split(QUERIES_AT_ONCE):
        gaps = torch.cdist(queries[part], points)
        if apart is not None:
            gaps.masked_fill_(apart[0][part, None] == apart[1], torch.inf)
        found = gaps.topk(k, largest=False)
        distances.append(found.values)
        indices.append(found.indices)
    return torch.cat(distances), torch.cat(indices)


def nearest_others(points: Tensor, k: int, keys: Tensor) -> tuple[Tensor, Tensor]:
    """`nearest` among the points themselves, but for those of an equal key, in linear time.

    Many points are first grouped into cells. The points of a cell are then compared only with the
    `MOST_COMPARED` that are nearest to its centre.
    """
    if len(points) <= MOST_COMPARED:
        return nearest(points, points, k, (keys, keys))
    cells = clusters(points, torch.Generator().manual_seed(0), len(points) // CELL_ROWS, rounds=3)
    sizes, order = cells.bincount(), cells.argsort(stable=True)
    around = nearest(group_means(points, cells, len(sizes)), points, MOST_COMPARED)[1]
    distances, indices = [], []
    for own, others in zip(order.split(sizes.tolist()), around, strict=True):
        others = torch.cat([own[:MOST_COMPARED], others]).unique()
        found = nearest(points[own], points[others], k, (keys[own], keys[others]))
        distances.append(found[0])
        indices.append(others[found[1]])
    return torch.cat(distances)[order.argsort()], torch.cat(indices)[order.argsort()]


def _points(latent_map: LatentMap, latent: Tensor) -> Tensor:
    whitened = latent_map.forward(latent.float())
    return directions(whitened) if latent_map.unit else whitened / whitened.shape[-1] ** 0.5
