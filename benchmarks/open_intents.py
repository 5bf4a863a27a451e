"""Open intent recognition on frozen MiniLM, in the protocol of the TEXTOIR toolkit.

A random share of the intents is known. Every test row counts, and "unknown" is one more class.
"""

from pathlib import Path

import numpy as np
import torch
from features import readings, rows_of
from replay import fitted, predicted
from sklearn.metrics import f1_score
from tables import arguments, markdown, publish

CORPORA = {"banking77": "Banking77", "clinc150": "CLINC150"}
SHARES, FALSE_ALARMS, CLASS_SPLITS = (0.25, 0.5, 0.75), (0.15, 0.05), 5
UNKNOWN = -1


def run_split(data: Path, corpus: str, share: float, seed: int) -> list[tuple[float, float]]:
    """Accuracy and macro F1, at each rate of false alarms."""
    table, x = rows_of(data, "minilm", corpus), readings(data, "minilm", corpus)
    intents = np.unique(table["label"][table["split"] == "train"])
    known = np.random.default_rng(seed).permutation(intents)[: round(share * len(intents))]
    numbers = {intent: number for number, intent in enumerate(known)}
    labels = np.array([numbers.get(label, UNKNOWN) for label in table["label"]])
    train = np.flatnonzero((table["split"] == "train") & (labels != UNKNOWN))
    test = np.flatnonzero(table["split"].isin(["test", "out_of_scope"]))
    p = predicted(fitted(x.take(train), torch.tensor(labels[train])), x.take(test))
    answers = [np.where(p.familiarity.numpy() <= rate, UNKNOWN, p.value) for rate in FALSE_ALARMS]
    truth = labels[test]
    return [((said == truth).mean(), f1_score(truth, said, average="macro")) for said in answers]


def main() -> None:
    options = arguments(__doc__)
    cells = {
        f"{name}, {share:.0%} known": np.mean(
            [run_split(options.data, corpus, share, seed) for seed in range(CLASS_SPLITS)], 0
        )
        for corpus, name in CORPORA.items()
        for share in SHARES
    }
    cells["Mean"] = np.mean(list(cells.values()), 0)
    rows = [
        [name, *(f"{accuracy:.1f} / {f1:.1f}" for accuracy, f1 in 100 * figures)]
        for name, figures in cells.items()
    ]
    header = ["Accuracy / macro F1", *(f"{rate:.0%} false alarms" for rate in FALSE_ALARMS)]
    publish("open intents", markdown(header, rows), options.write)


if __name__ == "__main__":
    main()
