"""The default head against every peer, on cached features."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from features import CACHE
from peers import PROBE, Result, run_peers
from tables import arguments, markdown, publish
from tasks import ASIDE, FEW, KEPT, MAIN, Split, Task, all_tasks, load_split

import natpn_head as natpn
from natpn_head.evaluation.metrics import aurc, auroc, ece

OURS, PAPER = "**natpn-head**", "our paper preset"
GROUPS = {"main": MAIN, "few": FEW, "kept": KEPT, "aside": ASIDE}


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


def run_ours(name: str, split: Split, queries: torch.Tensor, config: natpn.HeadConfig) -> Result:
    if split.classifier is None:
        head = natpn.NatPNHead(config=config).fit(split.train, split.labels, progress=False)
    else:
        head = natpn.attach(
            torch.nn.Sequential(split.classifier), keep_classifier=True, config=config
        )
        head.fit(split.train, progress=False)
    p = head.predict(queries, progress=False)
    # Where the posterior mean ties, the predicted label still stands out.
    chosen = torch.nn.functional.one_hot(torch.tensor(p.value), p.probs.shape[1])
    return name, p.log_evidence, p.probs.double() + 1e-7 * chosen


def run_task(data: Path, task: Task, seed: int) -> list[dict]:
    """The peers are slow and do not change, so their figures are kept with the features."""
    split = load_split(data, task, seed)
    queries = torch.cat([split.test, *split.unfamiliar.values()])
    kept = CACHE / "peers" / f"{task}, split {seed}.json"
    if not kept.exists():
        paper = run_ours(PAPER, split, queries, natpn.HeadConfig.paper(epochs=40))
        rows = measure(split, run_peers(split, queries)) + measure(
            split, [paper], by_confidence=True
        )
        kept.parent.mkdir(exist_ok=True)
        kept.write_text(json.dumps(rows))
    rows = measure(split, [run_ours(OURS, split, queries, natpn.HeadConfig())], by_confidence=True)
    rows += json.loads(kept.read_text())
    print(task, seed, *(f"{row['auroc']:.3f}" for row in rows if row["method"] == OURS), flush=True)
    return [row | {"group": task.group, "task": str(task), "seed": seed} for row in rows]


def summarise(runs: pd.DataFrame, write: bool) -> None:
    pairs = runs.groupby(["group", "task", "against", "method"], sort=False)
    means = pairs[["auroc", "aurc", "accuracy", "log loss", "ece"]].mean()
    aurocs, spreads = 100 * means["auroc"].unstack(sort=False), 100 * pairs["auroc"].std()
    peers = aurocs.drop(columns=OURS)
    by_group = (
        aurocs.assign(**{"best peer of each task": peers.max(axis=1)})
        .groupby("group", sort=False)
        .mean()
        .T
    )
    fitted = means.drop(KEPT, level="group", errors="ignore").groupby("method").mean()
    rows = [
        [
            method,
            *(
                f"{x:.1f}" if x == x else ""
                for x in (*row, 100 * fitted["aurc"].get(method, np.nan))
            ),
        ]
        for method, row in by_group.sort_values(by_group.columns[0], ascending=False).iterrows()
    ]
    publish(
        "detection", markdown(["Mean AUROC", *by_group.columns, "Risk-coverage area"], rows), write
    )

    rows = [
        [name, f"{100 * row['accuracy']:.2f}", f"{row['log loss']:.3f}", f"{100 * row['ece']:.2f}"]
        for name, row in fitted.loc[[OURS, PROBE, "Laplace", "VBLL", "5 MLPs", PAPER]].iterrows()
    ]
    publish(
        "quality", markdown(["Mean over the tasks", "Accuracy", "Log loss", "ECE"], rows), write
    )

    rows = []
    for (group, task, against), row in peers.iterrows():
        ours, spread = aurocs.loc[(group, task, against), OURS], spreads[group, task, against, OURS]
        shown = f"{ours:.1f}" + (f" ± {spread:.1f}" if spread == spread else "")
        name = task if against == "its other classes" else f"{task}, against {against}"
        rows.append(
            [group, name, shown, f"{row.max():.1f}", row.idxmax(), f"{ours - row.max():+.1f}"]
        )
    publish("tasks", markdown(["Group", "Task", "Ours", "Best peer", "Which", "Gap"], rows), write)


def main() -> None:
    options = arguments(__doc__, GROUPS)
    tasks = [task for task in all_tasks() if task.group in map(GROUPS.get, options.only)]
    rows = [
        row
        for task in tasks
        for seed in range(task.splits)
        for row in run_task(options.data, task, seed)
    ]
    summarise(pd.DataFrame(rows), options.write)


if __name__ == "__main__":
    main()
