"""The paper's tabular experiments and its picture: `HeadConfig.paper()` on a small MLP, trained jointly."""

from pathlib import Path

import numpy as np
import torch
from corpora import read_corpus
from matplotlib.figure import Figure
from sklearn.datasets import make_moons
from tables import DOCS, arguments, markdown, publish
from torch import nn

import natpn_head as natpn
from natpn_head.evaluation.metrics import auroc

SEEDS, SUMMER, WINTER = 5, 2, 4
BIKE_COLUMNS = [
    "yr",
    "mnth",
    "hr",
    "holiday",
    "weekday",
    "workingday",
    "weathersit",
    "temp",
    "atemp",
    "hum",
    "windspeed",
]
TOY = {"epochs": 150, "batch_size": 128, "learning_rate": 3e-3, "backbone_learning_rate": 3e-3}
QUIET = {"progress": False}


def fit(
    x: np.ndarray, y: np.ndarray, task: str, seed: int, batch_size: int = 256, **settings: object
) -> natpn.NatPNModel:
    torch.manual_seed(seed)
    mlp = nn.Sequential(
        nn.Linear(x.shape[1], 64),
        nn.LeakyReLU(),
        nn.Linear(64, 64),
        nn.LeakyReLU(),
        nn.Linear(64, 64),
        nn.LeakyReLU(),
    )
    defaults = {
        "epochs": 250,
        "patience": 100,
        "learning_rate": 3e-4,
        "backbone_learning_rate": 1e-2,
    }
    config = natpn.HeadConfig.paper(seed=seed, count_family="poisson", **(defaults | settings))
    return natpn.attach(mlp, task, config=config).fit(
        x, y, train_backbone=True, batch_size=batch_size, **QUIET
    )


def experiment(
    x: np.ndarray, y: np.ndarray, task: str, unfamiliar: np.ndarray | None = None, **settings: int
) -> list[str]:
    """Mean and standard error of the RMSE and the AUROC, with 15% of the rows for testing."""
    figures = []
    for seed in range(SEEDS):
        test, train = np.split(
            np.random.default_rng(seed).permutation(len(x)), [int(0.15 * len(x))]
        )
        centre, scale = x[train].mean(0), x[train].std(0)
        model = fit((x[train] - centre) / scale, y[train], task, seed, **settings)
        p = model.predict((x[test] - centre) / scale, batch_size=1024, **QUIET)
        figures.append([np.sqrt(np.mean((p.value.numpy() - y[test]) ** 2))])
        if unfamiliar is not None:
            others = model.predict((unfamiliar - centre) / scale, batch_size=1024, **QUIET)
            figures[-1].append(100 * auroc(p.log_evidence, others.log_evidence))
        print(task, x.shape, figures[-1], flush=True)
    means, errors = np.mean(figures, 0), np.std(figures, 0, ddof=1) / SEEDS**0.5
    return [f"{mean:.3g} ± {error:.2g}" for mean, error in zip(means, errors, strict=True)]


def table(data: Path) -> str:
    rows, hours = [], read_corpus(data, "bike_sharing")
    summer, winter = (hours[hours["season"] == season] for season in (SUMMER, WINTER))
    for name, task, stated in (
        ("normal", "regression", ("49.85", "87.7")),
        ("Poisson", "count", ("51.79", "96.7")),
    ):
        for note, columns in (
            ("with", BIKE_COLUMNS),
            ("without", [c for c in BIKE_COLUMNS if c != "mnth"]),
        ):
            ours = experiment(
                summer[columns].to_numpy(float),
                summer["cnt"].to_numpy(),
                task,
                winter[columns].to_numpy(float),
            )
            rows.append(
                [f"Bike Sharing, {name}, {note} month", ours[0], stated[0], ours[1], stated[1]]
            )
    for name, target, stated, settings in (
        ("concrete", "strength", "5.83", {"batch_size": 128}),
        ("kin8nm", "y", "0.08", {"epochs": 100}),
    ):
        rows_of = read_corpus(data, name).drop(columns="split")
        (ours,) = experiment(
            rows_of.drop(columns=target).to_numpy(float),
            rows_of[target].to_numpy(),
            "regression",
            **settings,
        )
        rows.append([name.capitalize(), ours, stated, "", ""])
    return markdown(["Data", "RMSE", "Paper", "Winter AUROC", "Paper"], rows)


def picture(path: Path) -> None:
    figure = Figure((12, 3.4), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    points, labels = make_moons(800, noise=0.15, random_state=0)
    axis = np.linspace(-3, 4, 120)
    grid = np.stack(np.meshgrid(axis, axis - 0.25), -1)
    p = fit(points, labels, "classification", 0, **TOY).predict(
        grid.reshape(-1, 2), batch_size=4096, **QUIET
    )
    for axes, title, values in (
        (left, "Aleatoric", p.aleatoric),
        (middle, "Epistemic", p.epistemic),
    ):
        figure.colorbar(
            axes.pcolormesh(grid[..., 0], grid[..., 1], values.view(120, 120), cmap="Greys")
        )
        axes.scatter(*points.T, 3, np.where(labels, "#2563a8", "#d9731a"))
        axes.set(title=f"{title} uncertainty", xticks=[], yticks=[])
    random = np.random.default_rng(0)
    x = random.uniform(1.5, 4, 800) * random.choice([-1, 1], 800)
    y, line = np.sin(1.5 * x) + random.normal(0, 0.15 + 0.1 * (x > 0)), np.linspace(-7, 7, 400)
    p = fit(x[:, None], y, "regression", 0, **TOY).predict(line[:, None], **QUIET)
    right.fill_between(line, *p.interval(0.9), color="#2563a8", alpha=0.25, linewidth=0)
    right.scatter(x, y, 2, "#d9731a")
    right.plot(line, p.value, color="#2563a8")
    right.set(title="Mean and 90% interval, with a gap")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    options = arguments(__doc__, ["table", "picture"])
    if "picture" in options.only:
        picture(DOCS / "paper.png" if options.write else Path("paper.png"))
    if "table" in options.only:
        publish("paper", table(options.data), options.write)
