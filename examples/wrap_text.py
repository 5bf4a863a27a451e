"""Wraps a text classifier, without labels.    python wrap_text.py [CSV with a `text` column]"""

import csv
import itertools
import sys
from pathlib import Path

import natpn_head as natpn

if sys.argv[1:]:
    with Path(sys.argv[1]).open(encoding="utf-8-sig", newline="") as file:
        reviews = [row["text"] for row in csv.DictReader(file)]
else:  # made-up reviews
    parts = ["The film", "The acting", "This story", "The ending", "Every scene", "The script"]
    verdicts = ["wonderful", "moving", "a delight", "clever", "dull", "a mess", "tedious", "awful"]
    reviews = [
        " ".join(words) + "." for words in itertools.product(parts, ["is", "felt"], verdicts)
    ]

model = natpn.attach(
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english", keep_classifier=True
)
model.fit(reviews)

texts = ["The film is a bore.", "The acting was wonderful.", "Set the valve to 40 psi before use."]
print(*texts, model.predict(texts), sep="\n")
