"""What early exits cost, on cached readings.

speed.py runs `costs`, on test splits. Run alone, this compares bars of familiarity on training splits.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from corpora import inputs_of
from features import attached, rows_of
from replay import Replay, fitted, flat, predicted
from tables import arguments, markdown, publish
from tasks import MAIN, NEW_KEPT, OTHER, Split, Task, load_split
from training_tasks import TrainingTask, load_training_split

import natpn_head as natpn
from natpn_head.encoding.gates import EARLY_EXIT, Depth, Gated, Gates
from natpn_head.fitting import exits

SPLITS, FALSE_ALARM = 100, 0.05
# Each with its `max_error`.
TASKS = {
    "MiniLM, Banking77": (Task(MAIN, "minilm", "banking77", 50), 0.02),
    "MiniLM, CLINC150": (Task(MAIN, "minilm", "clinc150", against=("out_of_scope",)), 0.02),
    "E5-small, Banking77": (Task(OTHER, "e5-small", "banking77", 50), 0.03),
    "MPNet, StackOverflow": (Task(OTHER, "mpnet", "stackoverflow", 15), 0.05),
    "ResNet-50, EuroSAT": (Task(MAIN, "resnet50", "eurosat", 7), 0.03),
    "DINOv2, EuroSAT": (Task(MAIN, "dinov2", "eurosat", 7), 0.03),
    "DINOv2, CIFAR-10": (Task(MAIN, "dinov2", "cifar10", 6), 0.05),
    "Kept MiniLM, Banking77": (Task(NEW_KEPT, "banking-minilm", "banking77", 20), 0.05),
}
TRAINING_TASKS = [
    TrainingTask("minilm", "banking77", 50, 80),
    TrainingTask("minilm", "clinc150", 110, 30),
    TrainingTask("minilm", "clinc150", 20, 40),
    TrainingTask("minilm", "ag_news", 3, 450),
    TrainingTask("minilm", "stackoverflow", 15, 80),
    TrainingTask("e5-small", "banking77", 50, 35),
    TrainingTask("e5-small", "clinc150", 100, 20),
    TrainingTask("distilbert", "banking77", 30, 35),
    TrainingTask("resnet18", "eurosat", 7, 200),
    TrainingTask("resnet50", "eurosat", 7, 110),
    TrainingTask("dinov2", "eurosat", 7, 110),
    TrainingTask("dinov2", "cifar10", 7, 150),
]


class ReplayWithGates(Replay):
    """Lets rows leave where the real backbone would, and counts the share of blocks that they ran."""

    def __init__(self, split: Split, depths: list[Depth]) -> None:
        super().__init__(split.train, "classification")
        self.plan[EARLY_EXIT], self._depths, self.work = True, depths, 0.0

    def depths(self) -> list[Depth]:
        return self._depths

    def read_gated(self, batch: Mapping[str, Any], statistics: bool, gates: Gates) -> Gated:
        rest = self.read(batch, False, False)
        for layer, gate in gates.items():
            goes_on = torch.tensor(gate(rest.layers[:, layer]))
            self.work += (
                int((~goes_on).sum()) * self._depths[layer].block / self._depths[layer].blocks
            )
            if not (rest := rest.take(goes_on)):
                return Gated({}, None)
        self.work += len(rest)
        return Gated({}, rest)


@cache
def depths_of(data: Path, backbone: str, corpus: str) -> list[Depth]:
    real = attached(data, backbone)
    real._adapter.plan[EARLY_EXIT] = True
    real.embed(inputs_of(rows_of(data, backbone, corpus)[:2]), progress=False)
    return real._adapter.depths()


def with_exits(data: Path, task: Task | TrainingTask, split: Split) -> natpn.NatPNModel:
    adapter = ReplayWithGates(split, depths_of(data, task.backbone, task.corpus))
    model = natpn.NatPNModel(adapter, "classification", None)
    return model.fit(flat(split.train), split.labels, batch_size=512, progress=False)


def changes(plain: natpn.NatPNModel, early: natpn.NatPNModel, split: Split) -> list[float]:
    """The share of blocks run on familiar inputs; and in points, what the exits change.

    That is the values, the accuracy, and the first kind of strays caught at 5% of false alarms.
    """
    early._adapter.work = 0.0
    before, after = (predicted(model, split.test) for model in (plain, early))
    work = early._adapter.work / len(split.test) or 1.0
    values = torch.tensor([before.value, after.value])
    strays, caught = next(iter(split.unfamiliar.values())), []
    for model in (plain, early):
        model.calibrate(flat(split.test), batch_size=512, progress=False)
        caught.append(np.mean(predicted(model, strays).decision == "unfamiliar"))
    right = (values == split.test_labels).float().mean(1)
    changed = (values[0] != values[1]).float().mean()
    return [
        work,
        100 * float(changed),
        100 * float(right[1] - right[0]),
        100 * (caught[1] - caught[0]),
    ]


def guarantees(model: natpn.NatPNModel, split: Split, max_error: float) -> list[str]:
    """Over random halves of the test rows: the mean false alarms, and how often `max_error` broke.

    The false alarms are those of the other half. The error is that of all test rows, which stand for
    the population.
    """
    alarms, broken, proved, size = [], 0, 0, len(split.test)
    for seed in range(SPLITS):
        rows = torch.randperm(size, generator=torch.Generator().manual_seed(seed))
        own, rest = rows[: size // 2], rows[size // 2 :]
        calibrate = {"false_alarm": FALSE_ALARM, "batch_size": 512, "progress": False}
        try:
            model.calibrate(
                flat(split.test)[own], split.test_labels[own], max_error=max_error, **calibrate
            )
        except ValueError:  # the bound could not be proved, so nothing is promised of errors
            model.calibrate(flat(split.test)[own], **calibrate)
        p = predicted(model, split.test)
        alarms.append(np.mean((p.decision == "unfamiliar")[rest]))
        if model.guarantees["max_error"]:
            is_wrong = (torch.tensor(p.value) != split.test_labels)[p.decision == "accept"]
            proved, broken = proved + 1, broken + int(is_wrong.float().mean() > max_error)
    return [f"{np.mean(alarms):.1%}", f"{max_error:.0%}: {broken} of {proved}"]


def costs(data: Path) -> str:
    rows = []
    for title, (task, max_error) in TASKS.items():
        split = load_split(data, task, 0)
        plain, early = fitted(split.train, split.labels), with_exits(data, task, split)
        work, changed, accuracy, caught = changes(plain, early, split)
        figures = [f"{work:.0%}", f"{changed:.2f}%", f"{accuracy:+.2f}", f"{caught:+.1f}"]
        rows.append([title, *figures, *guarantees(early, split, max_error)])
        print(*rows[-1], flush=True)
    header = ["Blocks run", "Values changed", "Accuracy", "Strays caught", "False alarms"]
    return markdown(["", *header, "`max_error` broken"], rows)


def bars(data: Path) -> str:
    found: dict[float, list[list[float]]] = {0.1: [], 0.2: [], 0.25: [], 0.3: []}
    for task in TRAINING_TASKS:
        split = load_training_split(data, task)
        plain = fitted(split.train, split.labels)
        for exits.LEAST_FAMILIARITY, own in found.items():
            own.append(changes(plain, with_exits(data, task, split), split))
    rows = []
    for bar, own in found.items():
        work, changed, _, caught = np.transpose(own)
        rows.append(
            [
                bar,
                f"{work.mean():.0%}",
                f"{changed.mean():.2f}%",
                f"{caught.mean():+.1f}",
                f"{caught.min():+.1f}",
            ]
        )
    return markdown(
        ["Least familiarity", "Blocks run", "Values changed", "Strays caught", "At worst"], rows
    )


if __name__ == "__main__":
    options = arguments(__doc__)
    publish("exit bars", bars(options.data), options.write)
