"""The features that the review benchmark runs on, and what its parts share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from features import features, rows_of

import natpn_head as natpn

TASKS = [
    ("minilm", "banking77"),
    ("minilm", "clinc150"),
    ("resnet18", "cifar10"),
    ("dinov2", "eurosat"),
]
MOST_TRAINING_ROWS = 4000
# Inputs of no class, nor of any that the task could gain: news and film reviews; house numbers.
JUNK = {"minilm": ["ag_news", "sst2"], "resnet18": ["svhn"], "dinov2": ["svhn"]}


@dataclass(frozen=True)
class Task:
    name: str
    x: np.ndarray
    y: np.ndarray
    test_x: np.ndarray
    test_y: np.ndarray
    junk: np.ndarray

    @property
    def classes(self) -> int:
        return int(self.y.max()) + 1

    def accuracy(self, head: natpn.NatPNHead) -> float:
        return float(np.mean(np.array(head.predict(self.test_x).value) == self.test_y))

    def hiding(self, random: np.random.Generator) -> tuple[natpn.NatPNHead, np.ndarray]:
        """A head that lacks a quarter of the classes, and a mask of their test rows."""
        hidden = random.permutation(self.classes)[: -(-self.classes // 4)]
        is_known = ~np.isin(self.y, hidden)
        return fitted(self.x[is_known], self.y[is_known]), np.isin(self.test_y, hidden)


def load(data: Path, backbone: str, corpus: str, develop: bool) -> Task:
    """To `develop`, the last rows of the shuffled training split stand in for the test split."""
    table, x = rows_of(data, backbone, corpus), features(data, backbone, corpus)
    random = np.random.default_rng(develop)
    train, test = (np.flatnonzero(table["split"] == split) for split in ("train", "test"))
    train = random.permutation(train)
    if develop:
        train, test = np.split(train, [len(train) - min(len(test), len(train) // 2)])
    train, labels = train[:MOST_TRAINING_ROWS], table["label"].to_numpy().astype(str)
    y = np.searchsorted(np.unique(labels[train]), labels)
    junk = np.concatenate([features(data, backbone, x)[develop:1000:2] for x in JUNK[backbone]])
    return Task(f"{backbone}, {corpus}", x[train], y[train], x[test], y[test], junk)


def fitted(x: np.ndarray, y: np.ndarray, **options: Any) -> natpn.NatPNHead:
    return natpn.NatPNHead().fit(x, y, progress=False, **options)


def mixed(is_new: np.ndarray, rows: int, share: float, random: np.random.Generator) -> np.ndarray:
    """The positions of a batch in which this share is new."""
    new = random.permutation(np.flatnonzero(is_new))[: round(share * rows)]
    return np.concatenate([new, random.permutation(np.flatnonzero(~is_new))[: rows - len(new)]])


def unit(x: np.ndarray) -> np.ndarray:
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def percent(values: Any) -> str:
    return f"{100 * np.mean(values):.1f}"
