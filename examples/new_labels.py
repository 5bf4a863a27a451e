"""Teaches a saved head a new class.    python new_labels.py [CSV with `text` and `label` columns]"""

import csv
import sys
import tempfile
from pathlib import Path

import natpn_head as natpn

if sys.argv[1:]:
    with Path(sys.argv[1]).open(encoding="utf-8-sig", newline="") as file:
        rows = [(row["text"], row["label"]) for row in csv.DictReader(file)]
else:  # made-up requests
    requests = {
        "balance": ["see my balance", "check how much money I have", "know what is in my account"],
        "card": ["block my card", "replace a lost card", "freeze my stolen card"],
        "travel": ["book a flight", "find a plane ticket to Rome", "fly to Lima next week"],
    }
    frames = [
        "I want to {}",
        "Can I {}?",
        "Help me {}",
        "How do I {}?",
        "I need to {} today",
        "{}, please",
    ]
    rows = [
        (frame.format(wish), label)
        for label, wishes in requests.items()
        for wish in wishes
        for frame in frames
    ]
query, newest = rows.pop()
old, new = ([row for row in rows if (row[1] == newest) == is_new] for is_new in (False, True))

with tempfile.TemporaryDirectory() as folder:
    model = natpn.attach("sentence-transformers/all-MiniLM-L6-v2")
    model.fit(*zip(*old, strict=True)).save_pretrained(folder)
    print(f"{query!r} before the head knows {newest!r}:", model.predict(query), sep="\n")

    model = natpn.load(folder)
    model.update(*zip(*new, strict=True)).save_pretrained(folder)
    print("And after:", model.predict(query), sep="\n")
