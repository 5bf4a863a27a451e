"""The detection tasks: which features, which classes are known, and what is unfamiliar."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from corpora import known_classes, read_corpus
from features import features, own_classifier

MAX_TEST_ROWS, MAX_UNFAMILIAR_ROWS, CLASS_SPLITS = 2000, 1000, 3
MAIN, FEW, KEPT, ASIDE = "28 pairs", "2 to 6 classes", "kept classifier", "set aside"


@dataclass(frozen=True)
class Task:
    group: str
    backbone: str
    corpus: str
    known: int | None = None  # how many classes; the others are the unfamiliar inputs
    per_class: int | None = None
    against: tuple[str, ...] = ("its other classes",)

    @property
    def splits(self) -> int:
        is_tied_to_its_classes = self.backbone == "minilm-tuned" and self.known == 50
        return CLASS_SPLITS if self.known and not is_tied_to_its_classes else 1

    def __str__(self) -> str:
        known = f", {self.known} known" if self.known else ""
        return f"{self.backbone}, {self.corpus}{known}" + (
            f", {self.per_class} each" if self.per_class else ""
        )


@dataclass(frozen=True)
class Split:
    train: torch.Tensor
    labels: torch.Tensor
    test: torch.Tensor
    test_labels: torch.Tensor
    unfamiliar: dict[str, torch.Tensor]
    classifier: torch.nn.Linear | None


def all_tasks() -> list[Task]:
    tasks, out_of_scope, photos = [], ("out_of_scope",), ("cifar100", "svhn")
    for name in ("minilm", "distilbert"):
        tasks += [Task(MAIN, name, "clinc150", None, rows, out_of_scope) for rows in (None, 10)]
    for name in ("minilm", "distilbert", "minilm-tuned"):
        tasks += [Task(MAIN, name, "banking77", 50), Task(MAIN, name, "banking77", 8, 30)]
    for name in ("resnet18", "resnet50", "dinov2"):
        tasks += [Task(MAIN, name, "cifar10", None, rows, photos) for rows in (None, 20)]
        tasks += [Task(MAIN, name, "cifar10", 6), Task(MAIN, name, "eurosat", 7)]
    few = [("minilm", "banking77", 3), ("minilm", "clinc150", 5), ("distilbert", "banking77", 4)]
    few += [("distilbert", "clinc150", 2), ("resnet18", "cifar10", 3), ("resnet18", "eurosat", 4)]
    few += [("dinov2", "cifar10", 2), ("dinov2", "eurosat", 5)]
    tasks += [Task(FEW, *task) for task in few]
    return [
        *tasks,
        Task(KEPT, "sst2-distilbert", "sst2", against=("ag_news",)),
        Task(KEPT, "resnet18", "imagenet_sample", against=("svhn",)),
        Task(ASIDE, "e5-small", "clinc150", None, None, out_of_scope),
        Task(ASIDE, "e5-small", "clinc150", None, 10, out_of_scope),
        Task(ASIDE, "e5-small", "banking77", 50),
        Task(ASIDE, "e5-small", "banking77", 8, 30),
        Task(ASIDE, "minilm", "ag_news", 3, 500),
        Task(ASIDE, "minilm", "ag_news", 2, 100),
        Task(ASIDE, "resnet18", "digits", 6),
        Task(ASIDE, "whisper", "fsdd", 6),
        Task(ASIDE, "raw", "sensorless_drive", 9),
    ]


def load_split(data: Path, task: Task, seed: int) -> Split:
    random = np.random.default_rng(seed)
    table, x = (
        read_corpus(data, task.corpus),
        torch.tensor(features(data, task.backbone, task.corpus)),
    )
    split, labels = table["split"].to_numpy(), table["label"].to_numpy()
    if task.corpus == "imagenet_sample":
        split = np.where(np.arange(len(x)) % 2, "train", "test")
    known = _known(data, task, np.unique(labels[split == "train"]), seed, random)
    is_known = np.isin(labels, known) | (task.group == KEPT)
    train = np.flatnonzero(is_known & (split == "train"))
    if task.per_class:
        train = np.concatenate(
            [random.permutation(train[labels[train] == k])[: task.per_class] for k in known]
        )
    test = random.permutation(np.flatnonzero(is_known & (split == "test")))[:MAX_TEST_ROWS]
    y = torch.tensor(
        np.searchsorted(np.sort(known), np.where(np.isin(labels, known), labels, known[0]))
    )
    if "class_index" in table:
        y = torch.tensor(table["class_index"].to_numpy()).long()

    def unfamiliar(name: str) -> torch.Tensor:
        if name == "out_of_scope":
            return x[split == name]
        if task.known:
            return x[~is_known & (split == "test")]
        is_test = (read_corpus(data, name)["split"] == "test").to_numpy()
        return torch.tensor(features(data, task.backbone, name)[is_test])

    others = {name: unfamiliar(name) for name in task.against}
    others = {
        name: rows[random.permutation(len(rows))[:MAX_UNFAMILIAR_ROWS]]
        for name, rows in others.items()
    }
    classifier = own_classifier(data, task.backbone) if task.group == KEPT else None
    return Split(x[train], y[train], x[test], y[test], others, classifier)


def _known(
    data: Path, task: Task, classes: np.ndarray, seed: int, random: np.random.Generator
) -> np.ndarray:
    """The first split is the published one, where there is one."""
    if not task.known:
        return classes
    published = f"{task.corpus}-{task.known}"
    if seed == 0 and published in ("banking77-50", "banking77-8", "cifar10-6", "eurosat-7"):
        return np.array(known_classes(data, published), dtype=object)
    return random.permutation(classes)[: task.known]
