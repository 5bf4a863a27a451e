"""`audit` on tagged words, beside cleanlab's token method on the same latents.

python benchmarks/tags.py DATA [--only minilm distilbert] [--write]

It runs on WNUT-17's training split, or with DEVELOP=wnut17 or DEVELOP=conll2003 on a dev split.
"""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from cleanlab.token_classification.rank import get_label_quality_scores
from features import CACHE, TEXT_MODELS
from review_tasks import percent
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, log_loss
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.preprocessing import scale
from tables import arguments, markdown, publish

import natpn_head as natpn

CORPUS, SPLIT = os.environ.get("DEVELOP", "wnut17"), "dev" if "DEVELOP" in os.environ else "train"
CLEANLAB_SCORES = ("self_confidence", "normalized_margin", "confidence_weighted_entropy")
RETAGGED = 0.1


def latents_of(backbone: str, sentences: list[list[str]]) -> list[torch.Tensor]:
    """Each sentence's (words, width) latents, which are cached."""
    path = CACHE / f"{backbone}-{CORPUS}-{SPLIT}-words.pt"
    if not path.exists():
        model = natpn.attach(TEXT_MODELS[backbone], pooling="none")
        parts = [sentences[start : start + 256] for start in range(0, len(sentences), 256)]
        rows = [x for part in parts for x in model.embed(part, progress=False)]
        CACHE.mkdir(parents=True, exist_ok=True)
        torch.save(
            [x[: len(words)].clone() for x, words in zip(rows, sentences, strict=True)], path
        )
    return torch.load(path)


def cleanlab_scores(x: np.ndarray, given: np.ndarray, lengths: list[int]) -> list[np.ndarray]:
    """Its three token scores, on the logistic regression of least log loss over folds of sentences."""
    folds = list(GroupKFold(5).split(x, given, np.repeat(np.arange(len(lengths)), lengths)))
    tried = [
        cross_val_predict(
            LogisticRegression(C=c), scale(x), given, cv=folds, method="predict_proba"
        )
        for c in (0.003, 0.01, 0.03)
    ]
    ends = np.cumsum(lengths)[:-1]
    probs = np.split(min(tried, key=lambda probs: log_loss(given, probs)), ends)
    labels = [own.tolist() for own in np.split(given, ends)]
    return [
        -np.concatenate(get_label_quality_scores(labels, probs, token_score_method=name)[1])
        for name in CLEANLAB_SCORES
    ]


def rows_of(data: Path, backbone: str) -> list[list[str]]:
    table = pd.read_json(data / CORPUS / f"{CORPUS}.jsonl", lines=True)
    table = table[table["split"] == SPLIT]
    x, lengths = latents_of(backbone, list(table["tokens"])), list(map(len, table["tokens"]))
    names, y = np.unique(np.concatenate(list(table["tags"])), return_inverse=True)
    outside, starts, random = (
        list(names).index("O"),
        np.cumsum([0, *lengths]),
        np.random.default_rng(0),
    )
    others = {
        "any other tag": (y + random.integers(1, len(names), len(y))) % len(names),
        "O": outside,
    }
    rows = []
    for kind, other in others.items():
        is_retagged = (y != outside) & (random.random(len(y)) < RETAGGED)
        given = np.where(is_retagged, other, y)
        head = natpn.NatPNHead().fit(x, np.split(given, starts[1:-1]), progress=False)
        # A word that the head does not remember is not audited, and so comes last.
        ours, found = np.full(len(y), -1.0), head.audit()
        ours[[starts[row.id] + row.location for row in found]] = [row.score for row in found]
        theirs = cleanlab_scores(torch.cat(x).numpy(), given, lengths)
        best = max(average_precision_score(is_retagged, scores) for scores in theirs)
        figures = (len(found) / len(y), average_precision_score(is_retagged, ours), best)
        rows.append([backbone, kind, *map(percent, figures)])
        print(*rows[-1], flush=True)
    return rows


if __name__ == "__main__":
    options = arguments(__doc__, ["minilm", "distilbert"], default=["minilm"])
    lines = [row for backbone in options.only for row in rows_of(options.data, backbone)]
    header = ["Backbone", "Retagged as", "Words audited", "AP", "cleanlab's AP"]
    publish("review_tags", markdown(header, lines), options.write)
