"""Real values, counts and angles on pretrained features."""

import math
from pathlib import Path

import numpy as np
import torch
from corpora import read_corpus
from features import features
from PIL import Image
from scipy import stats
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeCV
from tables import arguments, markdown, publish

import natpn_head as natpn

QUIET = {"progress": False}


def split_of(
    data: Path, corpus: str, split: str, column: str = "text"
) -> tuple[np.ndarray, np.ndarray]:
    table = read_corpus(data, corpus)
    rows = (table["split"] == split).to_numpy()
    return features(data, "minilm", corpus)[rows], table[column].to_numpy()[rows]


def valence(data: Path) -> list[list[str]]:
    (x, y), (test, truth) = (split_of(data, "emobank", split, "V") for split in ("train", "test"))
    head = natpn.NatPNHead("regression").fit(x, y, **QUIET)
    ridge = RidgeCV(np.logspace(-1, 5, 25), store_cv_results=True).fit(x, y)
    residuals = truth - ridge.predict(test)
    noise = stats.norm(0, math.sqrt(ridge.cv_results_.mean(0).min()))
    others = [split_of(data, name, "test")[0] for name in ("banking77", "hacker_news", "clinc150")]
    found = [head.evaluate(test, truth, other, **QUIET) for other in others]
    aurocs = [
        np.mean([each[name] for each in found])
        for name in ("auroc", "auroc_knn", "auroc_mahalanobis")
    ]
    return [
        [
            "EmoBank valence: RMSE, ours / ridge",
            f"{found[0]['rmse']:.4f} / {np.sqrt(np.mean(residuals**2)):.4f}",
        ],
        [
            "Log loss, ours / ridge with constant noise",
            f"{found[0]['log_loss']:.3f} / {-noise.logpdf(residuals).mean():.3f}",
        ],
        ["Coverage of 90% intervals", f"{found[0]['coverage_90']:.1%}"],
        [
            "Mean AUROC against three other corpora, ours / kNN / Mahalanobis++",
            " / ".join(f"{100 * a:.1f}" for a in aurocs),
        ],
    ]


def comments(data: Path) -> list[list[str]]:
    train, test = (
        split_of(data, "hacker_news", split, "num_comments") for split in ("train", "test")
    )
    head = natpn.NatPNHead("count").fit(*train, **QUIET)
    found = head.evaluate(*test, **QUIET)
    figures = f"{head.family} / {found['log_loss']:.3f} / {found['coverage_90']:.1%}"
    return [["Hacker News comments: family chosen / log loss / coverage of 90% intervals", figures]]


def rotations(_: Path) -> list[list[str]]:
    """Fours and sevens, which look like no turn of themselves or of each other; pixels as features."""
    digits, random = load_digits(), np.random.default_rng(0)
    drawn = np.repeat(digits.images[np.isin(digits.target, (4, 7))], 12, 0)
    angles = random.uniform(-math.pi, math.pi, len(drawn))
    turned = [
        Image.fromarray(pixels.astype(np.float32) / 16)
        .resize((16, 16))
        .rotate(math.degrees(angle), Image.Resampling.BILINEAR)
        for pixels, angle in zip(drawn, angles, strict=True)
    ]
    x, writers = torch.tensor(np.stack(turned)).flatten(1), np.arange(len(drawn)) // 12
    torch.manual_seed(0)
    mlp = torch.nn.Sequential(
        torch.nn.Linear(256, 128), torch.nn.ReLU(), torch.nn.Linear(128, 64), torch.nn.ReLU()
    )
    train = writers % 4 > 0
    model = natpn.attach(mlp, "angle", config=natpn.HeadConfig(epochs=30))
    model.fit(x[train], angles[train], groups=writers[train], train_backbone=True, **QUIET)
    rows = []
    for name, near in (("all", True), ("within 0.3 of ±π", np.abs(angles) > math.pi - 0.3)):
        found = model.evaluate(x[~train & near], angles[~train & near], **QUIET)
        figures = f"{math.degrees(found['mae']):.1f}° / {found['coverage_90']:.1%}"
        rows.append([f"Rotated digits, {name}: mean error / coverage of 90% intervals", figures])
    return rows


PARTS = {part.__name__: part for part in (valence, comments, rotations)}

if __name__ == "__main__":
    options = arguments(__doc__, PARTS)
    publish(
        "targets",
        markdown(
            ["What", "Figure"], [row for name in options.only for row in PARTS[name](options.data)]
        ),
        options.write,
    )
