"""Known strays, reworded tickets, rare classes, near copies, and a kept classifier's confidence."""

from pathlib import Path

import numpy as np
import torch
from corpora import read_corpus
from features import MINILM, SST2
from replay import Replay, fitted, flat, predicted
from tables import arguments, markdown, publish
from tasks import HIDDEN, MAIN, Task, load_split

import natpn_head as natpn
from natpn_head.evaluation.metrics import auroc, ece

QUIET, STRAYS, RARE_ROWS = {"progress": False}, 30, 15
GREETINGS = ("Hi there,", "Hello team,", "Good morning,", "Dear support,")
SIGNATURES = ("Thanks in advance.", "Kind regards, a loyal customer", "Sent from my phone")
WITH_STRAYS = [
    Task(MAIN, "minilm", "banking77", 50, 40, (HIDDEN, "ag_news")),
    Task(MAIN, "distilbert", "banking77", 8, 30, (HIDDEN, "clinc150")),
    Task(MAIN, "distilbert", "clinc150", 100, 10, (HIDDEN, "out_of_scope")),
    Task(MAIN, "minilm", "ag_news", 3, 100, (HIDDEN, "clinc150")),
    Task(MAIN, "resnet18", "cifar10", 6, 200, (HIDDEN, "svhn")),
    Task(MAIN, "dinov2", "cifar10", None, 20, ("cifar100", "svhn")),
    Task(MAIN, "resnet50", "eurosat", 7, None, (HIDDEN, "cifar100")),
    Task(MAIN, "dinov2", "eurosat", 5, 50, (HIDDEN, "svhn")),
]


def strays(data: Path) -> str:
    """The strays that are shown come from the first kind, and are not among those scored."""
    rows = []
    for task in WITH_STRAYS:
        split = load_split(data, task, 0)
        shown, other = split.unfamiliar.values()
        taught = natpn.NatPNModel(Replay(split.train, "classification"), "classification", None)
        taught.fit(flat(split.train), split.labels, unfamiliar=flat(shown)[:STRAYS], **QUIET)
        figures = []
        for model in (fitted(split.train, split.labels), taught):
            familiar, *unfamiliar = (
                predicted(model, x).log_evidence
                for x in (split.test, shown.take(slice(STRAYS, None)), other)
            )
            figures.append([100 * auroc(familiar, x) for x in unfamiliar])
        rows.append([str(task), figures[0][0], *np.diff(figures, axis=0)[0]])
    rows.append(["Mean", *np.mean([row[1:] for row in rows], 0)])
    cells = [
        [name, f"{before:.1f}", f"{own:+.1f}", f"{other:+.1f}"] for name, before, own, other in rows
    ]
    return markdown([f"{STRAYS} known strays", "AUROC before", "Their kind", "Another kind"], cells)


def reworded(texts: list[str]) -> dict[str, list[str]]:
    random = np.random.default_rng(0)
    return {
        "as written": texts,
        "the first six words": [" ".join(text.split()[:6]) for text in texts],
        "the four longest words": [
            " ".join(w for w in text.split() if w in sorted(text.split(), key=len)[-4:])
            for text in texts
        ],
        "with a greeting and a signature": [
            f"{random.choice(GREETINGS)} {text} {random.choice(SIGNATURES)}" for text in texts
        ],
    }


def tickets(data: Path) -> str:
    table = read_corpus(data, "banking77").sample(frac=1, random_state=0)
    train, test = (table[table["split"] == name] for name in ("train", "test"))
    model = natpn.attach(MINILM).fit(train["text"][:4000], train["label"][:4000], **QUIET)
    rows, before = [], None
    for name, texts in reworded(list(test["text"][:1000])).items():
        p = model.predict(texts, **QUIET)
        right, accepted = np.array(p.value) == test["label"][:1000], p.decision == "accept"
        before = accepted if before is None else before
        shares = (right.mean(), accepted.mean(), accepted[right].mean() / before[right].mean())
        rows.append([name, *(f"{share:.0%}" for share in shares)])
    return markdown(["Banking77", "Right", "Accepted", "Of the right ones, against before"], rows)


def rare(data: Path) -> str:
    rows = []
    for backbone, corpus, known, each in (
        ("minilm", "banking77", 20, None),
        ("minilm", "ag_news", None, None),
        ("resnet18", "cifar10", None, 200),
        ("dinov2", "eurosat", None, None),
    ):
        split, alarms = load_split(data, Task(MAIN, backbone, corpus, known, each, ()), 0), []
        for label in range(4):
            kept = (split.labels != label) | ((split.labels == label).cumsum(0) <= RARE_ROWS)
            p = predicted(fitted(split.train.take(kept), split.labels[kept]), split.test)
            flagged, is_rare = p.decision == "unfamiliar", (split.test_labels == label).numpy()
            alarms.append([flagged[is_rare].mean(), flagged[~is_rare].mean()])
        rows.append([f"{backbone}, {corpus}", *(f"{share:.1%}" for share in np.mean(alarms, 0))])
    return markdown(["False alarms at 5%", f"A class of {RARE_ROWS} rows", "The others"], rows)


def copies(data: Path) -> str:
    table = read_corpus(data, "clinc150").sample(frac=1, random_state=0)
    table = table[table["label"].isin(table["label"][table["split"] == "train"].unique()[:20])]
    train, test = table[table["split"] == "train"][:400], table[table["split"] == "train"][400:1000]
    edits = (str, lambda t: f"{t}.", lambda t: f"{t} please", lambda t: f"hi, {t}")
    model, rows = natpn.attach(MINILM), []
    for name, used in (("each text once", edits[:1]), ("each in four wordings", edits)):
        model.fit(
            [edit(t) for edit in used for t in train["text"]],
            [*train["label"]] * len(used),
            **QUIET,
        )
        flagged = model.predict(test["text"], **QUIET).decision == "unfamiliar"
        rows.append([name, f"{flagged.mean():.1%}"])
    return markdown(["CLINC150, 20 intents", "False alarms at 5%"], rows)


def confidence(data: Path) -> str:
    table = read_corpus(data, "sst2")
    train, fresh, test = (table[table["split"] == name] for name in ("train", "dev", "test"))
    model = natpn.attach(SST2, keep_classifier=True).fit(train["text"][:1000], **QUIET)
    before = model.predict(test["text"], **QUIET)
    after = model.calibrate(fresh["text"], fresh["label"], **QUIET).predict(test["text"], **QUIET)
    rows = []
    for name, p in (("before", before), ("after", after)):
        right = torch.tensor([a.lower() == b for a, b in zip(p.value, test["label"], strict=True)])
        shares = (right.float().mean(), p.confidence.mean(), ece(p.confidence, right))
        rows.append([f"{name} `calibrate`", *(f"{share:.1%}" for share in shares)])
    return markdown(["DistilBERT's own SST-2 classifier", "Right", "Confidence", "ECE"], rows)


PARTS = {part.__name__: part for part in (strays, tickets, rare, copies, confidence)}

if __name__ == "__main__":
    options = arguments(__doc__, PARTS)
    for part in options.only:
        publish(part, PARTS[part](options.data), options.write)
