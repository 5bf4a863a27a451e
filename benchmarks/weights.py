"""Fits the weights of the evidence on training splits, and shows what each term is worth.

A term's worth is the AUROC that is lost when the weights are fitted again without it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from replay import fitted
from tables import arguments, markdown, publish
from tasks import HIDDEN, Split
from torch import Tensor
from training_tasks import KEPT, NO_CLASSES, TrainingTask, load_training_split, training_tasks

from natpn_head.evaluation.metrics import auroc
from natpn_head.fitting.estimating.shares import blend_of

# Far strays are easier and less telling, so together they count half as much as hidden classes.
FAR_SHARE = 0.5
SAMPLED, PAIRINGS, STEPS, LEARNING_RATE, STEEPNESS = 300, 4, 80, 0.04, 5.0

# Each term's standardised scores of the queries, and the share that each set of weights has.
Scored = tuple[dict[str, Tensor], dict[str, float]]


def term_scores(task: TrainingTask, split: Split) -> Scored:
    """All that this script knows of the head. Higher scores are more familiar."""
    if task.kind == NO_CLASSES:
        model = fitted(split.train, split.labels.float(), task="regression")
    else:
        model = fitted(split.train, None if task.kind == KEPT else split.labels)
    evidence, queries = model._head.network.evidence, split.queries
    values = evidence.scores(evidence.views(queries.latent, queries.logits, queries.layers))
    familiar = values[: len(split.test)]
    terms = {
        term.name: (own - theirs.mean()) / term.unit(theirs)
        for term, own, theirs in zip(evidence.terms, values.T, familiar.T, strict=True)
        if term.share
    }
    classes = 0 if evidence.bank.votes is None else evidence.bank.votes.shape[1]
    return terms, blend_of(classes, evidence.bank.is_embedding, queries.latent.shape[1])


@dataclass(frozen=True)
class Pair:
    """A task's familiar queries and one kind of unfamiliar ones, each as (rows, sets, terms)."""

    task: TrainingTask
    is_near: bool
    importance: float
    familiar: Tensor
    unfamiliar: Tensor

    def auroc(self, weights: Tensor) -> float:
        return auroc(*((x * weights).sum((1, 2)) for x in (self.familiar, self.unfamiliar)))


def collect(
    data: Path, score: Callable[[TrainingTask, Split], Scored]
) -> tuple[list[Pair], list[str], list[str]]:
    """The pairs, and the names of the sets and of the terms."""
    scored = []
    for task in training_tasks():
        split = load_training_split(data, task)
        sizes = {name: len(rows) for name, rows in split.unfamiliar.items()}
        scored.append((task, len(split.test), sizes, *score(task, split)))
    sets = list(dict.fromkeys(name for *_, shares in scored for name in shares))
    names = list(dict.fromkeys(name for *_, terms, _ in scored for name in terms))
    pairs = []
    for task, known, sizes, terms, shares in scored:
        absent = torch.zeros(known + sum(sizes.values()))
        values = torch.stack([terms.get(name, absent) for name in names], 1)
        blended = torch.tensor([shares.get(name, 0.0) for name in sets])[:, None] * values[:, None]
        familiar, *others = blended.split([known, *sizes.values()])
        for name, rows in zip(sizes, others, strict=True):
            importance = 1.0 if name == HIDDEN else FAR_SHARE / len(sizes.keys() - {HIDDEN})
            pairs.append(Pair(task, name == HIDDEN, importance, familiar, rows))
    return pairs, sets, names


def fit_weights(pairs: list[Pair], allowed: Tensor) -> Tensor:
    """Non-negative (sets, terms) weights, by descent on a smooth share of misordered rows."""

    def sampled(rows: Tensor) -> Tensor:
        return rows[torch.arange(SAMPLED) % len(rows)].flatten(1)

    familiar = torch.stack([sampled(pair.familiar) for pair in pairs])
    unfamiliar = torch.stack([sampled(pair.unfamiliar) for pair in pairs])
    importance = torch.tensor([pair.importance for pair in pairs])
    weights = (0.2 * allowed).requires_grad_()
    optimizer = torch.optim.Adam([weights], LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)
    for _ in range(STEPS):
        high, low = familiar @ weights.flatten(), unfamiliar @ weights.flatten()
        gaps = torch.stack([low.roll(37 * turn, 1) - high for turn in range(PAIRINGS)])
        misordered = (STEEPNESS * gaps / (high.std(1, keepdim=True) + 1e-6)).sigmoid()
        optimizer.zero_grad()
        (misordered.mean((0, 2)) @ importance).backward()
        optimizer.step()
        schedule.step()
        weights.data = weights.data.clamp(min=0) * allowed
    return weights.detach()


def mean_auroc(pairs: list[Pair], weights: Tensor) -> float:
    figures = [pair.auroc(weights) for pair in pairs]
    return 100 * float(np.average(figures, weights=[pair.importance for pair in pairs]))


def report(pairs: list[Pair], sets: list[str], names: list[str], write: bool) -> None:
    used = torch.stack([pair.familiar.any(0) for pair in pairs])
    allowed = used.any(0).float()
    weights = fit_weights(pairs, allowed)
    # Sets that a task blends share one scale, so that the printed weights blend as these do.
    together = used.any(2).float()
    scales = ((together.T @ together > 0) * weights.sum(1)).amax(1)
    rows = []
    for term, name in enumerate(names):
        without = fit_weights(pairs, allowed.index_fill(1, torch.tensor(term), 0))
        own = [pair for pair, x in zip(pairs, used, strict=True) if x[:, term].any()]
        worth = mean_auroc(own, weights) - mean_auroc(own, without)
        most = 100 * max(pair.auroc(weights) - pair.auroc(without) for pair in own)
        shares = zip(weights[:, term] / scales, allowed[:, term], strict=True)
        shown = [f"{share:.2f}" if applies else "" for share, applies in shares]
        rows.append([name, *shown, f"{worth:+.2f}", f"{most:+.1f}"])
    publish("weights", markdown(["Weight", *sets, "Mean worth", "Greatest worth"], rows), write)

    rows = []
    for backbone in dict.fromkeys(pair.task.backbone for pair in pairs):
        own = [pair for pair in pairs if pair.task.backbone == backbone]
        blind = fit_weights([pair for pair in pairs if pair.task.backbone != backbone], allowed)
        kinds = ([pair for pair in own if pair.is_near == near] for near in (True, False))
        figures = [
            f"{mean_auroc(kind, weights):.1f} / {mean_auroc(kind, blind):.1f}" if kind else ""
            for kind in kinds
        ]
        rows.append([backbone, *figures])
    header = ["AUROC, fitted with / without the backbone", "Hidden classes", "Far strays"]
    publish("weights by backbone", markdown(header, rows), write)


def main() -> None:
    options = arguments(__doc__)
    report(*collect(options.data, term_scores), options.write)


if __name__ == "__main__":
    main()
