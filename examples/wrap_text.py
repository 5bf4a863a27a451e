"""Wraps a text classifier, without labels.    python wrap_text.py [CSV with a `text` column]"""

import csv
import sys
from pathlib import Path

import natpn_head as natpn

if sys.argv[1:]:
    with Path(sys.argv[1]).open(encoding="utf-8-sig", newline="") as file:
        reviews = [row["text"] for row in csv.DictReader(file)]
else:  # made-up reviews
    written = """A wonderful film. Dull from start to finish. The acting is superb. Skip it.
    I nearly fell asleep. A clever, moving story. The plot makes no sense. Funny and warm.
    Two hours wasted. Great cast. The jokes fall flat. Beautifully shot. A tedious sequel.
    I loved every minute. Awful dialogue. The best thriller in years. Far too long. A real gem.
    A charming comedy. The ending is a mess. Wooden performances. The music is lovely.
    Predictable and slow. Worth seeing twice"""
    reviews = [f"{review.strip()}." for review in written.split(".")]

model = natpn.attach(
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english", keep_classifier=True
)
model.fit(reviews)

texts = ["The film is a bore.", "The acting was wonderful.", "Set the valve to 40 psi before use."]
print(*texts, model.predict(texts), sep="\n")
