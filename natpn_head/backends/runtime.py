"""The graphs that one model has opened, and the weights that they were made from."""

import copy
from typing import Any

import torch

from natpn_head.adapter import Adapter, Encoded
from natpn_head.backends.graphs import form_of, graph_of
from natpn_head.backends.harm import Harm
from natpn_head.backends.sessions import (
    Session,
    Tensors,
    agree,
    exported,
    without_outputs,
)
from natpn_head.basics.notices import require
from natpn_head.data.rows import STATISTICS, Outputs, Reading
from natpn_head.encoding.fingerprint import OTHER_WEIGHTS, Watch
from natpn_head.export.onnx import MAX_BYTES
from natpn_head.export.tracing import ExportError, exporting
from natpn_head.fitting.gathering.memory import Memory
from natpn_head.layouts import Layout
from natpn_head.state import FitState

BACKENDS = ("torch", "onnx", "onnx-int8")
# Each holds the weights once more.
MOST_GRAPHS = 8


class BackendError(ValueError):
    """A back end cannot run a model, or failed while it ran. The inputs are not at fault."""


def check_backend(name: Any) -> None:
    if name not in BACKENDS:
        raise ValueError(f"backend={name!r} is unknown; use one of {list(BACKENDS)}.")
    if name != "torch":
        require("onnxruntime", "onnx")


class Runtime:
    """Runs one model in ONNX Runtime. Its graphs hold a copy of the weights, which `follow` renews."""

    def __init__(self, name: str) -> None:
        self.name, self.is_int8 = name, name == "onnx-int8"
        self.watch: Watch | None = None
        self.harm = Harm()
        self._sessions: dict[object, Session] = {}
        self._failures: dict[object, str] = {}
        self._head: tuple[object, Session | None] = (None, None)

    def __reduce__(self) -> tuple[Any, ...]:
        """A session cannot be copied, so a copy opens its own."""
        return Runtime, (self.name,)

    def check(self, adapter: Adapter) -> None:
        """Raises where this back end cannot run such a backbone."""
        device, dtype = adapter.placement()
        if device.type != "cpu" or dtype != torch.float32:
            raise self.refusal(f"it is in {dtype} on {device}, not in float32 on the CPU")
        if sum(tensor.nbytes for tensor in adapter.parameters()) > MAX_BYTES:
            raise self.refusal("it is over 2 GB, which one ONNX graph cannot hold")
        if adapter.plan.get("chunks"):
            raise self.refusal('long_texts="chunk" reads a varying number of windows')

    def refusal(self, cause: object) -> BackendError:
        return BackendError(
            f'backend={self.name!r} cannot run this backbone: {cause}. Use backend="torch".'
        )

    def follow(self, adapter: Adapter, thorough: bool) -> None:
        """Drops the graphs if the backbone has other weights by now."""
        with exporting:
            if not self.watch or self.watch.has_changed(
                adapter.backbone, adapter.weights, thorough
            ):
                self.check(adapter)
                self._sessions, self._failures, self.harm = {}, {}, Harm()
                self.watch = Watch(adapter.weights())

    def read(
        self, adapter: Adapter, rows: list[Encoded], layout: Layout, statistics: bool
    ) -> Reading:
        """Runs the backbone's graph for this form of batch, which is exported on first use."""
        batch = {
            name: tensor.float() if tensor.is_floating_point() else tensor
            for name, tensor in adapter.collate(rows).items()
        }
        key = (form_of(adapter, batch), layout, statistics)
        if (session := self._sessions.get(key)) is None:
            with exporting:
                session = self._sessions.get(key) or self._open(adapter, rows, *key)
                self._sessions[key] = session
        found = self._run(session, batch)
        # Integers cannot hold NaN, so such a row would come out looking like any other.
        for tensor in filter(torch.is_floating_point, batch.values()):
            found["latent"][~tensor.reshape(len(tensor), -1).sum(1).isfinite()] = torch.nan
        return Reading.of(found)

    def score(self, state: FitState, reading: Reading) -> Outputs:
        """Computes `state.score` as one graph, which is faster. The state must not be stale."""
        unread = ["owners", "locations", *(STATISTICS.values() if state.shift is None else ())]
        inputs = {name: x for name, x in reading.tensors().items() if name not in unread}
        key = (state.network, state.shift, state.watches[0].last_spot_check, *inputs)
        if (head := self._head)[0] != key:
            with exporting:
                if self._head[0] != key:
                    self._head = (key, _head_session(state, Reading.of(inputs)))
                head = self._head
        return state.score(reading) if head[1] is None else Outputs.of(self._run(head[1], inputs))

    def _run(self, session: Session, inputs: Tensors) -> Tensors:
        """Runs a session, and tells inputs that it refuses from failures of its own."""
        try:
            return session(inputs)
        except Exception as error:  # the runtime's errors have no common base
            errors = require("onnxruntime.capi.onnxruntime_pybind11_state", "onnx")
            if isinstance(error, errors.InvalidArgument):  # such as a token beyond the vocabulary
                raise ValueError(f"The backbone cannot read these inputs: {error}") from error
            raise BackendError(
                f"ONNX Runtime failed: {str(error).strip().rstrip('.') or repr(error)}. If memory "
                'ran out, lower batch_size; otherwise use backend="torch".'
            ) from error

    def _open(
        self,
        adapter: Adapter,
        rows: list[Encoded],
        form: object,
        layout: Layout,
        statistics: bool,
    ) -> Session:
        """Exports a graph, or takes it from the cache, and opens a session on it."""
        if self.watch and self.watch.has_changed(adapter.backbone, adapter.weights, thorough=True):
            self.follow(adapter, thorough=False)
            raise RuntimeError(OTHER_WEIGHTS)
        if form in self._failures:
            raise self.refusal(self._failures[form])
        if len(self._sessions) >= MOST_GRAPHS:
            raise self.refusal("its inputs come in many sizes, and each needs a graph of its own")
        try:
            graph = graph_of(adapter, rows, layout, self.is_int8)
        except ExportError as error:
            self._failures[form] = f"it {error}"
            raise self.refusal(self._failures[form]) from error
        return Session(graph if statistics else without_outputs(graph, STATISTICS.values()))


def _head_session(state: FitState, reading: Reading) -> Session | None:
    """The head as a graph; None if only PyTorch can run it, as with a term from another package."""
    # A copy, since the exporter swaps the weights for placeholders while other threads may read.
    state = copy.deepcopy(state.replace(memory=Memory(None), watches=()))

    def score(inputs: Tensors) -> Tensors:
        return state.score(Reading.of(inputs)).tensors()

    example = reading.take([0, -1, 0]).tensors()
    try:
        session = Session(exported(state, score, example))
        return session if agree(session(example), score(example)) else None
    except Exception:  # neither the exporter's errors nor the runtime's have a common base
        return None
