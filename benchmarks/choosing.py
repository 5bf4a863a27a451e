"""Whether `compare`, on 500 rows, picks the backbone that does best on the test split."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from features import readings, rows_of
from replay import fitted, predicted
from tables import arguments, markdown, publish

from natpn_head.evaluation.backbones import trial_of

ROWS, DRAWS, MOST_CLASSES = 500, 3, 25
PICTURES = ("resnet18", "resnet50", "dinov2")
SETS = {
    "banking77": ("minilm", "e5-small", "distilbert", "bert"),
    "clinc150": ("minilm", "e5-small", "distilbert"),
    "stackoverflow": ("minilm-whole", "mpnet", "roberta"),
    "cifar10": PICTURES,
    "eurosat": PICTURES,
    "caltech20": (*PICTURES, "vit"),
}


def measured(data: Path, corpus: str, draw: int) -> tuple[str, str, float]:
    """The backbone that `compare` ranks first, the best one on the test split, and the gap.

    It runs the ranking of `compare` on cached readings, of the rows that all backbones have read.
    """
    tables = {name: rows_of(data, name, corpus) for name in SETS[corpus]}
    column = "text" if corpus in ("banking77", "clinc150", "stackoverflow") else "image"
    places = {name: dict(zip(own[column], own.index, strict=True)) for name, own in tables.items()}
    table = next(iter(tables.values())).sample(frac=1, random_state=draw)
    table = table[[all(x in own for own in places.values()) for x in table[column]]]
    table = table[table["label"].isin(table["label"].unique()[:MOST_CLASSES])]
    train, test = table[table["split"] == "train"][:ROWS], table[table["split"] == "test"]
    losses, accuracies = {}, {}
    for name, own in places.items():
        x = replace(readings(data, name, corpus), logits=None)
        rows, queries = (
            x.take(torch.tensor([own[x] for x in part[column]])) for part in (train, test)
        )
        model = fitted(rows, list(train["label"]))
        scorer = model._scorer()
        losses[name] = trial_of(
            scorer.state.memory.kept, scorer.labels, scorer.context()
        ).loss.value
        accuracies[name] = 100 * np.mean(
            predicted(model, queries).value == test["label"].to_numpy()
        )
    first, best = min(losses, key=losses.get), max(accuracies, key=accuracies.get)
    return first, best, accuracies[best] - accuracies[first]


if __name__ == "__main__":
    options = arguments(__doc__)
    lines = []
    for corpus, backbones in SETS.items():
        firsts, bests, gaps = zip(
            *(measured(options.data, corpus, draw) for draw in range(DRAWS)), strict=True
        )
        shown = (", ".join(dict.fromkeys(own)) for own in (firsts, bests))
        lines.append([corpus, len(backbones), *shown, f"{np.mean(gaps):.1f}", f"{max(gaps):.1f}"])
    header = [
        "Data",
        "Backbones",
        "First choice",
        "Best on the test split",
        "Accuracy lost",
        "At worst",
    ]
    publish("compare", markdown(header, lines), options.write)
