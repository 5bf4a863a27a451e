"""A task of answers.py as flat judged items, with a way to fit a head on some and score the rest."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import replay
import torch
from answer_tasks import TASKS, answers_of, replayed, rows_of
from corpora import read_corpus
from features import CACHE, SST2, read_all

import natpn_head as natpn
from natpn_head.data.rows import Reading
from natpn_head.network.verifier import ANSWER_VIEWS, scores_of_logits

KEPT = ["sst-2:sst2", "sst-2:clothing_reviews"]
QUIET = {"batch_size": 256, "progress": False}


@dataclass(frozen=True)
class Judged:
    """Whole answers, or their parts: each one's row, verdict, own scores and layers."""

    rows: np.ndarray
    right: np.ndarray
    scores: np.ndarray
    layers: np.ndarray

    def of(self, rows: np.ndarray) -> "Judged":
        chosen = np.isin(self.rows, rows)
        return Judged(*(x[chosen] for x in vars(self).values()))

    @property
    def views(self) -> np.ndarray:
        return self.layers[:, :ANSWER_VIEWS]


@dataclass(frozen=True)
class Trial:
    """`items` are the parts where answers have any, and else the `wholes`.

    `predicted` fits a head on some rows, and gives its prediction for others, which are sorted.
    """

    table: pd.DataFrame
    wholes: Judged
    items: Judged
    predicted: Callable[[np.ndarray, np.ndarray], natpn.Prediction]

    def rows(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.table["split"] == split)

    def drawn(self, most: int, seed: int) -> np.ndarray:
        """Random training rows that have at most this many judged items, and are no more."""
        rows = np.random.default_rng(seed).permutation(self.rows("train"))
        counts = np.bincount(self.items.rows, minlength=len(self.table))[rows]
        return np.sort(rows[counts.cumsum() <= most][:most])


def fitted(model: natpn.NatPNModel, rows: pd.DataFrame) -> natpn.NatPNModel:
    given = (list(rows["input"]), list(rows["reference"]))
    return model.fit(*given, groups=list(rows["group"]), **QUIET)


@functools.lru_cache(1)
def trial(data: Path, name: str) -> Trial:
    if name not in TASKS:
        return _kept(data, name.split(":")[1])
    model, table, wholes, parts = replayed(data, name), rows_of(data, name), [], []
    for row, own in zip(table.itertuples(), answers_of(data, name), strict=True):
        whole, each = model._adapter.verdicts(row.input, own.answer, row.reference)
        read = zip([whole, *each], own.scores.numpy(), own.layers.numpy(), strict=True)
        first, *rest = ((row.Index, *x) for x in read)
        wholes.append(first)
        parts += rest

    def predicted(train: np.ndarray, test: np.ndarray) -> natpn.Prediction:
        return fitted(model, table.iloc[train]).predict(list(table["input"][test]), **QUIET)

    both = [Judged(*map(np.array, zip(*x, strict=True))) for x in (wholes, parts) if x]
    return Trial(table, both[0], both[-1], predicted)


def _kept(data: Path, corpus: str) -> Trial:
    """The SST-2 classifier. It was trained on that set's training split, so the dev split stands in."""
    table = read_corpus(data, corpus).query("text != ''")
    if corpus == "sst2":
        table = table.query("split != 'train'").replace({"split": {"dev": "train"}})
        labels = table["label"] == "positive"
    else:
        table = pd.concat([table.query("split == 'train'")[:1300], table.query("split == 'test'")])
        labels = table["recommended"] == 1
    if not (path := CACHE / f"answers-sst-2-{corpus}.pt").exists():
        adapter = natpn.attach(SST2, keep_classifier=True)._adapter
        torch.save(read_all(adapter, list(table["text"])).tensors(), path)
    read, targets = Reading.of(torch.load(path)), torch.tensor(labels.to_numpy()).long()

    def predicted(train: np.ndarray, test: np.ndarray) -> natpn.Prediction:
        model = replay.fitted(read.take(torch.tensor(train)), targets[train])
        return replay.predicted(model, read.take(torch.tensor(test)))

    layers = torch.cat([read.layers[:, 1 - ANSWER_VIEWS :], read.latent[:, None]], 1)
    columns = (read.logits.argmax(1) == targets, scores_of_logits(read.logits), layers)
    judged = Judged(np.arange(len(read)), *(x.numpy() for x in columns))
    table = pd.DataFrame({"split": list(table["split"]), "group": range(len(table))})
    return Trial(table, judged, judged, predicted)
