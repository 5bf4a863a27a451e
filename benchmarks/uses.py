"""The three uses on real data: a vision model, a text model, and new labels."""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from corpora import known_classes, read_corpus
from features import MINILM, SST2, features
from peers import standardiser, tuned_probe
from tables import arguments, markdown, publish

import natpn_head as natpn
from natpn_head.evaluation.metrics import auroc

QUIET = {"progress": False}


def percent(*shares: float) -> str:
    return " / ".join(f"{100 * float(share):.1f}" for share in shares)


def clinc(data: Path) -> list[list[str]]:
    parts = dict(list(read_corpus(data, "clinc150").groupby("split")))
    model = natpn.attach(MINILM).fit(parts["train"]["text"], parts["train"]["label"], **QUIET)
    found = model.evaluate(
        parts["test"]["text"], parts["test"]["label"], parts["out_of_scope"]["text"], **QUIET
    )
    return [
        [
            "MiniLM, CLINC150: accuracy / AUROC against out-of-scope",
            percent(found["accuracy"], found["auroc"]),
        ]
    ]


def cifar(data: Path) -> list[list[str]]:
    table, x = read_corpus(data, "cifar10"), torch.tensor(features(data, "resnet18", "cifar10"))
    y, train = (
        torch.tensor(table["label"].factorize()[0]),
        torch.tensor(list(table["split"] == "train")),
    )
    head, rows = natpn.NatPNHead().fit(x[train], y[train], **QUIET), []
    for name in ("cifar100", "svhn"):
        found = head.evaluate(x[~train], y[~train], features(data, "resnet18", name), **QUIET)
        scores = [found[f"auroc{peer}"] for peer in ("", "_max_softmax", "_mahalanobis", "_knn")]
        rows.append(
            [f"AUROC against {name}: ours / max softmax / Mahalanobis++ / kNN", percent(*scores)]
        )
    x = standardiser(x[train])(x)
    theirs = (tuned_probe(x[train], y[train])[0](x).argmax(1) == y)[~train].float().mean()
    what = "ResNet-18, CIFAR-10: accuracy of ours / of a tuned logistic regression"
    return [[what, percent(found["accuracy"], theirs)], *rows]


def false_alarms(data: Path) -> list[list[str]]:
    x, labels = features(data, "resnet18", "cifar10"), read_corpus(data, "cifar10")["label"]
    rows = []
    for per_class in (500, 10):
        flagged = np.zeros((20, 2))
        for seed, copies in np.ndindex(flagged.shape):
            shuffled = labels.sample(frac=1, random_state=seed)
            is_train = shuffled.groupby(shuffled).cumcount() < per_class
            train, test = (
                np.tile(shuffled.index[is_train], 1 + copies),
                shuffled.index[~is_train][:2000],
            )
            head = natpn.NatPNHead(config=natpn.HeadConfig(seed=seed)).fit(
                x[train], labels[train], **QUIET
            )
            flagged[seed, copies] = (
                (head.predict(x[test], **QUIET).familiarity <= 0.05).float().mean()
            )
        what = (
            f"CIFAR-10, {per_class} per class, 20 splits: familiarity ≤ 0.05 / with every row twice"
        )
        rows.append([what, percent(*flagged.mean(0))])
    return rows


def kept(data: Path) -> list[list[str]]:
    reviews, news = (read_corpus(data, name) for name in ("sst2", "ag_news"))
    train, test = (reviews[reviews["split"] == name] for name in ("train", "test"))
    model = natpn.attach(SST2, keep_classifier=True).fit(
        train["text"].sample(3000, random_state=0), **QUIET
    )
    found = model.evaluate(
        test["text"], test["label"], news[news["split"] == "test"]["text"][:1000], **QUIET
    )
    own = transformers.pipeline("text-classification", SST2)(list(test["text"]), batch_size=8)
    values = model.predict(test["text"], **QUIET).value
    changed = sum(ours != theirs["label"] for ours, theirs in zip(values, own, strict=True))
    return [
        [
            "SST-2 DistilBERT, kept, on 3,000 unlabelled rows: predicted labels that change",
            f"{changed} of {len(test)}",
        ],
        [
            "The same against ag_news: AUROC of ours / its max softmax",
            percent(found["auroc"], found["auroc_max_softmax"]),
        ],
    ]


def update(data: Path) -> list[list[str]]:
    table, clinc_table = read_corpus(data, "banking77"), read_corpus(data, "clinc150")
    x, y = features(data, "minilm", "banking77"), table["label"].to_numpy()
    others = features(data, "minilm", "clinc150")[clinc_table["split"] == "out_of_scope"]
    old, train = (
        np.isin(y, known_classes(data, "banking77-50")),
        (table["split"] == "train").to_numpy(),
    )
    first = natpn.NatPNHead().fit(x[train & old], y[train & old], **QUIET)
    with tempfile.TemporaryDirectory() as folder:
        first.save_pretrained(folder)
        updated = natpn.load(folder).update(x[train & ~old], y[train & ~old], **QUIET)
    heads = (updated, natpn.NatPNHead().fit(x[train], y[train], **QUIET))
    found = [head.evaluate(x[~train], y[~train], others, **QUIET) for head in heads]

    def separation(head: natpn.NatPNHead) -> float:
        return auroc(
            *(head.predict(x[~train & rows], **QUIET).log_evidence for rows in (old, ~old))
        )

    taught = separation(updated)
    stages = percent(
        separation(first), taught, separation(updated.remove_labels(np.unique(y[~old])))
    )
    return [
        [
            "MiniLM, Banking77 from 50 to 77 intents: accuracy after `update` / of a fresh fit",
            percent(*(f["accuracy"] for f in found)),
        ],
        [
            "The same: AUROC against CLINC150's out-of-scope queries",
            percent(*(f["auroc"] for f in found)),
        ],
        ["AUROC against the 27 intents before `update` / after it / after `remove_labels`", stages],
    ]


PARTS = {part.__name__: part for part in (clinc, cifar, false_alarms, kept, update)}

if __name__ == "__main__":
    options = arguments(__doc__, PARTS)
    publish(
        "uses",
        markdown(
            ["What", "Percent"], [row for name in options.only for row in PARTS[name](options.data)]
        ),
        options.write,
    )
