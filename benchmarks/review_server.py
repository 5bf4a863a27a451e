"""The review loop on a running server, through its routes. Run nothing else beside `--only load`."""

import asyncio
import contextlib
import itertools
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import pandas as pd
import psutil
from corpora import read_corpus
from features import CACHE, MINILM, features
from serving import under_load
from tables import arguments, markdown, publish

import natpn_head as natpn
from natpn_head.desk.applying import Rates
from natpn_head.desk.desk import Desk
from natpn_head.desk.labelling import Labelling
from natpn_head.desk.log import Caps, Entry, Log
from natpn_head.saving.folder import copy_saved

QUIET, ME = {"progress": False}, {"labeller": "me"}
ACTIONS, ROUNDS, LOGGED, KILLS = 300, 3, 100_000, 20


@cache
def split(data: Path) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """The past rows, the traffic and the test rows of examples/review_loop.py."""
    table = read_corpus(data, "banking77")
    train = table[table["split"] == "train"].sample(frac=1, random_state=0)
    taught = train["label"].drop_duplicates().sort_values().sample(50, random_state=0)
    past, traffic = train[: len(train) // 2], train[len(train) // 2 :][:3000]
    return past[past["label"].isin(taught)], traffic, table[table["split"] == "test"]


def text_head(data: Path, folder: Path) -> Path:
    if not (cached := CACHE / "review-head").exists():
        past = split(data)[0]
        natpn.attach(MINILM).fit(past["text"], past["label"], **QUIET).save_pretrained(cached)
    copy_saved(cached, folder / "head")
    return folder / "head"


@contextlib.contextmanager
def server(head: Path, *flags: Any) -> Iterator[tuple[httpx.Client, subprocess.Popen]]:
    command = [sys.executable, "-c", "from natpn_head.cli import main; main()", "serve", head]
    command += ["--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(line for line in process.stderr if line.startswith("Serving")).split()[
                -1
            ]
            threading.Thread(target=process.stderr.read, daemon=True).start()
            with httpx.Client(base_url=address, timeout=600, trust_env=False) as client:
                client.get("/health").raise_for_status()
                yield client, process
        finally:
            process.kill()


def post(client: httpx.Client, route: str, **body: Any) -> Any:
    return client.post(route, json=body).raise_for_status().json()


def answers(client: httpx.Client, texts: Any) -> list[dict]:
    parts = (list(texts[start : start + 500]) for start in range(0, len(texts), 500))
    return [record for part in parts for record in post(client, "/predict", inputs=part)]


def when_ranked(client: httpx.Client, route: str) -> Any:
    while (found := client.get(f"/review/{route}").json()).get(
        "is_ranking", found.get("is_working")
    ):
        time.sleep(0.3)
    return found


def loop(data: Path, folder: Path) -> list[list[str]]:
    """Naming a group is one action, and so is each member that is unticked, and each single label."""
    _, traffic, test = split(data)
    truth, spent = dict(zip(traffic["text"], traffic["label"], strict=True)), Counter()
    with server(text_head(data, folder), "--review", folder / "log") as (client, _):
        for turn in range(1, ROUNDS + 1):
            answers(client, traffic["text"])
            for topic in when_ranked(client, "topics")["topics"]:
                labels = {member["id"]: truth[member["text"]] for member in topic["members"]}
                label, count = Counter(labels.values()).most_common(1)[0]
                cost = 1 + len(labels) - count
                # A person leaves a group alone if unticking would take longer than labelling.
                if 2 * cost <= count and spent.total() + cost <= turn * ACTIONS / ROUNDS:
                    ids = [name for name in labels if labels[name] == label]
                    post(client, "/review/mark", ids=ids, label=label, new=True, **ME)
                    spent["groups"] += cost
            while spent.total() < turn * ACTIONS / ROUNDS:
                if (card := post(client, "/review/next", source="hard", **ME)) is None:
                    break
                post(
                    client,
                    "/review/mark",
                    ids=[card["id"]],
                    label=truth[card["text"]],
                    new=True,
                    **ME,
                )
                spent["single"] += 1
                when_ranked(client, "state")
            post(client, "/review/accept", proposal=post(client, "/review/apply")["proposal"])
        right = np.mean([x["value"] for x in answers(client, test["text"])] == test["label"])
    what = (
        f"Accuracy on 77 intents after {spent.total()} actions, {spent['groups']} of them on groups"
    )
    return [[what, f"{right:.1%}"]]


def guarantees(data: Path, folder: Path) -> list[list[str]]:
    """On MiniLM's latents of 20 intents and 5 new ones. Each draw has other traffic, and its own Apply."""
    table, x = read_corpus(data, "banking77"), features(data, "minilm", "banking77")
    intents = sorted(set(table["label"]))[::3][:25]
    rows = table[table["label"].isin(intents)].sample(frac=1, random_state=0)
    past, pool, found = rows[:300][rows["label"][:300].isin(intents[:20])], rows[300:], []
    first = natpn.NatPNHead().fit(x[past.index], list(past["label"]), **QUIET)
    for draw in range(50):
        first.save_pretrained(head := folder / f"head {draw}")
        desk = Desk(head, folder / f"log {draw}", natpn.load, Caps(LOGGED, 2**30, 30), 0.3, 512)
        traffic, labelling = pool.sample(1500, replace=True, random_state=draw), Labelling(desk, {})
        items = list(x[traffic.index])
        ids = desk.intake.take(
            items, [None] * len(items), first.predict(items, **QUIET).to_records()
        )
        truth = dict(zip(ids, traffic["label"], strict=True))
        desk.flush()
        hard = desk.log.open_entries(100)
        for entry in itertools.chain(hard, (desk.log.draw([]) for _ in range(300))):
            labelling.mark("me", [entry.id], "label", truth[entry.id], True)
        model = desk.propose(Rates(0.05, 0.03)).candidate.model
        desk.close()
        known = pool[pool["label"].isin(model.classes)]
        p = model.predict(x[known.index], batch_size=512, **QUIET)
        wrong = (p.value != known["label"].to_numpy())[p.decision == "accept"]
        has_bound = model.guarantees["max_error"] is not None
        found.append(
            [(p.decision == "unfamiliar").mean(), has_bound, has_bound and wrong.mean() > 0.03]
        )
    alarms, bounded, broken = np.mean(found, 0)
    return [
        [
            "After Apply with 300 labels of the sample, 50 draws: false alarms, at 5%",
            f"{alarms:.1%}",
        ],
        [
            "Draws that could prove `max_error=0.03`; and that broke it, of 10% allowed",
            f"{bounded:.0%}; {broken:.0%}",
        ],
    ]


def load(data: Path, folder: Path) -> list[list[str]]:
    """With a full log: the wait for the next input, what logging costs, and swaps under 32 clients."""
    head, (_, traffic, test), now = text_head(data, folder), split(data), time.time()
    texts = zip(range(LOGGED), itertools.cycle(traffic["text"]), strict=False)
    lots = (lot if (lot := random.random()) < 0.05 else None for _ in itertools.count())
    Log(folder / "log").add(
        (Entry(str(i), f"{x} {i}", None, now, True, next(lots)) for i, x in texts), Counter()
    )
    texts, waits, rates = list(test["text"]), [], {"plain": [], "logged": []}

    def loaded(client: httpx.Client, process: subprocess.Popen, seconds: int) -> Any:
        return asyncio.run(
            under_load(client.base_url.port, psutil.Process(process.pid), texts, seconds)
        )

    with server(head, "--review", folder / "log") as logged, server(head) as plain:
        client = logged[0]
        for _ in range(60):  # the first of them while the shortlist is being made
            start = time.perf_counter()
            client.get("/review/state")
            card = post(client, "/review/next", **ME)
            post(client, "/review/mark", ids=[card["id"]], label=card["likely"][0], **ME)
            waits.append(time.perf_counter() - start)
            if len(waits) == 20:
                when_ranked(client, "state")
        when_ranked(client, "state")
        for _, (name, own) in itertools.product(
            range(5), {"plain": plain, "logged": logged}.items()
        ):
            found = loaded(*own, 4)
            rates[name].append(len(found.answers) / found.seconds)
        post(client, "/review/apply")
        swaps = threading.Thread(
            target=lambda: [post(client, f"/review/{x}") for x in ("accept", "rollback")]
        )
        swaps.start()
        found = loaded(*logged, 14)
        swaps.join()
    records = [(place, json.loads(reply)[0]) for place, reply, _ in found.answers]
    strangers, versions = 0, {record["version"] for _, record in records}
    for version in versions:
        own = [(place, record) for place, record in records if record["version"] == version]
        p = natpn.load(folder / "log" / "versions" / version).predict(
            [texts[x] for x, _ in own], **QUIET
        )
        strangers += int(
            (abs(p.log_evidence.numpy() - [x["log_evidence"] for _, x in own]) > 0.01).sum()
        )
    cost = 1 - np.median(rates["logged"]) / np.median(rates["plain"])
    return [
        [
            f"With {LOGGED:,} inputs logged: from a label to the next input, median and longest",
            f"{np.median(waits):.2f} s, {max(waits):.2f} s",
        ],
        ["Throughput of `/predict` that logging costs, with 32 clients", f"{cost:.1%}"],
        [
            f"Requests lost while {len(versions)} versions took turns",
            f"{found.sent - len(records)} of {found.sent:,}",
        ],
        ["Answers that differ from those of the version that they name", str(strangers)],
    ]


def kills(data: Path, folder: Path) -> list[list[str]]:
    """A head on latents, so that Apply is quick and many kills fall inside one."""
    x, (past, traffic, _) = features(data, "minilm", "banking77"), split(data)
    natpn.NatPNHead().fit(x[past.index[:200]], list(past["label"][:200]), **QUIET).save_pretrained(
        folder / "head"
    )
    acknowledged, during = {}, Counter()
    for _ in range(KILLS):
        with server(folder / "head", "--review", folder / "log") as (client, process):
            threading.Timer(random.uniform(0, 2.5), process.kill).start()
            with contextlib.suppress(httpx.TransportError):
                while True:
                    rows, step = traffic.sample(30), "labelling"
                    for record, label in zip(
                        answers(client, x[rows.index].tolist()), rows["label"], strict=True
                    ):
                        post(client, "/feedback", id=record["id"], label=label, new=True)
                        acknowledged[record["id"]] = label
                    step = "Apply"
                    post(
                        client, "/review/accept", proposal=post(client, "/review/apply")["proposal"]
                    )
            during[step] += 1
    with server(folder / "head", "--review", folder / "log"):
        kept = Log(folder / "log").entries(acknowledged)
    lost = sum(
        name not in kept or kept[name].label != label for name, label in acknowledged.items()
    )
    what = f"Labels lost in {KILLS} kills, {during['Apply']} of them during Apply; it started again each time"
    return [[what, f"{lost} of {len(acknowledged):,}"]]


PARTS = {part.__name__: part for part in (loop, guarantees, load, kills)}

if __name__ == "__main__":
    options = arguments(__doc__, PARTS)
    for part in options.only:
        with tempfile.TemporaryDirectory() as name:
            lines = PARTS[part](options.data, Path(name))
        publish(f"server {part}", markdown(["What", "Figure"], lines), options.write)
