"""What int8 costs in accuracy and detection, against float32 on the same rows."""

import re
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from corpora import known_classes, read_corpus
from features import MINILM
from sklearn.metrics import roc_auc_score
from tables import arguments, markdown, publish

import natpn_head as natpn

QUIET = {"progress": False}
SINGLE_ROWS, FALSE_ALARM = 64, 0.05


@dataclass(frozen=True)
class Task:
    title: str
    backbone: str
    corpus: str
    known: str | None = None  # in known_classes.json; the other classes are unfamiliar
    most_rows: int = 5000


TASKS = {
    "banking77": Task("MiniLM, Banking77", MINILM, "banking77", "banking77-50"),
    "clinc150": Task("MiniLM, CLINC150", MINILM, "clinc150"),
    "resnet18": Task("ResNet-18, EuroSAT", "resnet18.a1_in1k", "eurosat", "eurosat-7", 1400),
    "dinov2": Task("DINOv2, EuroSAT", "facebook/dinov2-small", "eurosat", "eurosat-7", 350),
}


def parts_of(data: Path, task: Task) -> list[pd.DataFrame]:
    """Training rows, familiar test rows and unfamiliar ones."""
    table = read_corpus(data, task.corpus).sample(frac=1, random_state=0)
    table["input"] = table["text" if "text" in table else "image"]
    is_known = table["label"].isin(
        known_classes(data, task.known) if task.known else table["label"]
    )
    is_train, is_test = table["split"] == "train", table["split"] == "test"
    is_stray = is_test & ~is_known if task.known else table["split"] == "out_of_scope"
    return [
        table[is_train & is_known][: task.most_rows],
        table[is_test & is_known],
        table[is_stray],
    ]


def quality(model: Any, test: pd.DataFrame, strays: pd.DataFrame) -> np.ndarray:
    familiar, others = (model.predict(part["input"], **QUIET) for part in (test, strays))
    evidence = np.concatenate([familiar.log_evidence, others.log_evidence])
    auroc = roc_auc_score(np.arange(len(evidence)) < len(test), evidence)
    return 100 * np.array([np.mean(np.array(familiar.value) == test["label"]), auroc])


def false_alarms(model: Any, inputs: list[Any]) -> float:
    """Calibrated on one half of the familiar test rows, and counted on the other, both ways."""
    halves, flagged = (inputs[::2], inputs[1::2]), []
    for known, new in (halves, halves[::-1]):
        model.calibrate(known, false_alarm=FALSE_ALARM, **QUIET)
        flagged += list(model.predict(new, **QUIET).decision != "accept")
    return float(np.mean(flagged))


def row_of(data: Path, task: Task) -> list[str]:
    train, test, strays = parts_of(data, task)
    exact = natpn.attach(task.backbone, backend="onnx").fit(train["input"], train["label"], **QUIET)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        fast = natpn.attach(task.backbone, backend="onnx-int8")
        fast.fit(train["input"], train["label"], **QUIET)
    with tempfile.TemporaryDirectory() as folder:
        exact.save_pretrained(folder)
        switched = natpn.load(folder, backend="onnx-int8")
    base, some = quality(exact, test, strays), list(test["input"][:SINGLE_ROWS])
    changes = [quality(model, test, strays) - base for model in (fast, switched)]
    alone, together = (fast.predict(some, batch_size=n, **QUIET).log_evidence for n in (1, 32))
    is_warned = any(re.match("int8 moves", str(warning.message)) for warning in said)
    return [
        task.title,
        "{:.1f} / {:.1f}".format(*base),
        *("{:+.1f} / {:+.1f}".format(*change) for change in changes),
        f"{false_alarms(switched, list(test['input'])):.1%}",
        f"{(alone - together).abs().max():.0e}",
        "yes" if is_warned else "no",
    ]


if __name__ == "__main__":
    options = arguments(__doc__, TASKS)
    header = ["", "float32", "Fitted in int8", "Loaded in int8", "False alarms", "Batch effect"]
    rows = [row_of(options.data, TASKS[name]) for name in options.only]
    publish("int8", markdown([*header, "Warned"], rows), options.write)
