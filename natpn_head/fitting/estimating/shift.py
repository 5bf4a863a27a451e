"""Cross-fits the shift signal."""

import torch
from torch import Tensor

from natpn_head.data.rows import Table, statistics_of
from natpn_head.density.latent_map import LatentMap, column_scales
from natpn_head.density.moments import Moments
from natpn_head.density.neighbourhood import NearestSpacing
from natpn_head.fitting.splitting.folds import Folds
from natpn_head.network import ShiftSignal

SHRINKAGE = 0.1
# Rare, varied pictures would use up the false alarms if distances were not judged by the spacing.
SPACING_POWER = 0.7
TAIL_QUANTILE, LEAST_SCALE = 0.02, 0.2


def fit_shift(
    table: Table, folds: Folds, device: torch.device
) -> tuple[ShiftSignal | None, Tensor | None]:
    """Fits the shift signal without each fold. Gives the first fold's, and the out-of-fold scores.

    Both are None where the rows have no statistics, or none can be held out.
    """
    statistics = {
        name: x.to(device).nan_to_num(0, 0, 0) for name, x in statistics_of(table).items()
    }
    if not statistics or not folds.count:
        return None, None
    signals = [_fit({n: x[rows] for n, x in statistics.items()}) for rows in folds.training()]
    scored = {name: x[folds.scored] for name, x in statistics.items()}
    each = torch.stack([signal.terms(scored) for signal in signals]).cpu()
    terms, signal = Folds(folds.assignment[folds.scored], folds.count).pick(each), signals[0].cpu()
    signal.centres, low = terms.quantile(torch.tensor([0.5, TAIL_QUANTILE]), dim=0)
    signal.scales = (signal.centres - low).clamp(min=LEAST_SCALE)
    return signal, signal.join(terms)


def _fit(statistics: dict[str, Tensor]) -> ShiftSignal:
    """Whitens each named group of statistics, and remembers some of its rows."""
    maps, neighbourhoods = [], []
    for values in statistics.values():
        moments = Moments.of(values, torch.zeros(len(values), dtype=torch.long), 1)
        shrinkage = min(SHRINKAGE + 0.1 * values.shape[1] / len(values), 0.5)
        maps.append(LatentMap.fit(moments, column_scales(values), shrinkage))
        neighbourhoods.append(NearestSpacing.fit(maps[-1](values), SPACING_POWER))
    ones = torch.ones(len(maps))
    return ShiftSignal(list(statistics), maps, neighbourhoods, 0 * ones, ones, adds_up=True)
