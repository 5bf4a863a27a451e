"""Cross-fits the shift signal."""

import torch
from torch import Generator, Tensor

from natpn_head.data.rows import Table, statistics_of
from natpn_head.density import Density
from natpn_head.density.clusters import clusters
from natpn_head.density.latent_map import LatentMap, column_scales
from natpn_head.density.mixture import Mixture
from natpn_head.density.moments import Moments
from natpn_head.fitting.splitting.folds import Folds
from natpn_head.network import ShiftSignal

# A shift breaks the statistics' correlations, so their small eigenvalues must stay small.
SHRINKAGE = 0.005
# Wider statistics get one Gaussian; narrower ones a mixture with full covariances.
MAX_MIXTURE_WIDTH = 16
TAIL_QUANTILE = 0.02


def fit_shift(
    table: Table, folds: Folds, random: Generator, device: torch.device
) -> tuple[ShiftSignal | None, Tensor | None]:
    """Fits the shift signal without each fold. Gives the first fold's, and the out-of-fold scores.

    Both are None where the rows have no statistics, or none can be held out.
    """
    statistics = {
        name: x.to(device).nan_to_num(0, 0, 0) for name, x in statistics_of(table).items()
    }
    if not statistics or not folds.count:
        return None, None
    signals = [
        _fit({n: x[rows] for n, x in statistics.items()}, random) for rows in folds.training()
    ]
    each = torch.stack([signal.terms(statistics) for signal in signals]).cpu()
    terms, signal = folds.pick(each)[folds.scored], signals[0].cpu()
    signal.centres, low = terms.quantile(torch.tensor([0.5, TAIL_QUANTILE]), dim=0)
    signal.scales = (signal.centres - low).clamp(min=1.0)
    return signal, signal.join(terms)


def _fit(statistics: dict[str, Tensor], random: Generator) -> ShiftSignal:
    """Fits a whitening and a small Gaussian mixture to each named group of statistics."""
    maps, densities = [], []
    for values in statistics.values():
        together = torch.zeros(len(values), dtype=torch.long)
        shrinkage = min(SHRINKAGE + 0.1 * values.shape[1] / len(values), 0.5)
        maps.append(
            LatentMap.fit(Moments.of(values, together, 1), column_scales(values), shrinkage)
        )
        w = maps[-1](values)
        if w.shape[1] <= MAX_MIXTURE_WIDTH:
            densities.append(Density(Mixture.fit(w, clusters(w, random), w.shape[1], random)))
        else:
            densities.append(Density(Mixture.round(0 * w[:1], 1.0)))
    return ShiftSignal(
        list(statistics), maps, densities, torch.zeros(len(maps)), torch.ones(len(maps))
    )
