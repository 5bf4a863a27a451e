"""Do the guarantees hold? 100 random calibration and test splits of cached features."""

from pathlib import Path

import numpy as np
from corpora import read_corpus
from features import features
from mapie.classification import SplitConformalClassifier
from sklearn.linear_model import LogisticRegression
from tables import arguments, markdown, publish

import natpn_head as natpn

SPLITS, QUIET = 100, {"progress": False}
# (backbone, corpus, column, task, max_error)
CASES = [
    ("minilm", "clinc150", "label", "classification", 0.02),
    ("resnet18", "cifar10", "label", "classification", 0.1),
    ("minilm", "emobank", "V", "regression", None),
    ("minilm", "hacker_news", "num_comments", "count", None),
]


def fitted(data: Path, backbone: str, corpus: str, column: str, task: str) -> tuple:
    table, x = read_corpus(data, corpus), features(data, backbone, corpus)
    y, train, pool = (
        table[column].to_numpy(),
        table["split"] == "train",
        table["split"].isin(["test", "dev"]),
    )
    return (
        natpn.NatPNHead(task).fit(x[train], y[train], **QUIET),
        (x[train], y[train]),
        (x[pool], y[pool]),
    )


def split(rows: int, calibration: int, seed: int) -> list[np.ndarray]:
    return np.split(np.random.default_rng(seed).permutation(rows), [calibration])


def one_split(
    head: natpn.NatPNHead, pool: tuple, rows: int, seed: int, max_error: float | None
) -> list[float]:
    """False alarms, coverage, whether `max_error` was refused or broken, and the share accepted."""
    (x, y), refused = pool, False
    chosen, rest = split(len(x), rows, seed)
    try:
        head.calibrate(x[chosen], y[chosen], max_error=max_error, **QUIET)
    except ValueError:
        head.calibrate(x[chosen], y[chosen], **QUIET)
        refused = True
    p = head.predict(x, **QUIET)
    decisions, tested = np.array(p.decision), rest[:1000]
    alarms, accepted = np.mean(decisions[rest] == "unfamiliar"), decisions == "accept"
    if not head.classes:
        low, high = (end.numpy() for end in p[tested].interval(0.9))
        return [alarms, np.mean((low <= y[tested]) & (y[tested] <= high)), 0, 0, 0]
    covered = np.mean(
        [
            truth in labels
            for truth, labels in zip(y[tested], p[tested].label_sets(0.9), strict=True)
        ]
    )
    # The pool is the population that the calibration rows were drawn from.
    broken = not refused and np.mean((p.value != y)[accepted]) > max_error
    return [alarms, covered, refused, broken, 0 if refused else accepted[rest].mean()]


def budgets(data: Path) -> str:
    rows = []
    for backbone, corpus, column, task, max_error in CASES:
        head, _, pool = fitted(data, backbone, corpus, column, task)
        for count in (100, 1000):
            means = np.mean(
                [one_split(head, pool, count, seed, max_error) for seed in range(SPLITS)], 0
            )
            shown = [f"{mean:.1%}" for mean in means]
            rows.append(
                [
                    f"{backbone}, {corpus}",
                    count,
                    *shown[:2],
                    *([max_error, *shown[2:]] if max_error else [""] * 4),
                ]
            )
            print(rows[-1], flush=True)
    header = [
        "Data",
        "Rows",
        "False alarms (5%)",
        "Coverage (90%)",
        "`max_error`",
        "Refused",
        "Broken",
        "Accepted",
    ]
    return markdown(header, rows)


def set_sizes(data: Path) -> str:
    head, train, (x, y) = fitted(data, *CASES[0][:4])
    probe, sizes = LogisticRegression(max_iter=300).fit(*train), []
    for seed in range(20):
        chosen, rest = split(len(x), 1000, seed)
        p = head.calibrate(x[chosen], y[chosen], **QUIET).predict(x[rest], **QUIET)
        theirs = (
            SplitConformalClassifier(probe, 0.99, "lac")
            .conformalize(x[chosen], y[chosen])
            .predict_set(x[rest])
        )
        members = theirs[1][..., 0] | (theirs[0][:, None] == probe.classes_)
        counted = (p.log_evidence > np.log(len(p.classes))).numpy()
        ours = np.array(
            [
                [len(labels), truth in labels]
                for labels, truth in zip(p.label_sets(0.99), y[rest], strict=True)
            ]
        )
        covered = members[y[rest][:, None] == probe.classes_].mean()
        sizes.append(
            [ours[counted, 0].mean(), members[counted].sum(1).mean(), ours[:, 1].mean(), covered]
        )
    ours, theirs, our_coverage, their_coverage = np.mean(sizes, 0)
    return (
        f"99% label sets on CLINC150, where evidence outweighs the prior: {ours:.3f} labels against "
        f"{theirs:.3f} for MAPIE on a logistic regression with its top label kept, a ratio of "
        f"{ours / theirs:.2f}. They cover {our_coverage:.1%} and {their_coverage:.1%} (20 splits)."
    )


PARTS = {part.__name__: part for part in (budgets, set_sizes)}

if __name__ == "__main__":
    options = arguments(__doc__, PARTS)
    for part in options.only:
        publish(part, PARTS[part](options.data), options.write)
