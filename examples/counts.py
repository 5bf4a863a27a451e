"""Counts from text.    python counts.py [CSV with `text` and `label` columns, the label a count]"""

import csv
import sys
from pathlib import Path

import numpy as np

import natpn_head as natpn

if sys.argv[1:]:
    with Path(sys.argv[1]).open(encoding="utf-8-sig", newline="") as file:
        rows = [(row["text"], int(row["label"])) for row in csv.DictReader(file)]
else:  # made-up forum posts, and how many replies each got
    random = np.random.default_rng(0)
    means = {
        "Typo in the manual, page {}": 1,
        "Release {} is out": 8,
        "Why I quit after {} weeks": 60,
    }
    rows = [
        (title.format(number), random.negative_binomial(2, 2 / (2 + mean)))
        for number in range(2, 100)
        for title, mean in means.items()
    ]
texts, counts = zip(*rows, strict=True)

model = natpn.attach("sentence-transformers/all-MiniLM-L6-v2", task="count")
p = model.fit(texts[:-3], counts[:-3]).predict(texts[-3:])
print(f"The {model.family} family fits best.")
for text, mean, low, high in zip(texts[-3:], p.value, *p.interval(0.9), strict=True):
    print(f"{text}: {mean:.1f} expected, and with 90% from {low:.0f} to {high:.0f}")
