"""Fits the weights of the evidence on training splits, and shows what each term is worth.

A term's worth is the AUROC that is lost when the weights are fitted again without it.
"""

from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from replay import fitted
from tables import arguments, markdown, publish
from tasks import HIDDEN, Split
from torch import Tensor
from training_tasks import KEPT, NO_CLASSES, TrainingTask, load_training_split, training_tasks

from natpn_head.evaluation.metrics import auroc
from natpn_head.evidence.gaps import gaps_of, scores_of
from natpn_head.fitting.estimating.shares import SHARES, TERM_NAMES, blend_of

# Far strays are easier and less telling, so together they count half as much as hidden classes.
# Where a task hides no class, they get that share too.
FAR_SHARE = 0.5
# A term with less than this share of a set is not worth its time in `predict`.
LEAST_SHARE = 0.04
# These sets have few tasks, and one would shrink to nothing in a blend if its sum were free.
IS_KEPT = torch.tensor([name.startswith("kept") for name in SHARES])
# They are also drawn towards their mean, lest a set drop a term that its few backbones do not need.
# This is the most that costs the training tasks under 0.05 of AUROC.
PULL = 0.3
SAMPLED, PAIRINGS, STEPS, LEARNING_RATE, STEEPNESS = 300, 4, 80, 0.04, 5.0

# Each term's squared gaps of the queries, and the share that each set of weights has.
Scored = tuple[dict[str, Tensor], dict[str, float]]


@mock.patch.dict(SHARES, dict.fromkeys(SHARES, (1.0,) * len(TERM_NAMES)))
def squared_gaps(task: TrainingTask, split: Split) -> Scored:
    """All that this script knows of the head, which is made to fit every term."""
    if task.kind == NO_CLASSES:
        model = fitted(split.train, split.labels.float(), task="regression")
    else:
        model = fitted(split.train, None if task.kind == KEPT else split.labels)
    network = model._head.network
    gaps, bank = network.evidence.gaps, network.evidence.bank
    with torch.no_grad():
        scores = scores_of(gaps.terms, network.outputs(split.queries)[1])
    squares = gaps_of((gaps.centres - scores) / gaps.units).square()
    own = {term.name: x for term, x in zip(gaps.terms, squares.T, strict=True)}
    classes = 0 if bank.votes is None else bank.votes.shape[1]
    logits = split.train.logits
    in_use = None if logits is None else len(logits.argmax(1).unique()) / logits.shape[1]
    return own, blend_of(classes, bank.is_embedding, network.width, in_use)


@dataclass(frozen=True)
class Pair:
    """A task's familiar queries and one kind of unfamiliar ones, each as (rows, sets, terms)."""

    task: TrainingTask
    is_near: bool
    importance: float
    familiar: Tensor
    unfamiliar: Tensor

    def auroc(self, weights: Tensor) -> float:
        return auroc(*(-(x * weights).sum((1, 2)) for x in (self.familiar, self.unfamiliar)))


def collect(data: Path) -> tuple[list[Pair], list[str], list[str]]:
    """The pairs, and the names of the sets and of the terms."""
    scored = []
    for task in training_tasks():
        split = load_training_split(data, task)
        sizes = {name: len(rows) for name, rows in split.unfamiliar.items()}
        scored.append((task, len(split.test), sizes, *squared_gaps(task, split)))
    sets, names = list(SHARES), list(TERM_NAMES)
    pairs = []
    for task, known, sizes, terms, shares in scored:
        absent = torch.zeros(known + sum(sizes.values()))
        values = torch.stack([terms.get(name, absent) for name in names], 1)
        blended = torch.tensor([shares.get(name, 0.0) for name in sets])[:, None] * values[:, None]
        familiar, *others = blended.split([known, *sizes.values()])
        for name, rows in zip(sizes, others, strict=True):
            far_share = FAR_SHARE + (HIDDEN not in sizes)
            importance = 1.0 if name == HIDDEN else far_share / len(sizes.keys() - {HIDDEN})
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
        high, low = (-(x @ weights.flatten() + 1e-6).sqrt() for x in (familiar, unfamiliar))
        gaps = torch.stack([low.roll(37 * turn, 1) - high for turn in range(PAIRINGS)])
        misordered = (STEEPNESS * gaps / (high.std(1, keepdim=True) + 1e-6)).sigmoid()
        optimizer.zero_grad()
        apart = ((weights - weights[IS_KEPT].mean(0)) * allowed)[IS_KEPT].square().sum()
        (misordered.mean((0, 2)) @ importance + PULL * apart).backward()
        optimizer.step()
        schedule.step()
        weights.data = weights.data.clamp(min=0) * allowed
        weights.data[IS_KEPT] /= weights.data[IS_KEPT].sum(1, keepdim=True) + 1e-9
    return weights.detach()


def mean_auroc(pairs: list[Pair], weights: Tensor) -> float:
    figures = [pair.auroc(weights) for pair in pairs]
    return 100 * float(np.average(figures, weights=[pair.importance for pair in pairs]))


def report(pairs: list[Pair], sets: list[str], names: list[str], write: bool) -> None:
    used = torch.stack([pair.familiar.any(0) for pair in pairs])
    allowed = used.any(0).float()
    first = fit_weights(pairs, allowed)
    allowed *= first >= LEAST_SHARE * first.sum(1, keepdim=True)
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
        shares = zip(weights[:, term] / scales, used.any(0)[:, term], strict=True)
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
    report(*collect(options.data), options.write)


if __name__ == "__main__":
    main()
