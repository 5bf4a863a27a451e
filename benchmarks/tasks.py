"""The detection tasks: which features, which classes are known, and what is unfamiliar."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from classifiers import TUNED
from corpora import known_classes
from features import own_classifier, readings, rows_of

from natpn_head.data.rows import Reading

MAX_TEST_ROWS, MAX_UNFAMILIAR_ROWS, CLASS_SPLITS = 2000, 1000, 3
MAIN, FEW, KEPT = "28 pairs", "2 to 6 classes", "kept classifier"
OTHER, ASIDE = "9 others", "set aside"
NEW_FEW, NEW_KEPT = "2 to 5 classes, new", "kept classifier, new"
HIDDEN = "its other classes"


@dataclass(frozen=True)
class Task:
    group: str
    backbone: str
    corpus: str
    known: int | None = None  # how many classes; the others are the unfamiliar inputs
    per_class: int | None = None
    against: tuple[str, ...] = (HIDDEN,)

    @property
    def splits(self) -> int:
        is_tied_to_its_classes = self.backbone == "minilm-tuned" and self.known == 50
        is_tied_to_its_classes |= self.backbone in TUNED
        return CLASS_SPLITS if self.known and not is_tied_to_its_classes else 1

    @property
    def keeps_classifier(self) -> bool:
        return self.group in (KEPT, NEW_KEPT)

    def __str__(self) -> str:
        known = f", {self.known} known" if self.known else ""
        kept = ", kept" if self.group == NEW_KEPT else ""
        return f"{self.backbone}{kept}, {self.corpus}{known}" + (
            f", {self.per_class} each" if self.per_class else ""
        )


@dataclass(frozen=True)
class Split:
    train: Reading
    labels: torch.Tensor
    test: Reading
    test_labels: torch.Tensor
    unfamiliar: dict[str, Reading]

    @property
    def queries(self) -> Reading:
        """The familiar test rows, then each kind of unfamiliar ones."""
        return Reading.join([self.test, *self.unfamiliar.values()])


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
        Task(OTHER, "e5-small", "clinc150", None, None, out_of_scope),
        Task(OTHER, "e5-small", "clinc150", None, 10, out_of_scope),
        Task(OTHER, "e5-small", "banking77", 50),
        Task(OTHER, "e5-small", "banking77", 8, 30),
        Task(OTHER, "minilm", "ag_news", 3, 500),
        Task(OTHER, "minilm", "ag_news", 2, 100),
        Task(OTHER, "resnet18", "digits", 6),
        Task(OTHER, "whisper", "fsdd", 6),
        Task(OTHER, "raw", "sensorless_drive", 9),
        *set_aside(),
        *new_with_few_classes(),
        *new_kept_classifiers(),
    ]


def new_with_few_classes() -> list[Task]:
    few = [("resnet50", "caltech20", 5), ("resnet18", "caltech20", 2), ("dinov2", "caltech20", 3)]
    few += [("roberta", "stackoverflow", 4), ("roberta", "ag_news", 2), ("bert", "banking77", 4)]
    few += [("vit", "cifar10", 3), ("mpnet", "stackoverflow", 2), ("whisper", "fsdd", 3)]
    return [Task(NEW_FEW, *task) for task in few]


def new_kept_classifiers() -> list[Task]:
    """An ImageNet model's known classes are those of the user's own traffic."""
    traffic = [("resnet18", "cifar10", 6), ("resnet50", "caltech20", 10), ("vit", "caltech20", 10)]
    traffic += [(name, tuned.corpus, tuned.known) for name, tuned in TUNED.items()]
    return [
        Task(NEW_KEPT, "sst2-distilbert", "sst2", against=("banking77", "stackoverflow")),
        Task(NEW_KEPT, "resnet50", "imagenet_sample", against=("eurosat",)),
        Task(NEW_KEPT, "vit", "imagenet_sample", against=("svhn",)),
        *(Task(NEW_KEPT, *task) for task in traffic),
    ]


def set_aside() -> list[Task]:
    """Nothing is developed on these backbones or data sets: they are scored once, at the end."""
    near_and_far = ("in_domain_oos", "out_of_domain_oos")
    return [
        Task(ASIDE, "mpnet", "stackoverflow", 15),
        Task(ASIDE, "mpnet", "stackoverflow", 5, 20),
        Task(ASIDE, "mpnet", "banking77_oos", against=near_and_far),
        Task(ASIDE, "mpnet", "clinc_banking_oos", against=near_and_far),
        Task(ASIDE, "vit", "caltech20", 10),
        Task(ASIDE, "vit", "magnetic_tile", 4),
    ]


def load_split(data: Path, task: Task, seed: int) -> Split:
    random = np.random.default_rng(seed)
    table = rows_of(data, task.backbone, task.corpus)
    x = read(data, task.backbone, task.corpus, task.keeps_classifier)
    split, labels = table["split"].to_numpy(), table["label"].to_numpy()
    if task.corpus == "imagenet_sample":
        split = np.where(np.arange(len(x)) % 2, "train", "test")
    known = _known(data, task, np.unique(labels[split == "train"]), seed, random)
    is_known = np.isin(labels, known) | (task.keeps_classifier and not task.known)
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

    def unfamiliar(name: str) -> Reading:
        source, rows = x, ~is_known & (split == "test") if name == HIDDEN else split == name
        if not rows.any():
            source = read(data, task.backbone, name, task.keeps_classifier)
            rows = rows_of(data, task.backbone, name)["split"] == "test"
        return source.take(random.permutation(np.flatnonzero(rows))[:MAX_UNFAMILIAR_ROWS])

    others = {name: unfamiliar(name) for name in task.against}
    return Split(x.take(train), y[train], x.take(test), y[test], others)


def read(data: Path, backbone: str, corpus: str, keep_classifier: bool) -> Reading:
    reading = readings(data, backbone, corpus)
    logits = own_classifier(data, backbone)(reading.latent) if keep_classifier else None
    return replace(reading, logits=logits)


def _known(
    data: Path, task: Task, classes: np.ndarray, seed: int, random: np.random.Generator
) -> np.ndarray:
    """The first split is the published one, where there is one."""
    if not task.known:
        return classes
    if task.backbone in TUNED:
        return TUNED[task.backbone].classes(data)
    published = f"{task.corpus}-{task.known}"
    if seed == 0 and published in ("banking77-50", "banking77-8", "cifar10-6", "eurosat-7"):
        return np.array(known_classes(data, published), dtype=object)
    return random.permutation(classes)[: task.known]
