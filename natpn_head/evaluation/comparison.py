"""Our evidence beside the baselines: on unfamiliar inputs, or on classes hidden in their place."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from natpn_head.data.rows import Reading, Scores, at_most
from natpn_head.evaluation.baselines import baseline_scores
from natpn_head.evaluation.metrics import auroc
from natpn_head.fitting.context import Context, training_modes
from natpn_head.fitting.fit import fit_head
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.network import PosteriorNetwork
from natpn_head.state import FitState

OURS = "NatPN"
HIDDEN_SHARE, ROUNDS = 0.25, 3
MAX_COMPARED_ROWS = 10_000


@dataclass(frozen=True)
class Comparison:
    aurocs: dict[str, float]
    # Our log evidence on both sides, for the report's picture.
    familiar: Tensor
    unfamiliar: Tensor
    hidden_classes: int = 0


def of_own_score(familiar: Scores, unfamiliar: Scores) -> Comparison:
    high, low = familiar.log_evidence, unfamiliar.log_evidence
    return Comparison({OURS: auroc(high, low)}, high, low)


def compare(
    state: FitState, context: Context, familiar: Scores, unfamiliar: Scores | None
) -> Comparison | None:
    """Measures our evidence and the baselines against unfamiliar items, or else against hidden classes.

    None where there are neither unfamiliar inputs nor enough classes to hide some.
    """
    sample = state.memory.sample("evaluate")
    rows, targets = _some(familiar).with_labels()
    if unfamiliar is not None:
        # Patches are too many to keep, and an exit's evidence is not the network's.
        is_scored = state.network.reads_patches() or state.cascade is not None
        network = None if is_scored else state.network.on_cpu()
        return _on(network, sample, rows, _some(unfamiliar), context)
    present = targets.unique() if sample.classes else targets[:0]
    if sample.classes < 3 or len(present) < 2:
        return None
    count = max(1, min(round(HIDDEN_SHARE * len(present)), sample.classes - 2))
    shuffled = present[torch.randperm(len(present), generator=context.random)]
    rounds = []
    for hidden in shuffled[: len(present) // count * count].split(count)[:ROUNDS]:
        kept = torch.isin(torch.arange(sample.classes), hidden, invert=True).nonzero()[:, 0]
        rest = sample.keeping(kept)
        if len(rest.table) and not rest.rests_on_names:
            stand_in = fit_head(rest, state.labels.only(kept.tolist()), context).network
            seen = rows if rows.logits is None else replace(rows, logits=rows.logits[:, kept])
            is_hidden = torch.isin(targets, hidden)
            rounds.append(_on(stand_in, rest, seen.take(~is_hidden), seen.take(is_hidden), context))
    if not rounds:
        return None
    means = {name: sum(r.aurocs[name] for r in rounds) / len(rounds) for name in rounds[0].aurocs}
    return replace(rounds[0], aurocs=means, hidden_classes=count)


def _some(scores: Scores) -> Scores:
    return scores.take(at_most(len(scores), MAX_COMPARED_ROWS))


@torch.no_grad()
def _on(
    network: PosteriorNetwork | None,
    sample: Sample,
    familiar: Scores,
    unfamiliar: Scores,
    context: Context,
) -> Comparison:
    """The AUROC of a network's evidence, or else of the items' own, and of each baseline."""
    both, known = Reading.join([familiar.reading(), unfamiliar.reading()]), len(familiar)
    if network is None:
        ours = torch.cat([familiar.log_evidence, unfamiliar.log_evidence])
    else:
        parts = torch.arange(len(both)).split(2048)
        ours = torch.cat([network(both.take(rows))[1] for rows in parts])
    with training_modes(), torch.no_grad():
        scores = {OURS: ours} | baseline_scores(sample, both, context.random)
    aurocs = {name: auroc(values[:known], values[known:]) for name, values in scores.items()}
    return Comparison(aurocs, ours[:known], ours[known:])
