"""Documents whose deciding passage lies past the length limit: truncated, and read in windows.

A document is an ag_news article and film reviews from sst2, which say nothing of its topic.
"""

import time
from pathlib import Path

import numpy as np
from corpora import read_corpus
from tables import arguments, markdown, publish

import natpn_head as natpn

MODEL, LIMIT = "sentence-transformers/all-MiniLM-L6-v2", 64
TRAIN, TEST = 1500, 500


def filler(sentences: list[str], words: int, random: np.random.Generator) -> str:
    chosen: list[str] = []
    while len(chosen) < words:
        chosen += sentences[random.integers(len(sentences))].split()
    return " ".join(chosen)


def accuracy(data: Path) -> str:
    random, reviews = np.random.default_rng(1), list(read_corpus(data, "sst2")["text"])
    articles = read_corpus(data, "ag_news").sample(TRAIN + TEST, random_state=1)
    labels = np.array(articles["label"])
    pairs = [
        (x, filler(reviews, random.integers(LIMIT, 2 * LIMIT), random)) for x in articles["text"]
    ]
    rows = []
    for place, long_texts in (("start", "truncate"), ("end", "truncate"), ("end", "chunk")):
        documents = [" ".join(pair if place == "start" else pair[::-1]) for pair in pairs]
        model = natpn.attach(MODEL, max_length=LIMIT, long_texts=long_texts)
        model.fit(documents[:TRAIN], labels[:TRAIN], progress=False)
        right = np.array(model.predict(documents[TRAIN:], progress=False).value) == labels[TRAIN:]
        rows.append([place, f'`"{long_texts}"`', f"{100 * right.mean():.1f}"])
    return markdown(["The article is at the", "`long_texts`", "Accuracy"], rows)


def seconds(data: Path) -> str:
    text, rows = " ".join(read_corpus(data, "ag_news")["text"]) * 3, []
    for long_texts, sizes in (("truncate", (2, 4000)), ("chunk", (10, 40, 160))):
        model = natpn.attach(MODEL, long_texts=long_texts)
        model.embed(text[:5000])
        for size in sizes:
            start = time.process_time()
            model.embed(text[: 1000 * size])
            rows.append([f'`"{long_texts}"`', f"{size:,} kB", f"{time.process_time() - start:.2f}"])
    return markdown(["`long_texts`", "One text of", "CPU seconds"], rows)


if __name__ == "__main__":
    parts = {"accuracy": accuracy, "seconds": seconds}
    given = arguments(__doc__, parts)
    for name in given.only:
        publish(f"long-{name}", parts[name](given.data), given.write)
