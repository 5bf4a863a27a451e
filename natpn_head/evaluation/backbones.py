"""Measures a backbone on the rows of its own fit, and tells real differences from noise."""

from dataclasses import dataclass

import numpy as np
import scipy
import torch

from natpn_head.fitting.context import Context
from natpn_head.fitting.fit import fit_head
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.labels import Labels

ROUNDS = 4
# Margins are of 90% intervals.
DEVIATIONS = 1.645


@dataclass(frozen=True)
class Mean:
    """A mean over rows. `parts` has what each cluster of rows adds to its error."""

    value: float
    parts: dict[int, float]

    @classmethod
    def of(cls, values: np.ndarray, clusters: np.ndarray) -> "Mean":
        """The mean of values, of which those in one cluster are not independent."""
        own, places = np.unique(clusters, return_inverse=True)
        errors = np.bincount(places, values - values.mean()) / len(values)
        return cls(float(values.mean()), dict(zip(own.tolist(), errors.tolist(), strict=True)))

    def plus(self, other: "Mean", factor: float = 1.0) -> "Mean":
        """This mean plus a multiple of another. Errors that the same rows cause add up or cancel."""
        both = self.parts.keys() | other.parts.keys()
        parts = {x: self.parts.get(x, 0.0) + factor * other.parts.get(x, 0.0) for x in both}
        return Mean(self.value + factor * other.value, parts)

    @property
    def margin(self) -> float:
        return DEVIATIONS * float(np.linalg.norm(list(self.parts.values())))

    def differs_from(self, other: "Mean") -> bool:
        gap = self.plus(other, -1)
        return abs(gap.value) > gap.margin


@dataclass(frozen=True)
class Trial:
    """Held-out results. `quality` is the accuracy, or for numbers the mean absolute error.

    `loss` ranks backbones: the Brier score, which is steadier than accuracy, or the log loss.
    """

    quality: Mean
    loss: Mean
    detection: Mean | None


def trial_of(sample: Sample, labels: Labels, context: Context) -> Trial:
    """Cross-fits on the remembered rows, and again with each quarter of the classes hidden."""
    fitted, table = fit_head(sample, labels, context), sample.table
    family, rows = fitted.network.family, fitted.held_out
    if len(rows) < 2:
        raise ValueError("Too few rows could be held out to compare on. Add rows or groups.")
    targets, clusters = table.targets[fitted.rows], _clusters(sample)
    errors = family.errors(rows.value, targets).reshape(len(rows), -1).mean(1)
    if (probs := family.probs(rows.estimate, rows.log_evidence)) is None:
        quality, losses = errors, family.log_loss(rows.estimate, rows.log_evidence, targets)
    else:
        quality, losses = 1 - errors, (probs - family.members(targets).float()).square().sum(1)
    own = [Mean.of(x.double().numpy(), clusters[fitted.rows.numpy()]) for x in (quality, losses)]
    # A hidden grade lies between the others, where nobody would want it refused.
    hides = sample.classes > 2 and not family.is_ordered
    return Trial(own[0], own[1], _detection(sample, labels, context) if hides else None)


def _clusters(sample: Sample) -> np.ndarray:
    """Each row's cluster, as the first input of its group. It is the same for every backbone."""
    _, first, places = np.unique(
        sample.table.groups.numpy(), return_index=True, return_inverse=True
    )
    return sample.table.owners.numpy()[first][places]


def _detection(sample: Sample, labels: Labels, context: Context) -> Mean | None:
    """The mean AUROC of held-out rows against hidden classes, with DeLong's errors."""
    random = torch.Generator().manual_seed(context.settings.seed)
    order, clusters, rounds = (
        torch.randperm(sample.classes, generator=random),
        _clusters(sample),
        [],
    )
    for hidden in order.tensor_split(min(ROUNDS, sample.classes)):
        kept = torch.isin(torch.arange(sample.classes), hidden, invert=True).nonzero()[:, 0]
        fitted = fit_head(sample.keeping(kept), labels.only(kept.tolist()), context)
        is_hidden = torch.isin(sample.strata, hidden)
        if not len(fitted.held_out):
            continue
        with torch.no_grad():
            parts = is_hidden.nonzero()[:, 0].split(2048)
            low = torch.cat([fitted.network(sample.table.take(x))[1] for x in parts]).numpy()
        high = fitted.held_out.log_evidence.numpy()
        ranks = np.split(scipy.stats.rankdata(np.concatenate([high, low])), [len(high)])
        beats = (ranks[0] - scipy.stats.rankdata(high)) / len(low)
        is_beaten = 1 - (ranks[1] - scipy.stats.rankdata(low)) / len(high)
        familiar = Mean.of(beats, clusters[~is_hidden.numpy()][fitted.rows.numpy()])
        rounds.append(
            familiar.plus(Mean(0.0, Mean.of(is_beaten, clusters[is_hidden.numpy()]).parts))
        )
    total = Mean(0.0, {})
    for own in rounds:
        total = total.plus(own, 1 / len(rounds))
    return total if rounds else None
