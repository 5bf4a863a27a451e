"""Heads from good examples only: defects, one class against the rest, and false alarms.

The part "defects" needs anomalib. The part "choices" reads training tiles only.
"""

import io
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import inspection_peers
import numpy as np
import pandas as pd
import replay
import timm
import torch
from corpora import inputs_of, read_corpus
from features import readings, rows_of
from inspection_peers import DINOV2, RESNET, Peer
from PIL import Image
from pytorch_ood import detector
from sklearn.covariance import LedoitWolf
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from tables import arguments, markdown, publish
from torch import Tensor
from torch.nn import functional

import natpn_head as natpn
from natpn_head.data.rows import Reading
from natpn_head.density import patch_memory
from natpn_head.encoding.batches import Pass
from natpn_head.evidence import patches
from natpn_head.fitting.recipes import good_examples

NAMES = {RESNET: "ResNet-18", DINOV2: "DINOv2-small", "mpnet": "MPNet"}
# PatchCore's fit grows with the fourth power of the side, and takes a quarter of an hour at 224.
# Under about 32,000 patches, its loop fragments glibc's heap until the memory runs out.
TILE_SIZES = {RESNET: 128, DINOV2: 182}
# (corpus, backbone, size of the pictures, most training and test rows of a class)
ONE_CLASS = [
    ("eurosat", RESNET, 96, 150, 40),
    ("caltech20", DINOV2, 98, 35, 15),
    ("stackoverflow", "mpnet", 0, 100, 50),
]
SPLITS, TILE_FITS, BUDGET, QUIET = 100, 10, 0.05, {"progress": False}
PEER_SEEDS = (0, 1, 2)
CHOICES = {
    "The defaults": None,
    "The nearest patch, not a blend of 8": (patch_memory, "NEIGHBOURS", 1),
    "The worst 16 patches, not 2": (patches, "WORST", 16),
    "Patches alone": (good_examples, "ONSETS", (1e3, 1e3)),
    "Pictures always taken to be alike": (good_examples, "VARIETIES", (2, 3)),
    "Pictures always taken to be varied": (good_examples, "VARIETIES", (-2, -1)),
    "Earlier layers count as the last does": (good_examples, "LATENT_SHARE", 0.25),
}


@cache
def backbone_at(name: str, size: int) -> tuple[torch.nn.Module, Callable]:
    whole = {"crop_pct": 1.0, "crop_mode": "squash", "interpolation": "bicubic"}
    return inspection_peers.backbone(name, size), timm.data.create_transform(size, **whole)


def attached(name: str, size: int) -> natpn.NatPNModel:
    backbone, transform = backbone_at(name, size)
    return natpn.attach(backbone, task="anomaly", processor=transform)


def read(name: str, size: int, table: pd.DataFrame) -> Reading:
    """All that the head reads of some pictures, so that many fits can share one pass."""
    model = attached(name, size)
    encoder, run = model._encoder(), Pass(32, False, statistics=True)
    parts = [
        x.items.reading() for x in encoder.batches(encoder.source(inputs_of(table), None), run)
    ]
    model.detach()
    return Reading.join(parts)


def fitted(rows: Reading, groups: Any = None) -> natpn.NatPNModel:
    model = natpn.NatPNModel(replay.Replay(rows, "anomaly"), "anomaly", None)
    return model.fit(replay.flat(rows), groups=groups, **QUIET)


def auroc(is_bad: Any, scores: Any) -> float:
    return 100 * roc_auc_score(np.asarray(is_bad), np.asarray(scores))


def timed(function: Callable, *arguments: Any, **options: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def mean_and_range(figures: np.ndarray) -> str:
    spread = f" ({figures.min():.1f} to {figures.max():.1f})" if len(figures) > 1 else ""
    return f"{figures.mean():.1f}{spread}"


def defects(data: Path) -> dict[str, str]:
    found = [
        row for corpus in ("magnetic_tile", "mvtec_bottle") for row in defects_of(data, corpus)
    ]
    names = ["Backbone", "Method"]
    return {
        "defects": markdown(
            ["Data", *names, "Picture AUROC", "Pixel AUROC"], [x[:5] for x in found]
        ),
        "defect speed": markdown(
            [*names, "`fit`", "`predict`, a picture"],
            [x[1:3] + x[5:] for x in found if x[0] == "magnetic_tile"],
        ),
    }


def defects_of(data: Path, corpus: str) -> Iterator[list[str]]:
    """For each backbone and method: the three names, both AUROCs and both times."""
    table = read_corpus(data, corpus)
    train, test = (
        table.query("split == 'train' and label == 'good'"),
        table.query("split == 'test'"),
    )
    good, asked = inputs_of(train), inputs_of(test)
    truth = np.concatenate([np.ravel(Image.open(io.BytesIO(mask))) > 0 for mask in test["mask"]])

    def measured(fit: Callable, predict: Callable, **options: Any) -> list[float]:
        """Picture AUROC, pixel AUROC, seconds to fit, and milliseconds to predict a picture."""
        fitting = timed(fit, good, **options)[1]
        (scores, maps), seconds = timed(predict, asked)
        pixels = torch.cat([own.flatten() for own in maps])
        aurocs = auroc(test["label"] != "good", scores), auroc(truth, pixels)
        return [*aurocs, fitting, 1000 * seconds / len(asked)]

    for name, size in TILE_SIZES.items():
        (backbone, transform), model = backbone_at(name, size), attached(name, size)

        def predict(pictures: list, model: natpn.NatPNModel = model) -> tuple[Tensor, Any]:
            p = model.predict(pictures, **QUIET)
            return -p.log_evidence, p.anomaly_map

        found = {"NatPN": [measured(model.fit, predict, groups=train.get("group"), **QUIET)]}
        for method in ("PatchCore", "PaDiM"):
            peers = (Peer(method, name, backbone, transform, seed) for seed in PEER_SEEDS)
            found[method] = [measured(peer.fit, peer.predict) for peer in peers]
        model.detach()
        for method, runs in found.items():
            *aurocs, seconds, milliseconds = np.transpose(runs)
            times = f"{seconds.mean():.1f} s", f"{milliseconds.mean():.0f} ms"
            yield [
                corpus,
                f"{NAMES[name]}, {size} px",
                method,
                *map(mean_and_range, aurocs),
                *times,
            ]


@cache
def rows_and_readings(data: Path, case: tuple) -> tuple[pd.DataFrame, Reading]:
    corpus, name, size, train, test = case
    if not size:
        return rows_of(data, name, corpus), readings(data, name, corpus)
    table = read_corpus(data, corpus)
    most = table["split"].map({"train": train, "test": test})
    table = table[table.groupby(["split", "label"]).cumcount() < most].reset_index(drop=True)
    return table, read(name, size, table)


def where(mask: pd.Series) -> Tensor:
    return torch.tensor(np.flatnonzero(mask))


def peer_scores(train: Tensor, asked: Tensor) -> Iterator[tuple[str, Any]]:
    """On the last layer, scaled to unit length. Higher is stranger."""
    train, asked = functional.normalize(train), functional.normalize(asked)
    one_class = torch.zeros(len(train), dtype=torch.long)
    for k in (1, 5):
        knn = detector.KNN(None, k=k).fit_features(train, one_class)
        yield f"kNN, k = {k}", knn.predict_features(asked)
    mahalanobis = detector.Mahalanobis(None).fit_features(train, one_class)
    yield "Mahalanobis++", mahalanobis.predict_features(asked)
    yield "Mahalanobis++, Ledoit-Wolf", LedoitWolf().fit(train).mahalanobis(asked)
    yield "IsolationForest", -IsolationForest(random_state=0).fit(train).score_samples(asked)


def one_class(data: Path) -> dict[str, str]:
    columns = {}
    for case in ONE_CLASS:
        (table, rows), each = rows_and_readings(data, case), []
        is_test = table["split"] == "test"
        asked = rows.take(where(is_test))
        for label in sorted(table["label"][is_test].unique()):
            train = rows.take(where((table["split"] == "train") & (table["label"] == label)))
            scores = {"NatPN": -replay.predicted(fitted(train), asked).log_evidence}
            scores |= peer_scores(train.latent, asked.latent)
            is_other = table["label"][is_test] != label
            each.append({method: auroc(is_other, x) for method, x in scores.items()})
        columns[f"{case[0]}, {NAMES[case[1]]}"] = pd.DataFrame(each).mean()
    found = pd.DataFrame(columns).assign(Mean=lambda frame: frame.mean(axis=1))
    return {"one class": markdown(["AUROC", *found], found.map("{:.1f}".format).itertuples())}


def alarms_of(model: natpn.NatPNModel, rows: Tensor) -> float:
    return float(np.mean(model.predict(rows, **QUIET).decision != "accept"))


def after_calibrate(model: natpn.NatPNModel, pool: Tensor, count: int, seed: int) -> float:
    order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(seed))
    model.calibrate(pool[order[:count]], false_alarm=BUDGET, **QUIET)
    return alarms_of(model, pool[order[count:]])


def mean_and_error(shares: list[float]) -> str:
    return f"{np.mean(shares):.1%} ± {100 * np.std(shares, ddof=1) / len(shares) ** 0.5:.1f}"


def alarms(data: Path) -> dict[str, str]:
    """Each fit gets half of the good groups or rows; its splits share out the other half."""
    tile = read_corpus(data, "magnetic_tile").query("label == 'good'").reset_index(drop=True)
    tile_rows = read(RESNET, 96, tile)
    cases = {
        "magnetic_tile, with `groups`": (tile, tile_rows, True),
        "magnetic_tile, without": (tile, tile_rows, False),
        "eurosat": (*rows_and_readings(data, ONE_CLASS[0]), False),
        "stackoverflow": (*rows_and_readings(data, ONE_CLASS[2]), False),
    }
    lines = []
    for title, (table, rows, is_grouped) in cases.items():
        before, after, labels = [], [], table["label"].unique()
        for fit in range(TILE_FITS):
            own = table[table["label"] == labels[fit % len(labels)]]
            units = own["group"] if "group" in own else own.index.to_series()
            is_fitted = units.isin(units.drop_duplicates().sample(frac=0.5, random_state=fit))
            train, pool = (rows.take(torch.tensor(own.index[x])) for x in (is_fitted, ~is_fitted))
            model = fitted(train, units[is_fitted].tolist() if is_grouped else None)
            before.append(alarms_of(model, flat := replay.flat(pool)))
            seeds = range(fit, SPLITS, TILE_FITS)
            after += [after_calibrate(model, flat, 50, seed) for seed in seeds]
        lines.append([title, mean_and_error(before), mean_and_error(after)])
    header = [
        "Good inputs",
        f"After `fit`, {TILE_FITS} splits",
        f"After `calibrate`, {SPLITS} splits",
    ]
    return {"anomaly alarms": markdown(header, lines)}


def choices(data: Path) -> dict[str, str]:
    """What each constant of the method earns, on rows that no other table is tested on."""
    tile = read_corpus(data, "magnetic_tile").query("split == 'train'").reset_index(drop=True)
    is_fitted = (tile["label"] == "good") & (tile["group"] % 3 > 0)
    tasks = {"Training tiles": [(tile, read(RESNET, 128, tile), is_fitted, "good")]}
    for case in ONE_CLASS[:2]:
        table, rows = rows_and_readings(data, case)
        rows, table = rows.take(where(table["split"] == "train")), table.query("split == 'train'")
        is_first = table.groupby("label").cumcount() < 0.7 * case[3]
        tasks[f"Training rows of {case[0]}"] = [
            (table, rows, is_first & (table["label"] == label), label)
            for label in table["label"].unique()[:4]
        ]

    def measured(table: pd.DataFrame, rows: Reading, is_fitted: pd.Series, good: str) -> float:
        is_bad = table["label"] != good
        is_asked = ~is_fitted & (~is_bad | (is_bad.cumsum() <= 200))
        groups = table["group"][is_fitted].tolist() if "group" in table else None
        model = fitted(rows.take(where(is_fitted)), groups)
        p = replay.predicted(model, rows.take(where(is_asked)))
        return auroc(is_bad[is_asked], -p.log_evidence)

    lines = []
    for title, change in CHOICES.items():
        with mock.patch.object(*change) if change else nullcontext():
            means = [np.mean([measured(*task) for task in each]) for each in tasks.values()]
        lines.append([title, *(f"{mean:.1f}" for mean in means)])
    return {"anomaly choices": markdown(["Picture AUROC", *tasks], lines)}


PARTS = {"defects": defects, "one-class": one_class, "alarms": alarms, "choices": choices}

if __name__ == "__main__":
    given = arguments(__doc__, PARTS)
    for part in given.only:
        for name, text in PARTS[part](given.data).items():
            publish(name, text, given.write)
