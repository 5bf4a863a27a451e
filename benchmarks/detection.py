"""The default head against every peer, on cached readings.

The tasks set aside, and the slow paper preset, run only when `--only` names them.
"""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from features import CACHE, own_classifier
from peers import PROBE, Result, run_peers
from replay import fitted, predicted
from tables import arguments, markdown, publish
from tasks import (
    ASIDE,
    FEW,
    HIDDEN,
    KEPT,
    MAIN,
    NEW_FEW,
    NEW_KEPT,
    OTHER,
    Split,
    Task,
    all_tasks,
    load_split,
)

import natpn_head as natpn
from natpn_head.evaluation.metrics import aurc, auroc, ece

OURS, PAPER = "**natpn-head**", "our paper preset"
HINDSIGHT = "best peer of each task"
GROUPS = {"main": MAIN, "few": FEW, "kept": KEPT, "other": OTHER, "aside": ASIDE}
GROUPS |= {"new-few": NEW_FEW, "new-kept": NEW_KEPT}
FIGURES = ["auroc", "aurc", "accuracy", "log loss", "ece"]


def measure(split: Split, results: Iterable[Result], by_confidence: bool = False) -> list[dict]:
    rows, known = [], len(split.test)
    for method, score, probs in results:
        confidence, guesses = probs.max(1)
        right = (guesses[:known] == split.test_labels).numpy()
        truths = probs[:known].gather(1, split.test_labels[:, None]).clamp(min=1e-30)
        quality = {
            "accuracy": right.mean(),
            "log loss": -truths.log().mean(),
            "ece": ece(confidence[:known], right),
        }
        start = known
        for against, others in split.unfamiliar.items():
            unknown = min(len(others), known // 4)  # a fifth of the inputs
            mixed = [*range(4 * unknown), *range(start, start + unknown)]
            errors = np.concatenate([~right[: 4 * unknown], np.ones(unknown)])
            figures = {
                "auroc": auroc(score[:known], score[start : start + len(others)]),
                "aurc": aurc((confidence if by_confidence else score)[mixed], errors),
                **quality,
            }
            rows.append(
                {"method": method, "against": against} | {k: float(v) for k, v in figures.items()}
            )
            start += len(others)
    return rows


def run_ours(name: str, split: Split, config: natpn.HeadConfig | None = None) -> list[dict]:
    labels = split.labels if split.train.logits is None else None
    p = predicted(fitted(split.train, labels, config), split.queries)
    # Where the posterior mean ties, the predicted label still stands out.
    chosen = torch.nn.functional.one_hot(torch.tensor(p.value), p.probs.shape[1])
    result = name, p.log_evidence, p.probs.double() + 1e-7 * chosen
    return measure(split, [result], by_confidence=True)


def cached(folder: str, key: str, run: Callable[[], list[dict]]) -> list[dict]:
    """The figures kept on disk. Missing ones come from `run`."""
    path = CACHE / folder / f"{key}.json"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(run()))
    return json.loads(path.read_text())


def run_task(data: Path, task: Task, seed: int, with_paper: bool) -> list[dict]:
    """The peers are slow and do not change, so their figures are kept with the features."""
    split, key = load_split(data, task, seed), f"{task}, split {seed}"
    rows = run_ours(OURS, split)
    print(key, *(f"{row['auroc']:.3f}" for row in rows), flush=True)
    rows += cached("peers", key, lambda: measure_peers(data, task, split))
    if with_paper:
        paper = natpn.HeadConfig.paper(epochs=40)
        rows += cached("paper", key, lambda: run_ours(PAPER, split, paper))
    return [row | {"group": task.group, "task": str(task), "seed": seed} for row in rows]


def measure_peers(data: Path, task: Task, split: Split) -> list[dict]:
    classifier = own_classifier(data, task.backbone) if task.keeps_classifier else None
    return measure(split, run_peers(split, classifier))


def summarise(runs: pd.DataFrame, write: bool) -> None:
    pairs = runs.groupby(["group", "task", "against", "method"], sort=False)
    means, spreads = pairs[FIGURES].mean(), 100 * pairs["auroc"].std()
    aurocs = 100 * means["auroc"].unstack(sort=False)
    peers = aurocs.drop(columns=[OURS, PAPER], errors="ignore")
    by_group = aurocs.assign(**{HINDSIGHT: peers.max(axis=1)}).groupby("group", sort=False).mean().T
    trained = means.drop([KEPT, NEW_KEPT], level="group", errors="ignore").groupby("method").mean()
    rows = [
        [
            method,
            *(
                f"{x:.1f}" if x == x else ""
                for x in (*row, 100 * trained["aurc"].get(method, np.nan))
            ),
        ]
        for method, row in by_group.sort_values(by_group.columns[0], ascending=False).iterrows()
    ]
    publish(
        "detection", markdown(["Mean AUROC", *by_group.columns, "Risk-coverage area"], rows), write
    )
    publish("leads", _leads(means, aurocs, peers), write)

    shown = [OURS, PROBE, "Laplace", "VBLL", "5 MLPs", PAPER]
    rows = [
        [name, f"{100 * row['accuracy']:.2f}", f"{row['log loss']:.3f}", f"{100 * row['ece']:.2f}"]
        for name, row in trained.reindex(shown).dropna().iterrows()
    ]
    publish(
        "quality", markdown(["Mean over the tasks", "Accuracy", "Log loss", "ECE"], rows), write
    )

    rows = []
    for (group, task, against), row in peers.iterrows():
        ours, spread = aurocs.loc[(group, task, against), OURS], spreads[group, task, against, OURS]
        figure = f"{ours:.1f}" + (f" ± {spread:.1f}" if spread == spread else "")
        name = task if against == HIDDEN else f"{task}, against {against}"
        rows.append(
            [group, name, figure, f"{row.max():.1f}", row.idxmax(), f"{ours - row.max():+.1f}"]
        )
    publish("tasks", markdown(["Group", "Task", "Ours", "Best peer", "Which", "Gap"], rows), write)


def _leads(means: pd.DataFrame, aurocs: pd.DataFrame, peers: pd.DataFrame) -> str:
    """How far our head is ahead, in each group, on hidden classes and over all tasks."""
    groups, kinds = (aurocs.index.get_level_values(name) for name in ("group", "against"))
    selections = {group: groups == group for group in groups.unique()}
    is_kept = groups.isin([KEPT, NEW_KEPT])
    selections["all kept classifiers"] = is_kept
    selections["hidden classes"] = kinds.isin([HIDDEN, "in_domain_oos"])
    selections["all"] = np.ones(len(groups), bool)
    areas = means["aurc"].unstack(sort=False).loc[aurocs.index]
    rows = []
    for name, chosen in selections.items():
        # A peer that cannot run on every task of the selection has no mean to compare with.
        complete = peers[chosen].dropna(axis=1)
        if chosen.any():
            own = aurocs[chosen][OURS]
            gaps = own - peers[chosen].max(axis=1)
            leads = (own.mean() - complete.mean().max(), gaps.mean(), gaps.min())
            # A kept classifier's labels need not be the task's classes, so its errors are unknown.
            mean_areas = areas[chosen & ~is_kept].mean()
            area = mean_areas[OURS] / mean_areas[complete.columns].min() - 1
            shown = f"{area:+.0%}" if area == area else ""
            rows.append([name, f"{own.mean():.1f}", *(f"{x:+.1f}" for x in leads), shown])
    header = ["Tasks", "AUROC", "On the best single peer", "On each task's best"]
    return markdown([*header, "Worst task", "Risk-coverage area, on the best peer's"], rows)


def main() -> None:
    options = arguments(__doc__, [*GROUPS, "paper"], default=[x for x in GROUPS if x != "aside"])
    tasks = [task for task in all_tasks() if task.group in map(GROUPS.get, options.only)]
    rows = [
        row
        for task in tasks
        for seed in range(task.splits)
        for row in run_task(options.data, task, seed, "paper" in options.only)
    ]
    summarise(pd.DataFrame(rows), options.write)


if __name__ == "__main__":
    main()
