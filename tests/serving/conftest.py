"""Real servers on loopback, each in a thread, so that a test can hold their model."""

import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from samples import QUIET, blobs

import natpn_head as natpn
from natpn_head.desk.desk import Desk
from natpn_head.desk.log import Caps
from natpn_head.serving.options import Options
from natpn_head.serving.server import build_server, reserve
from natpn_head.serving.service import Service

PATIENCE = 120
CAPS = Caps(100_000, 2**30, 30)
# Made once, since that is slow. No test speaks TLS.
TRUST = ssl.create_default_context()


class Client(httpx.Client):
    def __init__(self, url):
        super().__init__(base_url=url, timeout=PATIENCE, trust_env=False, verify=TRUST)
        self.threads = ThreadPoolExecutor(16)

    def ask(self, inputs, **fields):
        return self.post("/predict", json={"inputs": inputs, **fields})

    def ask_later(self, inputs, **fields):
        return self.threads.submit(self.ask, inputs, **fields)

    def do(self, route, **fields):
        """Posts to a route of the review page, and gives the answer of one that worked."""
        reply = self.post(f"/review/{route}", json=fields)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def until(self, route, is_done):
        """Gets a route until its answer passes the test, and gives that answer."""
        deadline = time.monotonic() + PATIENCE
        while not is_done(found := self.get(route).json()):
            assert time.monotonic() < deadline, found
            time.sleep(0.05)
        return found

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        (found,) = [x.value for x in samples if (x.name, x.labels) == (f"natpn_{name}", labels)]
        return found

    def wait_for(self, name, value, **labels):
        deadline = time.monotonic() + PATIENCE
        while self.metric(name, **labels) != value:
            assert time.monotonic() < deadline
            time.sleep(0.01)


class Gate:
    """Holds the calls of one of a model's verbs until it is opened, and counts their inputs."""

    def __init__(self, verb):
        self.reached, self.opened, self.sizes = threading.Event(), threading.Event(), []
        self._verb = verb

    def __call__(self, inputs, **options):
        self.sizes.append(len(inputs))
        self.reached.set()
        assert self.opened.wait(PATIENCE)
        return self._verb(inputs, **options)


@pytest.fixture
def connect():
    with ExitStack() as stack:
        yield lambda url: stack.enter_context(Client(url))


@pytest.fixture
def serve(connect):
    with ExitStack() as stack:

        def start(model, **options):
            listener = stack.enter_context(reserve("127.0.0.1", 0))
            server = build_server(
                model if isinstance(model, Service) else Service(model, Options(**options))
            )
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            thread.start()
            stack.callback(thread.join, PATIENCE)
            stack.callback(setattr, server, "should_exit", True)
            return connect(url)

        yield start


@pytest.fixture
def hold(serve, monkeypatch):
    gates = []

    def place(model, verb):
        gates.append(Gate(getattr(model, verb)))
        monkeypatch.setattr(model, verb, gates[-1])
        return gates[-1]

    yield place
    for gate in gates:  # before the servers stop
        gate.opened.set()


@pytest.fixture(scope="session")
def head():
    fitted = natpn.NatPNHead().fit(*blobs(), **QUIET)
    return fitted.calibrate(*blobs(seed=1), **QUIET)


@pytest.fixture
def rows():
    return blobs(seed=2)[0].tolist()


@pytest.fixture
def review(serve, tmp_path):
    """Saves a model in tmp_path/head, and serves it under review in tmp_path/log."""

    def start(model=None, sample=0.0, caps=CAPS, **options):
        if model is not None:
            model.save_pretrained(tmp_path / "head")
        desk = Desk(tmp_path / "head", tmp_path / "log", natpn.load, caps, sample, 32)
        client = serve(Service(desk.live.model, Options(**options), desk.live.version.name, desk))
        client.desk = desk
        return client

    return start
