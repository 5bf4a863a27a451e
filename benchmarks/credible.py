"""Do credible intervals hold what a head on five times as many other rows says?

`factor` fits ERROR_FACTORS on training splits. `intervals` measures on test splits.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from features import readings, rows_of
from replay import fitted, predicted
from tables import arguments, markdown, publish

import natpn_head as natpn
from natpn_head.fitting.estimating.standard_error import ERROR_FACTORS

SIZES, QUERIES, LEVEL = (10, 50, 200), 600, 0.9
# (backbone, corpus, classes to merge its labels into, if it has too few rows of each)
FITTED_ON = [
    ("minilm", "banking77", 6),
    ("minilm", "banking77", None),
    ("minilm", "ag_news", None),
    ("minilm", "sst2", None),
    ("distilbert", "ag_news", None),
    ("e5-small", "banking77", 2),
    ("resnet18", "eurosat", 2),
    ("resnet18", "eurosat", None),
    ("resnet18", "cifar10", None),
    ("dinov2", "cifar10", None),
    ("raw", "sensorless_drive", None),
]
# (backbone, corpus, column of real targets)
NUMBERS = [
    ("raw", "concrete", "strength"),
    ("raw", "kin8nm", "y"),
    ("minilm", "sst2", "label"),
    ("resnet18", "eurosat", "label"),
]
MEASURED_ON = [
    ("minilm-whole", "ag_news", None),
    ("minilm-whole", "sst2", None),
    ("minilm", "clinc150", 8),
    ("resnet18", "cifar10", 3),
]


def pairs(
    data: Path, task: tuple[str, str, int | None], split: str
) -> Iterator[tuple[natpn.Prediction, torch.Tensor]]:
    """For each size that the corpus allows: a prediction, and the better-fed head's probabilities."""
    backbone, corpus, merged = task
    table, x, random = (
        rows_of(data, backbone, corpus),
        readings(data, backbone, corpus),
        np.random.default_rng(0),
    )
    x = natpn.Reading(latent=x.latent, layers=x.layers)
    labels = np.unique(table["label"].astype(str), return_inverse=True)[1] % (merged or len(table))
    train = random.permutation(np.flatnonzero(table["split"] == "train"))
    queries = random.permutation(np.flatnonzero(table["split"] == split))[
        : min(QUERIES, len(train) // 6)
    ]
    by_class = [
        train[(labels[train] == c) & ~np.isin(train, queries)] for c in np.unique(labels[train])
    ]
    for size in SIZES:
        if len(enough := [rows for rows in by_class if len(rows) >= 6 * size]) > 1:
            asked = x.take(queries[np.isin(labels[queries], [labels[rows[0]] for rows in enough])])
            few, many = (
                np.concatenate([rows[part] for rows in enough])
                for part in (slice(size), slice(size, 6 * size))
            )
            p, better = (predicted(fitted(x.take(r), labels[r]), asked) for r in (few, many))
            yield p, better.probs.gather(1, p.probs.argmax(1, keepdim=True))[:, 0]


def number_pairs(
    data: Path, task: tuple[str, str, str]
) -> Iterator[tuple[natpn.Prediction, torch.Tensor]]:
    """The same for real targets, on training rows; a column of labels counts by its parity."""
    table = rows_of(data, *task[:2])
    if task[0] == "raw":
        x = natpn.Reading(
            latent=torch.tensor(table.drop(columns=[task[2], "split"]).to_numpy("f4"))
        )
    else:
        x = readings(data, *task[:2])
    x, y = natpn.Reading(latent=x.latent, layers=x.layers), table[task[2]]
    y = y.to_numpy() if y.dtype == float else y.factorize()[0] % 2.0
    rows = np.flatnonzero(table["split"] == "train")
    queries, train = np.split(np.random.default_rng(0).permutation(rows), [200])
    for size in (30, 60, 120):
        p, better = (
            predicted(fitted(x.take(r), y[r], task="regression"), x.take(queries))
            for r in (train[:size], train[size : 6 * size])
        )
        yield p, better.value


def held(p: natpn.Prediction, truth: torch.Tensor) -> float:
    low, high = p.credible_interval(LEVEL)
    return float(((low <= truth) & (truth <= high)).float().mean())


def factor(data: Path) -> str:
    found = {
        "classes": [pair for task in FITTED_ON for pair in pairs(data, task, "train")],
        "numbers": [pair for task in NUMBERS for pair in number_pairs(data, task)],
    }
    rows = [
        [kind, len(own), *_best_factor(own, ERROR_FACTORS[kind])] for kind, own in found.items()
    ]
    return markdown(["Target", "Fits on training splits", "Factor", "They then cover"], rows)


def _best_factor(found: list[tuple[natpn.Prediction, torch.Tensor]], present: float) -> list[str]:
    """The factor at which the mean coverage is the level, and the range of coverages there."""
    standard_errors = [p._calibration.standard_error / present for p, _ in found]

    def coverages(candidate: float) -> list[float]:
        for (p, _), standard_error in zip(found, standard_errors, strict=True):
            p._calibration.standard_error = candidate * standard_error
        return [held(*pair) for pair in found]

    best = min(np.arange(0.2, 3, 0.05), key=lambda c: abs(np.mean(coverages(c)) - LEVEL))
    shares = coverages(best)
    return [f"{best:.2f}", f"{min(shares):.0%} to {max(shares):.0%}"]


def intervals(data: Path) -> str:
    rows = []
    for task in MEASURED_ON:
        found = list(pairs(data, task, "test"))
        ends = [p.credible_interval(LEVEL) for p, _ in found]
        widths = [float((high - low).mean()) for low, high in ends]
        cells = [f"{held(*pair):.0%}, {w:.2f} wide" for pair, w in zip(found, widths, strict=True)]
        name = f"{task[0].removesuffix('-whole')}, {task[1]}" + f" as {task[2]} classes" * bool(
            task[2]
        )
        rows.append([name, *cells, f"{widths[0] / widths[-1]:.1f}×"])
    return markdown(["90% intervals hold", *(f"{n} rows a class" for n in SIZES), "Narrower"], rows)


PARTS = {part.__name__: part for part in (factor, intervals)}

if __name__ == "__main__":
    options = arguments(__doc__, PARTS)
    for part in options.only:
        publish(f"credible {part}", PARTS[part](options.data), options.write)
