"""audit, discover, select, the estimated accuracy and the corrections, beside their peers.

python benchmarks/review.py DATA [--only audit discover select accuracy corrections] [--write]

With DEVELOP=1 in the environment, it leaves the test splits alone.
"""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from cleanlab.rank import get_label_quality_scores
from review_tasks import TASKS, Task, fitted, load, mixed, percent, unit
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import HDBSCAN, KMeans
from sklearn.covariance import shrunk_covariance
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import (
    average_precision_score,
    log_loss,
    pairwise_distances,
    roc_auc_score,
    silhouette_score,
)
from sklearn.model_selection import cross_val_predict
from tables import arguments, markdown, publish

Rows = Iterator[list[Any]]
CLEANLAB_SCORES = ("self_confidence", "normalized_margin", "confidence_weighted_entropy")
SEEDS, ROUNDS = 3, 5


def audit(task: Task) -> Rows:
    x, y, classes = task.x, task.y, task.classes
    means = np.stack([unit(x)[y == c].mean(0) for c in range(classes)])
    nearest = (pairwise_distances(means) + 9 * np.eye(classes)).argmin(1)
    random, head = np.random.default_rng(0), fitted(x, y)
    clean, flagged = task.accuracy(head), percent([bool(row.problem) for row in head.audit()])
    yield ["none", flagged, "", "", percent(clean), "", "", "", ""]
    swaps = {"random": (y + random.integers(1, classes, len(y))) % classes, "near": nearest[y]}
    for kind, other in swaps.items():
        is_flipped = random.random(len(y)) < 0.15
        given = np.where(is_flipped, other, y)
        head = fitted(x, given)
        found, noisy = head.audit().to_pandas().sort_values("id"), task.accuracy(head)
        ours = average_precision_score(is_flipped, found["score"])
        theirs = max(average_precision_score(is_flipped, -s) for s in _cleanlab(x, given))
        mended = task.accuracy(head.forget(ids=found["id"][found["problem"].notna()]))
        ideal = task.accuracy(fitted(x[~is_flipped], y[~is_flipped]))
        figures = map(percent, (ours, theirs, clean, noisy, mended))
        shares = [f"{(accuracy - noisy) / (clean - noisy):.0%}" for accuracy in (mended, ideal)]
        yield [kind, percent(found["problem"].notna()), *figures, *shares]


def _cleanlab(x: np.ndarray, given: np.ndarray) -> list[np.ndarray]:
    """Its three scores, on the cross-validated logistic regression of least log loss."""
    tried = [
        cross_val_predict(LogisticRegression(C=c), unit(x), given, method="predict_proba")
        for c in (1, 4, 16, 64)
    ]
    probs = min(tried, key=lambda probs: log_loss(given, probs))
    return [get_label_quality_scores(given, probs, method=name) for name in CLEANLAB_SCORES]


def discover(task: Task) -> Rows:
    scores: dict[tuple[str, bool], list[float]] = {}
    counts, junk = [], []
    for seed in range(SEEDS):
        random = np.random.default_rng(seed)
        head, is_new = task.hiding(random)
        rows = mixed(is_new, min(len(is_new), 3000), 0.2, random)
        x = np.concatenate([task.test_x[rows], random.permutation(task.junk)[: len(rows) // 50]])
        truth = np.full(len(x), -1)
        truth[: len(rows)] = np.where(is_new[rows], task.test_y[rows], -1)
        found = head.discover(x, progress=False)
        groups = np.array(found.groups)
        scores.setdefault(("ours", False), []).append(matched(truth, groups))
        counts.append((len(found), len(set(truth)) - 1))
        junk.extend(groups[len(rows) :] >= 0)
        flagged = head.predict(x).decision == "unfamiliar"
        is_known = np.isin(task.y, head.classes)
        whitened = _whitened(x[flagged], task.x[is_known], task.y[is_known])
        for is_whitened, points in ((False, unit(x[flagged])), (True, whitened)):
            for name, assigned in _peer_groups(points):
                groups = np.full(len(x), -1)
                groups[flagged] = assigned
                scores.setdefault((name, is_whitened), []).append(matched(truth, groups))
    best = [
        max(np.mean(values) for (name, _), values in scores.items() if name.startswith(method))
        for method in ("ours", "HDBSCAN", "k-means")
    ]
    yield [*map(percent, best), "{:.0f} for {:.0f}".format(*np.mean(counts, 0)), percent(junk)]


def _whitened(x: np.ndarray, known: np.ndarray, y: np.ndarray) -> np.ndarray:
    known = unit(known)
    within = np.concatenate([known[y == c] - known[y == c].mean(0) for c in np.unique(y)])
    values, axes = np.linalg.eigh(shrunk_covariance(np.cov(within.T), 0.5))
    return unit((unit(x) - known.mean(0)) @ axes / np.sqrt(values))


def _peer_groups(points: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    for size in (3, 5, 10):
        yield f"HDBSCAN {size}", HDBSCAN(size).fit_predict(points)
    counts = np.unique(np.geomspace(2, min(len(points) // 3, 80), 20).astype(int))
    tried = [KMeans(count, n_init=2, random_state=0).fit_predict(points) for count in counts]
    yield "k-means", max(tried, key=lambda groups: silhouette_score(points, groups))


def matched(truth: np.ndarray, groups: np.ndarray) -> float:
    """F1 of the rows that are in their own class's group, once groups and classes are paired."""
    table = np.zeros((truth.max() + 2, groups.max() + 2))
    np.add.at(table, (truth + 1, groups + 1), 1)
    right = table[1:, 1:][linear_sum_assignment(table[1:, 1:], maximize=True)].sum()
    return float(2 * right / ((truth >= 0).sum() + (groups >= 0).sum()))


def select(task: Task) -> Rows:
    step = max(task.classes, 30)
    runs = {
        way: [labelling(task, way, step, seed) for seed in range(2 if step > 30 else 2 * SEEDS)]
        for way in ("select", "margin", "random")
    }
    curves = {way: np.mean([curve for curve, _ in each], 0) for way, each in runs.items()}
    rising = np.maximum.accumulate(curves["select"])
    saved = 1 - np.interp(curves["random"][-1], rising, np.arange(ROUNDS + 1)) / ROUNDS
    junk = [percent([share for _, share in runs[way]]) for way in ("select", "margin")]
    yield [ROUNDS * step, *(percent(curve[-1]) for curve in curves.values()), f"{saved:.0%}", *junk]


def labelling(
    task: Task, way: str, step: int, seed: int, rounds: int = ROUNDS
) -> tuple[list[float], float]:
    """The accuracy after each round, and the share of junk among the picks. Junk costs a label."""
    random = np.random.default_rng(seed)
    order = random.permutation(len(task.y))
    start = np.concatenate([order[task.y[order] == c][:2] for c in range(task.classes)])
    rest = order[~np.isin(order, start)][: 4 * len(task.junk)]
    pool = np.concatenate([task.x[rest], task.junk[: len(rest) // 4]])
    truth = np.concatenate([task.y[rest], np.full(len(rest) // 4, -1)])
    head, is_open = fitted(task.x[start], task.y[start]), np.ones(len(pool), bool)
    curve = [task.accuracy(head)]
    for _ in range(rounds):
        rows = np.flatnonzero(is_open)
        if way == "select":
            rows = rows[head.select(pool[rows], step, progress=False)]
        elif way == "margin":
            # The decoder's own softmax: by `probs`, which junk flattens, it would pick little else.
            probs = head.predict(pool[rows])._scores.estimate.exp()
            best, second = probs.topk(2).values.numpy().T
            rows = rows[(best - second).argsort()[:step]]
        else:
            rows = random.permutation(rows)[:step]
        is_open[rows] = False
        real, junk = rows[truth[rows] >= 0], rows[truth[rows] < 0]
        head.update(pool[real], truth[real], unfamiliar=pool[junk], progress=False)
        curve.append(task.accuracy(head))
    return curve, float(np.mean(truth[~is_open] < 0))


def accuracy(task: Task) -> Rows:
    found = []
    for seed in range(SEEDS):
        random = np.random.default_rng(seed)
        head, is_new = task.hiding(random)
        p = head.predict(task.test_x)
        is_right = np.array(p.value) == task.test_y
        for share in [0, 0.1, 0.2, 0.3] * 3:
            rows = mixed(is_new, 500, share, random)
            drift = head.drift(task.test_x[rows], progress=False)
            truths = {"accuracy": is_right[rows].mean(), "unfamiliar_share": is_new[rows].mean()}
            line = [abs(float(p.confidence[rows].mean()) - truths["accuracy"])]
            for name, truth in truths.items():
                guess = getattr(drift, name)
                line += [abs(guess.value - truth), guess.low <= truth <= guess.high]
            found.append(line)
    confidence, ours, *others = map(percent, np.array(found).T)
    yield [ours, confidence, *others]


def corrections(task: Task) -> Rows:
    """Each verb, and a fresh fit on the rows that it leaves. Junk stands in for unfamiliar inputs."""
    x, y, random = task.x, task.y, np.random.default_rng(0)
    some = np.flatnonzero(random.random(len(y)) < 0.15)
    wrong, rest = y.copy(), np.setdiff1d(np.arange(len(y)), some)
    wrong[some] = (y[some] + 1) % task.classes
    split = np.where((y == 0) & (random.random(len(y)) < 0.5), task.classes, y)
    whole = fitted(x, y)
    pairs = {
        "relabel": (fitted(x, wrong).relabel(dict(zip(some, y[some], strict=True))), whole),
        "rename_labels": (fitted(x, split).rename_labels({task.classes: 0}), whole),
        "forget": (fitted(x, y).forget(ids=some), fitted(x[rest], y[rest])),
    }
    inputs = np.concatenate([task.test_x, task.junk])
    is_real = np.arange(len(inputs)) < len(task.test_x)
    for verb, heads in pairs.items():
        ours, fresh = (head.predict(inputs) for head in heads)
        accuracies = (percent(task.accuracy(head)) for head in heads)
        aurocs = (percent(roc_auc_score(is_real, p.log_evidence)) for p in (ours, fresh))
        gap = float((ours.probs - fresh.probs).abs().max())
        yield [f"`{verb}`", " / ".join(accuracies), " / ".join(aurocs), f"{gap:.1g}"]


PARTS = {
    audit: "Flips|Flagged|AP|cleanlab's AP|Clean|Flipped|After dropping|Won back|Perfect audit",
    discover: "F1|HDBSCAN|k-means|Groups, for classes|Junk grouped",
    select: "Labels|`select`|Margin|Random|Fewer labels than random|Junk picks|Margin's junk picks",
    accuracy: "Error|Mean confidence's|Covered|Error of the share|Covered",
    corrections: "Verb|Accuracy / a fresh fit's|AUROC / a fresh fit's|Largest gap in `probs`",
}

if __name__ == "__main__":
    given = arguments(__doc__, [part.__name__ for part in PARTS])
    tasks = [load(given.data, *names, "DEVELOP" in os.environ) for names in TASKS]
    for part, header in PARTS.items():
        if part.__name__ in given.only:
            rows = [[task.name, *row] for task in tasks for row in part(task)]
            publish(
                f"review_{part.__name__}", markdown(["Data", *header.split("|")], rows), given.write
            )
