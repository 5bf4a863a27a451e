"""Finds the rows with one wild value, such as 999999 for "missing", that would blind a head."""

from dataclasses import replace

import torch
from torch import Tensor

from natpn_head.basics.notices import listed, warn
from natpn_head.data.rows import at_most
from natpn_head.fitting.gathering.sample import Sample

# A value is wild if it lies this many times farther from the median than all tame ones do. A
# heavy tail has no such gap.
GAP = 10.0
# Where most of a column is one value, the other columns must show what is tame.
SPARSE_GAP = 1000.0
MAX_SHARE, MIN_ROWS = 0.05, 10


def without_wild_rows(sample: Sample) -> tuple[Sample, Tensor]:
    """Leaves out, with a warning, rows that hold a wild value. Also gives the indices of the others."""
    table = sample.table
    if not len(table):
        return sample, table.owners
    # A backbone gives no such value, and an unusual picture's patches are what the memory is for.
    wild = _wild(table.latent) & (sample.patches is None)
    if table.targets.is_floating_point():
        wild |= _wild(table.targets.reshape(len(table), -1))
    # Rows that are most of their class are that class.
    wild &= (2 * sample.strata.bincount(wild.float()) < sample.strata.bincount())[sample.strata]
    if wild.any():
        warn(
            f"Rows {listed(table.owners[wild].unique().tolist())} hold a feature or a target far "
            "from all the others, so the fit leaves them out. Correct them if they are mistakes."
        )
        sample = replace(sample, table=table.take(~wild))
    return sample, (~wild).nonzero()[:, 0]


def _wild(values: Tensor) -> Tensor:
    """An (N,) mask of the rows of (N, D) values that lie beyond a wide gap in some column."""
    if len(values) < MIN_ROWS:
        return torch.zeros(len(values), dtype=torch.bool)
    some = values[at_most(len(values), 500)]
    centre = some.median(0).values
    usual = (some - centre).abs().quantile(0.75, dim=0)
    farthest = torch.maximum(values.amax(0) - centre, centre - values.amin(0))
    least = torch.where(usual > 0, GAP * usual, SPARSE_GAP * usual.median().clamp(min=1))
    suspect = farthest > least
    apart = (values[:, suspect] - centre[suspect]).abs()
    top = apart.topk(max(int(MAX_SHARE * len(values)), 1) + 1, dim=0).values
    is_past_gap = (top[:-1] > GAP * top[1:]) & (top[:-1] > least[suspect])
    return (apart >= top[:-1].masked_fill(~is_past_gap, torch.inf).amin(0)).any(1)
