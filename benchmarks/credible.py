"""Do credible intervals hold what a head on five times as many other rows says?

`factor` fits DOUBT_FACTOR on training splits. `intervals` measures on test splits.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from features import readings, rows_of
from replay import fitted, predicted
from tables import arguments, markdown, publish

import natpn_head as natpn
from natpn_head.fitting.doubt import DOUBT_FACTOR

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


def held(p: natpn.Prediction, truth: torch.Tensor) -> float:
    low, high = p.credible_interval(LEVEL)
    return float(((low <= truth) & (truth <= high)).float().mean())


def factor(data: Path) -> str:
    """The factor at which the mean coverage is the level."""
    found = [pair for task in FITTED_ON for pair in pairs(data, task, "train")]
    doubts = [p._calibration.doubt / DOUBT_FACTOR for p, _ in found]

    def coverages(candidate: float) -> list[float]:
        for (p, _), doubt in zip(found, doubts, strict=True):
            p._calibration.doubt = candidate * doubt
        return [held(*pair) for pair in found]

    best = min(np.arange(0.3, 3, 0.05), key=lambda c: abs(np.mean(coverages(c)) - LEVEL))
    shares = coverages(best)
    return (
        f"On {len(found)} fits on training splits the factor is {best:.2f}, at which they cover "
        f"{min(shares):.0%} to {max(shares):.0%}."
    )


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
