"""Cross-fits the shift signal."""

import torch
from torch import Tensor

from natpn_head.density import Density
from natpn_head.density.latent_map import LatentMap, column_scales
from natpn_head.density.mixture import Mixture
from natpn_head.density.moments import Moments
from natpn_head.rows import Table
from natpn_head.shift import ShiftSignal
from natpn_head.training.densities import clusters
from natpn_head.training.folds import Folds

# A shift breaks the statistics' correlations, so their small eigenvalues must stay small.
SHRINKAGE = 0.005
# Wider statistics get one Gaussian; narrower ones a mixture with full covariances.
MAX_MIXTURE_WIDTH = 16
TAIL_QUANTILE = 0.02


def fit_shift(table: Table, folds: Folds) -> tuple[ShiftSignal | None, Tensor | None]:
    """The first fold's signal, and the held-out rows' scores."""
    statistics = {name: values.nan_to_num(0, 0, 0) for name, values in table.statistics().items()}
    if not statistics or not folds.count:
        return None, None
    signals = [_fit({n: x[rows] for n, x in statistics.items()}) for rows in folds.training()]
    terms = folds.pick(torch.stack([signal.terms(statistics) for signal in signals]))[folds.held]
    signal = signals[0]
    signal.centres, low = terms.quantile(torch.tensor([0.5, TAIL_QUANTILE]), dim=0)
    signal.scales = (signal.centres - low).clamp(min=1.0)
    return signal, signal.join(terms)


def _fit(statistics: dict[str, Tensor]) -> ShiftSignal:
    signal = ShiftSignal(list(statistics), [])
    for index, values in enumerate(statistics.values()):
        together = torch.zeros(len(values), dtype=torch.long)
        shrinkage = min(SHRINKAGE + 0.1 * values.shape[1] / len(values), 0.5)
        whiten = LatentMap.fit(Moments.of(values, together, 1), column_scales(values), shrinkage)
        w, narrow = whiten(values), values.shape[1] <= MAX_MIXTURE_WIDTH
        base = Mixture.fit(w, clusters(w), w.shape[1]) if narrow else Mixture.round(0 * w[:1], 1.0)
        signal.maps[index] = whiten
        signal.densities.append(Density.onto(base))
    return signal
