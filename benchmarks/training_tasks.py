"""Detection tasks made of training splits alone, on which the evidence may be tuned.

Familiar queries are training rows that the fit is not given. Unfamiliar ones are hidden classes
(near), and the training rows of other data sets (far).
"""

import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from classifiers import TUNED
from features import rows_of
from tasks import HIDDEN, Split, read

from natpn_head import Reading

MAX_FAMILIAR, MAX_NEAR, MAX_FAR = 500, 400, 200
CLASSES, NO_CLASSES, KEPT = "classes", "no classes", "kept"
# The known classes are dealt into three labels, each of which then has several modes.
MERGED = "classes merged"
# (known classes, rows of each)
TEXT_SIZES = {
    "banking77": [(50, 10), (50, 40), (20, 30), (8, 30), (3, 25)],
    "clinc150": [(100, 10), (110, 24), (30, 20), (5, 15), (2, 10)],
    "ag_news": [(3, 100), (2, 30)],
}
PICTURE_SIZES = {
    "cifar10": [(8, 150), (7, 20), (6, 100), (3, 120), (2, 50)],
    "eurosat": [(7, 110), (7, 15), (4, 100), (2, 50)],
}
# (backbone, corpus, rows of each class), each with two to five classes.
FEW = [
    *((backbone, "caltech20", 24) for backbone in ("resnet18", "resnet50", "dinov2")),
    *((backbone, "stackoverflow", 50) for backbone in ("minilm", "roberta")),
    *((backbone, "cifar10", 100) for backbone in ("resnet18", "resnet50", "dinov2")),
    ("roberta", "clinc150", 10),
    ("distilbert", "banking77", 30),
]
# The last two of `TUNED` are left for the tests alone.
KEPT_ON = [(name, tuned.corpus, tuned.known, 120) for name, tuned in list(TUNED.items())[:-2]]
KEPT_ON += [(name, corpus, known, 12) for name, corpus, known, _ in KEPT_ON]
KEPT_ON += [
    (backbone, *traffic)
    for backbone in ("resnet18", "resnet50")
    for traffic in (("caltech20", 10, 24), ("caltech20", 4, 24), ("cifar10", 4, 100))
]
KEPT_ON += [("resnet50", "eurosat", 5, 100), ("resnet50", "cifar10", 7, 40)]
KEPT_ON += [("resnet18", "cifar10", 2, 200), ("resnet50", "caltech20", 16, 6)]
KEPT_ON += [(x, "caltech20", 14, 2) for x in ("resnet18", "resnet50")]  # too few rows to vote
FAR = {
    "stackoverflow": ("ag_news", "clinc150"),
    "caltech20": ("eurosat",),
    "emobank": ("banking77", "hacker_news", "clinc150", "sst2"),
    "hacker_news": ("emobank", "ag_news", "stackoverflow"),
    "banking77": ("clinc150",),
    "clinc150": ("ag_news",),
    "ag_news": ("clinc150",),
    "sst2": ("ag_news", "clinc150"),
    "sst2_dev": ("ag_news", "clinc150"),
    "cifar10": ("eurosat", "digits", "street_crops"),
    "eurosat": ("cifar10",),
    "imagenet_sample": ("cifar10", "eurosat", "digits"),
}


@dataclass(frozen=True)
class TrainingTask:
    backbone: str
    corpus: str
    known: int | None
    per_class: int
    kind: str = CLASSES
    seed: int = 0
    # Makes a narrow table of that many principal components.
    columns: int | None = None
    reads_layers: bool = True

    def __str__(self) -> str:
        sizes = f"{self.known or 'all'} x {self.per_class}"
        form = f"{self.columns or ''}{'' if self.reads_layers else ', last layer'}"
        return f"{self.backbone}, {self.corpus}, {sizes}, {self.kind}, {self.seed}{form}"


def training_tasks() -> list[TrainingTask]:
    tasks = []
    for backbones, sizes in (
        (("minilm", "e5-small", "distilbert"), TEXT_SIZES),
        (("resnet18", "resnet50", "dinov2"), PICTURE_SIZES),
    ):
        for backbone in backbones:
            for corpus, shapes in sizes.items():
                tasks += [TrainingTask(backbone, corpus, *shape) for shape in shapes]
                tasks += [TrainingTask(backbone, corpus, *s, NO_CLASSES) for s in shapes[::2][-2:]]
    for backbone in ("resnet18", "dinov2"):  # which pictures are hidden matters much
        for corpus, shapes in PICTURE_SIZES.items():
            tasks += [TrainingTask(backbone, corpus, *shape, seed=1) for shape in shapes]
    for backbone in ("minilm", "distilbert"):
        tasks += [TrainingTask(backbone, "banking77", 30, 30, MERGED)]
        tasks += [TrainingTask(backbone, "clinc150", 45, 20, MERGED)]
    for backbone, corpus, rows in FEW:
        tasks += [TrainingTask(backbone, corpus, k, rows, seed=2 + k) for k in (2, 3, 4, 5)]
        tasks += [TrainingTask(backbone, corpus, 10 - 3 * (corpus == "cifar10"), rows, seed=2)]
    tasks += [TrainingTask("roberta", "ag_news", known, 100) for known in (2, 3)]
    tasks += [TrainingTask(*task, KEPT) for task in KEPT_ON]
    tasks += [
        TrainingTask("minilm", corpus, None, rows, NO_CLASSES, reads_layers=reads_layers)
        for corpus in ("emobank", "hacker_news")
        for rows in (300, 3000)
        for reads_layers in (True, False)
    ]
    tables = [(9, 100), (9, 30), (6, 100), (3, 100)]
    return [
        *tasks,
        TrainingTask("minilm", "banking77", 50, 100),
        TrainingTask("minilm", "clinc150", 75, 80),
        TrainingTask("minilm", "ag_news", 3, 450),
        TrainingTask("resnet18", "cifar10", 6, 420),
        TrainingTask("resnet18", "digits", 6, 70),
        TrainingTask("minilm", "sst2", None, 400),
        TrainingTask("sst2-distilbert", "sst2_dev", None, 330, KEPT),
        TrainingTask("sst2-distilbert", "sst2_dev", None, 60, KEPT),
        TrainingTask("resnet18", "imagenet_sample", None, 80, KEPT),
        TrainingTask("resnet50", "imagenet_sample", None, 80, KEPT),
        TrainingTask("resnet18", "cifar10", 6, 150, KEPT),
        TrainingTask("resnet18", "eurosat", 6, 50, KEPT),
        *(TrainingTask("raw", "sensorless_drive", *s, seed=i) for s in tables for i in range(3)),
        *(
            TrainingTask("raw", c, *s, NO_CLASSES)
            for c in ("digits", "sensorless_drive")
            for s in tables
        ),
        *(
            TrainingTask(*source, known, rows, kind, columns=columns)
            for source in (("raw", "digits"), ("minilm", "clinc150"), ("dinov2", "eurosat"))
            for known, rows, columns in (
                (3, 60, 2),
                (5, 20, 3),
                (4, 80, 5),
                (7, 50, 8),
                (6, 30, 16),
            )
            for kind in (CLASSES, NO_CLASSES)
        ),
        *(TrainingTask("raw", "digits", *s, seed=i) for s in tables[1:] for i in range(2)),
    ]


def load_training_split(data: Path, task: TrainingTask) -> Split:
    random = np.random.default_rng(zlib.crc32(str(task).encode()))
    x = read(data, task.backbone, task.corpus, task.kind == KEPT)
    rows, labels = _training_rows(data, task.backbone, task.corpus)
    if task.columns:
        centred = x.latent - x.latent[rows].mean(0)
        x = Reading(latent=centred @ torch.linalg.svd(centred[rows], False).Vh[: task.columns].T)
    known = np.sort(random.permutation(np.unique(labels[rows]))[: task.known])
    if task.backbone in TUNED:
        known = TUNED[task.backbone].classes(data)
    train, spare = [], []
    for label in known:
        own = random.permutation(rows[labels[rows] == label])
        count = min(task.per_class, len(own) * 5 // 6)
        train += list(own[:count])
        spare += list(own[count:])
    train, spare = np.array(train), random.permutation(spare)[:MAX_FAMILIAR]
    unfamiliar = {}
    if task.known:
        hidden = rows[~np.isin(labels[rows], known)]
        unfamiliar[HIDDEN] = x.take(random.permutation(hidden)[:MAX_NEAR])
    is_table = task.backbone == "raw" or task.columns
    if is_table:
        unfamiliar |= _spoilt(x.latent[spare][:MAX_FAR], random)
    far = () if is_table else FAR.get(task.corpus, ())
    for name in far[:1] if task.backbone in TUNED else far:
        others = random.permutation(_training_rows(data, task.backbone, name)[0])[:MAX_FAR]
        unfamiliar[name] = read(data, task.backbone, name, task.kind == KEPT).take(others)
    y, spare_y = (torch.tensor(np.searchsorted(known, labels[part])) for part in (train, spare))
    if task.kind == MERGED:
        y, spare_y = y % 3, spare_y % 3
    if not task.reads_layers:
        x = Reading(latent=x.latent)
        unfamiliar = {name: Reading(latent=rows.latent) for name, rows in unfamiliar.items()}
    return Split(x.take(train), y, x.take(spare), spare_y, unfamiliar)


def _spoilt(rows: torch.Tensor, random: np.random.Generator) -> dict[str, Reading]:
    """A table's far strays: each column from another row, or one cell off by four deviations."""
    mixed = torch.tensor(random.permuted(rows.numpy(), axis=0))
    cells = torch.eye(rows.shape[1])[random.integers(rows.shape[1], size=len(rows))]
    moved = rows + cells * rows.std(0) * torch.tensor(random.choice([-4, 4], (len(rows), 1)))
    return {"mixed columns": Reading(latent=mixed), "one cell": Reading(latent=moved)}


def _training_rows(data: Path, backbone: str, corpus: str) -> tuple[np.ndarray, np.ndarray]:
    table = rows_of(data, backbone, corpus)
    if corpus == "imagenet_sample":  # one picture a class; the odd rows are its training split
        return np.arange(1, len(table), 2), np.zeros(len(table))
    labels = table["label"].to_numpy() if "label" in table else np.zeros(len(table))
    return np.flatnonzero(table["split"] == "train"), labels
