"""False alarms of `drift` on unchanged traffic, and the margins of its intervals.

python benchmarks/drift.py DATA [--only alarms margins] [--write]
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from features import features, rows_of
from review_tasks import MOST_TRAINING_ROWS, TASKS, Task, fitted, load, mixed, unit
from tables import arguments, markdown, publish

from natpn_head.encoding.batches import Pass
from natpn_head.review.novelty import MISSED_MARGIN, STYLE_MARGIN, Novelty, novelty_of_batch
from natpn_head.verbs.review import read_traffic

HEADS, BATCHES_PER_HEAD = 4, 50
FIT_ROWS, CALIBRATION_ROWS, BATCH_ROWS, ROWS_PER_USER = 2000, 1000, 200, 8
SEEDS, SHARES = 3, [0, 0.1, 0.2, 0.3] * 2
# How often each end of a 90% interval may miss.
TAIL = 0.05

# From a number of rows, and whether to use them up, to their positions and their groups.
Draw = Callable[[int, bool], tuple[np.ndarray, np.ndarray | None]]


def independent(x: np.ndarray, y: np.ndarray, random: np.random.Generator) -> Draw:
    by_user = _by_user(np.arange(len(y))[:, None], random)
    return lambda count, uses_up: (by_user(count, uses_up)[0], None)


def repeated(x: np.ndarray, y: np.ndarray, random: np.random.Generator) -> Draw:
    """Inputs follow Zipf's law, so the most popular one is a tenth of the traffic."""
    chances = random.permutation(1 / np.arange(1, len(y) + 1))
    return lambda count, _: (random.choice(len(y), count, p=chances / chances.sum()), None)


def grouped(x: np.ndarray, y: np.ndarray, random: np.random.Generator) -> Draw:
    """A user's rows are of one class, and lie side by side on its first principal axis."""
    users = []
    for label in np.unique(y):
        rows = np.flatnonzero(y == label)
        centred = unit(x[rows]) - unit(x[rows]).mean(0)
        rows = rows[np.linalg.svd(centred, full_matrices=False)[0][:, 0].argsort()]
        users += [*rows[: len(rows) // ROWS_PER_USER * ROWS_PER_USER].reshape(-1, ROWS_PER_USER)]
    return _by_user(np.stack(users), random)


def _by_user(users: np.ndarray, random: np.random.Generator) -> Draw:
    is_free, size = np.ones(len(users), bool), users.shape[1]

    def draw(count: int, uses_up: bool) -> tuple[np.ndarray, np.ndarray]:
        chosen = random.permutation(np.flatnonzero(is_free))[: count // size]
        is_free[chosen] = not uses_up
        return users[chosen].ravel(), chosen.repeat(size)

    return draw


def alarms(data: Path) -> str:
    x = features(data, "minilm", "banking77")
    y = np.unique(rows_of(data, "minilm", "banking77")["label"], return_inverse=True)[1]
    rows = []
    for traffic in (independent, repeated, grouped):
        fired: list[list[bool]] = [[], []]
        for seed in range(HEADS):
            draw = traffic(x, y, np.random.default_rng(seed))
            train, groups = draw(FIT_ROWS, True)
            head = fitted(x[train], y[train], groups=groups)
            fresh, fresh_groups = draw(CALIBRATION_ROWS, True)
            for own in fired:
                for batch, groups in (draw(BATCH_ROWS, False) for _ in range(BATCHES_PER_HEAD)):
                    own.append(head.drift(x[batch], groups, progress=False).drifted)
                head.calibrate(x[fresh], groups=fresh_groups, progress=False)
        rows.append([traffic.__name__, *(f"{np.mean(own):.1%}" for own in fired)])
    return markdown(["Unchanged traffic", "Drifted, after `fit`", "After `calibrate`"], rows)


def in_another_style(data: Path, from_end: bool) -> Task:
    """CLINC150 lists an intent's texts by how they were collected, so either end has its own style."""
    table = rows_of(data, "minilm", "clinc150").query("split == 'train'")
    x, labels = features(data, "minilm", "clinc150")[table.index], table.groupby("label")
    y = labels.ngroup().to_numpy()
    is_traffic = labels.cumcount(ascending=not from_end).to_numpy() < 0.3 * np.bincount(y)[y]
    train = np.random.default_rng(0).permutation(np.flatnonzero(~is_traffic))[:MOST_TRAINING_ROWS]
    return Task("", x[train], y[train], x[is_traffic], y[is_traffic], x[:0])


def _batches(task: Task) -> Iterator[tuple[Novelty, float]]:
    """Each batch's estimate, and the true share of hidden classes in it."""
    for seed in range(SEEDS):
        random = np.random.default_rng(seed)
        head, is_new = task.hiding(random)
        for rows in (mixed(is_new, 500, share, random) for share in SHARES):
            traffic = read_traffic(head._scorer(), task.test_x[rows], "drift", Pass(32, False))[1]
            yield novelty_of_batch(traffic, head._state().memory.kept), is_new[rows].mean()


def margins(data: Path) -> str:
    """The least margins with which neither end misses too often on any set. No test row is used."""
    tasks = [load(data, *names, develop=True) for names in TASKS]
    tasks += [in_another_style(data, from_end) for from_end in (False, True)]
    sets = [list(_batches(task)) for task in tasks]

    def holds(margin: float, end: int, sign: int) -> bool:
        return all(
            np.mean([sign * (truth - x.share) > x.margins(margin, margin)[end] for x, truth in own])
            <= TAIL
            for own in sets
        )

    least = [
        next(margin for margin in np.arange(0, 2, 0.01) if holds(margin, end, sign))
        for end, sign in enumerate((-1, 1))
    ]
    used = {"`STYLE_MARGIN`": STYLE_MARGIN, "`MISSED_MARGIN`": MISSED_MARGIN}
    rows = [[name, f"{x:.2f}", value] for (name, value), x in zip(used.items(), least, strict=True)]
    return markdown(["Constant", "Fitted", "In use"], rows)


PARTS = {part.__name__: part for part in (alarms, margins)}

if __name__ == "__main__":
    options = arguments(__doc__, PARTS)
    for part in options.only:
        publish(f"drift {part}", PARTS[part](options.data), options.write)
