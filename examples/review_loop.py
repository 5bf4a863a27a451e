"""A ticket router meets 27 intents that it was never taught, and learns them from 300 labels.

python examples/review_loop.py FOLDER

FOLDER holds Banking77's train.csv and test.csv, with the columns text and label.
"""

import copy
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import natpn_head as natpn

LABELS = 300

train, test = (pd.read_csv(Path(sys.argv[1]) / f"{name}.csv") for name in ("train", "test"))
train = train.sample(frac=1, random_state=0)
intents = train["label"].drop_duplicates().sort_values()
taught = intents.sample(round(len(intents) * 50 / 77), random_state=0)
past, traffic = train[: len(train) // 2], train[len(train) // 2 :][:3000]
past = past[past["label"].isin(taught)]

model = natpn.attach("sentence-transformers/all-MiniLM-L6-v2").fit(past["text"], past["label"])
print(model.drift(traffic["text"]))
print(model.discover(traffic["text"]))

random = np.random.default_rng(0)
choices = {
    "selected": model.select(traffic["text"], LABELS),
    "random": random.permutation(len(traffic))[:LABELS],
}
accuracies = {"no": np.mean(test["label"] == list(model.predict(test["text"]).value))}
for name, positions in choices.items():
    labelled = traffic.iloc[positions]  # the true labels stand in for a person
    updated = copy.deepcopy(model).update(labelled["text"], labelled["label"])
    accuracies[name] = np.mean(test["label"] == list(updated.predict(test["text"]).value))
for name, accuracy in accuracies.items():
    print(f"With {name} labels: {accuracy:.1%} right on all {len(intents)} intents")
