"""How each result moves when one tuned constant is halved, doubled or switched off.

python benchmarks/constants.py DATA [--only detection audit discover share select] [--write]

It uses training splits alone. A constant near 1, such as a quantile, moves by its distance from 1.
"""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from features import readings, rows_of
from replay import fitted as fitted_on_readings
from replay import predicted
from review import labelling, matched
from review_tasks import TASKS, Task, fitted, load, mixed
from sklearn.metrics import average_precision_score, roc_auc_score
from tables import arguments, markdown, publish

from natpn_head import Reading

# Each trial gives one figure, from a head and inputs that were made beforehand where that can be.
Trials = Iterator[Callable[[], float]]
ROWS = 1500


class Constant(NamedTuple):
    """`off` is the value at which it has no effect, if there is one."""

    module: str
    name: str
    off: Any = None
    is_near_one: bool = False


def tasks(data: Path) -> Iterator[Task]:
    for names in TASKS:
        own = load(data, *names, develop=True)
        yield Task(own.name, own.x[:ROWS], own.y[:ROWS], own.test_x, own.test_y, own.junk)


def detection(data: Path) -> Trials:
    """AUROC for a hidden quarter of the classes, with the earlier layers."""
    for names in TASKS:
        table, x, random = rows_of(data, *names), readings(data, *names), np.random.default_rng(0)
        x = Reading(latent=x.latent, layers=x.layers)
        y = np.unique(table["label"].astype(str), return_inverse=True)[1]
        rows = random.permutation(np.flatnonzero(table["split"] == "train"))[: 2 * ROWS]
        train, asked = np.array_split(rows, 2)
        is_known = np.isin(y, random.permutation(y.max() + 1)[(y.max() + 4) // 4 :])
        train = train[is_known[train]]

        yield partial(_auroc, x.take(train), y[train], x.take(asked), is_known[asked])


def _auroc(known: Reading, labels: np.ndarray, asked: Reading, is_known: np.ndarray) -> float:
    head = fitted_on_readings(known, torch.tensor(labels))
    return roc_auc_score(is_known, predicted(head, asked).log_evidence)


def audit(data: Path) -> Trials:
    """Average precision, with 15% of the labels flipped to the next class."""
    for task in tasks(data):
        is_flipped = np.random.default_rng(0).random(len(task.y)) < 0.15
        head = fitted(task.x, (task.y + is_flipped) % task.classes)
        yield lambda head=head, truth=is_flipped: average_precision_score(
            truth, head.audit().to_pandas().sort_values("id")["score"]
        )


def discover(data: Path) -> Trials:
    """F1 of the groups."""
    for task in tasks(data):
        head, is_new = task.hiding(random := np.random.default_rng(0))
        rows = mixed(is_new, min(len(is_new), ROWS), 0.2, random)
        x, truth = task.test_x[rows], np.where(is_new[rows], task.test_y[rows], -1)
        yield lambda head=head, x=x, truth=truth: matched(
            truth, np.array(head.discover(x, progress=False).groups)
        )


def share(data: Path) -> Trials:
    """One minus the error of the unfamiliar share."""
    for task in tasks(data):
        head, is_new = task.hiding(random := np.random.default_rng(0))
        for truth in (0, 0.1, 0.3):
            x = task.test_x[mixed(is_new, 300, truth, random)]
            yield (
                lambda head=head, x=x, truth=truth: (
                    1 - abs(head.drift(x, progress=False).unfamiliar_share.value - truth)
                )
            )


def select(data: Path) -> Trials:
    """Accuracy after two rounds of labelling, on the pictures, where a round is quick."""
    for task in list(tasks(data))[2:]:
        for seed in range(2):
            yield lambda task=task, seed=seed: labelling(task, "select", 30, seed, 2)[0][-1]


CONSTANTS = {
    detection: [
        Constant("fitting.estimating.banks", "RIDGE"),
        Constant("fitting.estimating.banks", "SEPARATION_POWER", 0.0),
        Constant("fitting.estimating.banks", "LATENT_FAVOUR", 1.0),
        Constant("fitting.estimating.cross_fitting", "PSEUDO_ROWS", 1e9),
        Constant("fitting.estimating.cross_fitting", "LEAST_VOTE", 0.0),
        Constant("density.bank", "SHARPNESS"),
        Constant("evidence.alarm", "ALARM_FROM", 0.0),
    ],
    audit: [
        Constant("review.suspects", "VOTERS"),
        Constant("review.label_noise", "ROUNDS"),
        Constant("review.label_noise", "MIN_NOISE", 1e-6),
        Constant("review.label_noise", "FIRMNESS"),
        Constant("review.label_noise", "MIN_GAIN", 0.0),
        Constant("review.suspects", "STRAY_DEVIATIONS"),
    ],
    discover: [
        Constant("review.grouping", "MIN_GROUP"),
        Constant("review.grouping", "SEED_CHANCE", None, True),
        Constant("review.grouping", "JOIN_CHANCE", 0.0),
        Constant("review.grouping", "MEMBER_QUANTILE", None, True),
        Constant("review.grouping", "COSINE_SLACK", 1.0, True),
        Constant("review.grouping", "SAME_COSINE", 1.0, True),
        Constant("review.grouping", "ROUNDS", 1),
        Constant("review.junk", "FAR_QUANTILE", None, True),
    ],
    share: [
        Constant("review.novelty", "NEIGHBOURS"),
        Constant("review.novelty", "REFERENCE_PER_INPUT"),
        Constant("review.novelty", "MEAN_SPREAD", 1e3),
        Constant("review.novelty", "DEVIATION", 1.0, True),
        Constant("review.novelty", "CROWDING_SLACK", 0.0),
    ],
    select: [
        Constant("review.selection", "UNCERTAINTY_POWER", 0),
        Constant("review.selection", "FAR_SHARE", 0.0),
    ],
}


def lines(data: Path, part: Callable[[Path], Trials]) -> Iterator[list[str]]:
    trials = list(part(data))

    def measured() -> float:
        return 100 * float(np.mean([trial() for trial in trials]))

    usual = measured()
    for constant in CONSTANTS[part]:
        module = import_module(f"natpn_head.{constant.module}")
        value, cells = getattr(module, constant.name), []
        scaled = [1 - (1 - value) / x if constant.is_near_one else value * x for x in (0.5, 2)]
        for other in (*map(type(value), scaled), constant.off):
            with mock.patch.object(module, constant.name, other):
                cells.append("" if other is None else f"{measured() - usual:+.1f}")
        name = f"`{constant.module.rpartition('.')[2]}.{constant.name}`"
        print(name, *cells, flush=True)
        yield [f"{part.__name__}: {usual:.1f}", name, value, *cells]


if __name__ == "__main__":
    given = arguments(__doc__, [part.__name__ for part in CONSTANTS])
    table = [
        x for part in CONSTANTS if part.__name__ in given.only for x in lines(given.data, part)
    ]
    header = ["Result", "Constant", "Value", "Halved", "Doubled", "Off"]
    publish("constants", markdown(header, table), given.write)
