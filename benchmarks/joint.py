"""Joint training against a frozen backbone: MiniLM on Banking77 with 50 known intents."""

import numpy as np
from corpora import known_classes, read_corpus
from features import TEXT_MODELS
from tables import arguments, markdown, publish

import natpn_head as natpn
from natpn_head.evaluation.metrics import auroc


def main() -> None:
    options = arguments(__doc__)
    table = read_corpus(options.data, "banking77")
    is_known = table["label"].isin(known_classes(options.data, "banking77-50"))
    # A random split of the training file is exchangeable with the rest; the test file is not quite.
    pool = table[is_known & (table["split"] == "train")].sample(frac=1, random_state=0)
    aside, train = pool[:800], pool[800:]
    test, unknown = (table[rows & (table["split"] == "test")] for rows in (is_known, ~is_known))
    rows = []
    for name, train_backbone in (("Frozen", False), ("Joint", True)):
        model = natpn.attach(TEXT_MODELS["minilm"])
        model.fit(train["text"], train["label"], train_backbone=train_backbone)
        familiar, others, random = (model.predict(part["text"]) for part in (test, unknown, aside))
        figures = [
            np.mean(familiar.value == test["label"]),
            auroc(familiar.log_evidence, others.log_evidence),
            (random.familiarity <= 0.05).float().mean(),
            (familiar.familiarity <= 0.05).float().mean(),
        ]
        rows.append([name, *(f"{100 * float(figure):.1f}" for figure in figures)])
        print(rows[-1], flush=True)
    header = ["Backbone", "Accuracy", "AUROC", "False alarms, random split", "On the test file"]
    publish("joint", markdown(header, rows), options.write)


if __name__ == "__main__":
    main()
