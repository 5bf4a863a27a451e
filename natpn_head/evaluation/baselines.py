"""What a user could have for free. Every score is higher for more familiar inputs."""

from collections.abc import Callable

import torch
from torch import Tensor

from natpn_head.density.latent_map import column_scales, directions, principal_axes
from natpn_head.density.moments import Moments
from natpn_head.fitting.sample import Sample

Score = Callable[[Tensor], Tensor]


def distance_baselines(sample: Sample) -> dict[str, Score]:
    """Mahalanobis++ and kNN: on unit features for embeddings, standardised ones for tables."""
    latent, unit = sample.table.latent, sample.is_embedding()
    centre, scales = latent.mean(0), column_scales(latent)

    def prepared(features: Tensor) -> Tensor:
        features = features.float().nan_to_num(0, 0, 0)
        return directions(features) if unit else (features - centre) / scales

    points = prepared(latent)
    moments = Moments.of(points, sample.strata, max(sample.classes, 1))
    variances, axes = principal_axes(moments.scatter / len(points))
    whitening = axes / (variances + 1e-4 * variances.mean() + 1e-12).sqrt()
    means = moments.means[moments.counts > 0] @ whitening
    return {
        "Mahalanobis++": lambda features: -_nearest(prepared(features) @ whitening, means),
        "kNN": lambda features: -_nearest(prepared(features), points),
    }


def _nearest(queries: Tensor, points: Tensor) -> Tensor:
    return torch.cat([torch.cdist(part, points).amin(1) for part in queries.split(512)])
