"""What Prometheus scrapes."""

import collections
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from natpn_head.calibration import DECISIONS
from natpn_head.serving.answers import Answer
from natpn_head.serving.openapi import REFUSALS
from natpn_head.serving.recent import RecentTraffic

# nginx's status for a request whose client hung up.
CLIENT_LEFT = 499
SECONDS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
DRIFT = {
    "drifted": "1 if recent inputs have moved from the calibration rows.",
    "p_value": "The p-value of the latest test for drift.",
    "unfamiliar_share": "The estimated share of recent inputs that are of no known kind.",
    "accuracy": "The estimated accuracy on recent inputs.",
}


class Metrics:
    def __init__(self, waiting: Callable[[], float], recent: RecentTraffic) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        own: dict[str, Any] = {"namespace": "natpn", "registry": self.registry}
        self._requests = Counter("requests", "Requests to /predict.", ["status"], **own)
        self._seconds = Histogram(
            "request_seconds", "From a request's arrival to its answer.", buckets=SECONDS, **own
        )
        self._decisions = Counter("decisions", "Per input, token or pixel.", ["decision"], **own)
        self._truncated = Counter("truncated", "Inputs longer than the model takes.", **own)
        self.batches = Histogram(
            "batch_inputs", "Inputs answered together.", buckets=[2**i for i in range(11)], **own
        )
        Gauge("waiting_inputs", "Inputs in the queue.", **own).set_function(waiting)
        for name, meaning in DRIFT.items():
            Gauge(f"drift_{name}", meaning, **own).set_function(partial(_drift, recent, name))
        for decision in DECISIONS:  # a rate needs the zero before the first count
            self._decisions.labels(decision)
        for status in (200, CLIENT_LEFT, *REFUSALS):
            self._requests.labels(status)

    def count_refusal(self, status: int) -> None:
        self._requests.labels(status).inc()

    def count_answer(self, answer: Answer, seconds: float) -> None:
        self._requests.labels(200).inc()
        self._seconds.observe(seconds)
        self._truncated.inc(len(answer.truncated))
        decisions = _flat([record["decision"] for record in answer.records])
        for decision, count in collections.Counter(decisions).items():
            self._decisions.labels(decision).inc(count)


def _drift(recent: RecentTraffic, name: str) -> float:
    """One figure of the latest test for drift, or NaN where it is not known."""
    if recent.latest is None or isinstance(recent.latest.found, Exception):
        return math.nan
    value = recent.latest.found.to_records()[0][name]
    return math.nan if value is None else float(value)


def _flat(nested: list[Any]) -> Iterator[str]:
    for item in nested:
        yield from _flat(item) if isinstance(item, list) else (item,)
