"""`natpn serve` under 32 clients that send single texts, against offline `predict` in the same run.

The clients share the machine with the server, so they are bare sockets. speed.py runs this.
"""

import asyncio
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from corpora import traffic_of
from features import MINILM
from tables import markdown

import natpn_head as natpn

# A server tests for drift once a minute, so a minute has that test's true share.
CLIENTS, SECONDS, SCRAPE_SECONDS, PATIENCE = 32, 60, 15, 120
COMPARED = ("confidence", "familiarity")


@dataclass
class Load:
    """Per answer, the text's place, the reply and its latency. `memory` has a sample a second."""

    sent: int = 0
    seconds: float = 0
    answers: list[tuple[int, bytes, float]] = field(default_factory=list)
    memory: list[int] = field(default_factory=list)


async def exchange(line: Any, route: str, body: bytes = b"") -> tuple[int, bytes]:
    reader, writer = line
    headers = f"Host: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    writer.write(f"{route} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body)
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    size = int(head.partition(b"content-length:")[2].split()[0])
    return int(head.split()[1]), await reader.readexactly(size)


async def under_load(port: int, server: psutil.Process, texts: list[str], seconds: int) -> Load:
    bodies = itertools.cycle(enumerate(json.dumps({"inputs": [x]}).encode() for x in texts))
    load, start = Load(), time.perf_counter()

    async def client() -> None:
        line = await asyncio.open_connection("127.0.0.1", port)
        while (asked := time.perf_counter()) < start + seconds:
            place, body = next(bodies)
            load.sent += 1
            try:
                async with asyncio.timeout(PATIENCE):
                    status, reply = await exchange(line, "POST /predict", body)
            except (OSError, EOFError):  # it counts as lost
                break
            if status == 200:
                load.answers.append((place, reply, time.perf_counter() - asked))
        load.seconds = time.perf_counter() - start
        line[1].close()

    async def watch() -> None:
        """Scrapes as Prometheus would, so that the cost of the test for drift counts."""
        line = await asyncio.open_connection("127.0.0.1", port)
        for second in range(1, seconds + 1):
            await asyncio.sleep(start + second - time.perf_counter())
            load.memory.append(server.memory_info().rss)
            if second % SCRAPE_SECONDS == 0:
                await exchange(line, "GET /metrics")
        line[1].close()

    await asyncio.gather(watch(), *(client() for _ in range(CLIENTS)))
    return load


def served(head: str, backend: str, texts: list[str], seconds: int) -> Load:
    command = [sys.executable, "-c", "from natpn_head.cli import main; main()", "serve", head]
    command += ["--port", "0", "--backend", backend]
    environment = {name: x for name, x in os.environ.items() if name != "NATPN_SERVE_TOKEN"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            for line in server.stderr:
                if line.startswith("Serving on"):
                    port, process = int(line.rpartition(":")[2]), psutil.Process(server.pid)
                    return asyncio.run(under_load(port, process, texts, seconds))
                print(line, end="", file=sys.stderr)
            raise RuntimeError("The server did not start.")
        finally:
            server.terminate()
            print(server.stderr.read(), end="", file=sys.stderr)


def offline(model: Any, texts: list[str]) -> tuple[list[dict[str, Any]], float]:
    """The records, and the texts a second, in calls of as many texts as there are clients."""
    start = time.perf_counter()
    calls = (texts[first : first + CLIENTS] for first in range(0, len(texts), CLIENTS))
    records = [x for own in calls for x in model.predict(own, progress=False).to_records()]
    return records, len(texts) / (time.perf_counter() - start)


def measure(data: Path, backend: str, early_exit: bool, seconds: int) -> list[list[str]]:
    given = traffic_of(data, "banking77", 4000, 2000)
    texts = given["traffic"]
    with tempfile.TemporaryDirectory() as head:
        fitted = natpn.attach(MINILM, backend=backend, early_exit=early_exit)
        fitted.fit(*given["training"], progress=False).save_pretrained(head)
        model = natpn.load(head)
        offline(model, texts[:64])
        expected, before = offline(model, texts)
        load = served(head, backend, texts, seconds)
        rate, offline_rate = (
            len(load.answers) / load.seconds,
            (before + offline(model, texts)[1]) / 2,
        )
    pairs = [(json.loads(reply)[0], expected[place]) for place, reply, _ in load.answers]
    differing = sum(any(a[name] != b[name] for name in ("value", "decision")) for a, b in pairs)
    gap = max(abs(a[name] - b[name]) for a, b in pairs for name in COMPARED)
    median, tail = np.percentile([1000 * latency for *_, latency in load.answers], [50, 99])
    memory = [load.memory[(len(load.memory) - 1) * part // 4] / 2**20 for part in (1, 2, 3, 4)]
    return [
        ["", backend + ", early exit" * early_exit],
        ["`predict` in calls of 32, texts a second", f"{offline_rate:.0f}"],
        ["Served, texts a second", f"{rate:.0f} ({rate / offline_rate:.0%})"],
        ["Latency, median and 99th percentile", f"{median:.0f} ms, {tail:.0f} ms"],
        ["Requests lost or refused", f"{load.sent - len(pairs):,} of {load.sent:,}"],
        ["Answers with another value or decision", f"{differing:,}"],
        ["Largest difference in confidence or familiarity", f"{gap:.1g}"],
        [f"Memory after each quarter of {seconds} s", ", ".join(f"{x:.0f} MB" for x in memory)],
    ]


def under_clients(data: Path) -> str:
    heads = [("torch", False), ("onnx-int8", False), ("onnx-int8", True)]
    each = [measure(data, *head, SECONDS) for head in heads]
    lines = [[line[0][0], *(figure for _, figure in line)] for line in zip(*each, strict=True)]
    return markdown(lines[0], lines[1:])
