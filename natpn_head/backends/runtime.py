"""The graphs that one model has opened, and the weights that they were made from."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from natpn_head.adapter import Adapter, Encoded
from natpn_head.backends.graphs import Variant, form_of, graphs_of
from natpn_head.backends.harm import Harm
from natpn_head.backends.heads import head_session
from natpn_head.backends.sessions import POOLED, Session, Tensors
from natpn_head.basics.choices import BACKENDS, check_choice
from natpn_head.basics.notices import require
from natpn_head.data.rows import STATISTICS, Reading
from natpn_head.encoding.batches import Pass
from natpn_head.encoding.encoder import PartStep
from natpn_head.encoding.fingerprint import OTHER_WEIGHTS, Watch
from natpn_head.encoding.gates import Gated, Gates
from natpn_head.export.onnx import MAX_BYTES
from natpn_head.export.tracing import ExportError, exporting

# Each holds the weights once more.
MOST_GRAPHS = 8


class BackendError(ValueError):
    """A back end cannot run a model, or failed while it ran. The inputs are not at fault."""


def check_backend(name: Any) -> None:
    check_choice("backend", name, BACKENDS)
    if name != "torch":
        require("onnxruntime", "onnx")


class Runtime:
    """Runs one model in ONNX Runtime. Its graphs hold a copy of the weights, which `follow` renews."""

    def __init__(self, name: str) -> None:
        self.name, self.is_int8 = name, name == "onnx-int8"
        self.watch: Watch | None = None
        self.harm = Harm()
        self._sessions: dict[Variant, list[Session]] = {}
        self._failures: dict[object, str] = {}
        self._heads: WeakKeyDictionary[nn.Module, tuple[object, Session | None]] = (
            WeakKeyDictionary()
        )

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

    def read(self, adapter: Adapter, rows: list[Encoded], run: Pass) -> Reading:
        """Runs the backbone's graph for this form of batch, which is exported on first use."""
        batch, (session,) = self._prepared(adapter, rows, run, ())
        found = self._run(session, batch)
        _mark_unreadable(found["latent"], batch)
        return Reading.of(found)

    def read_gated(self, adapter: Adapter, rows: list[Encoded], run: Pass, gates: Gates) -> Gated:
        """Runs the backbone's stages, each on the rows that the gates before it let through."""
        batch, (*stages, last) = self._prepared(adapter, rows, run, tuple(gates))
        statistics: Tensors = {}
        carried: Tensors = {}
        for stage, gate in zip(stages, gates.values(), strict=True):
            found = self._run(stage, batch | carried)
            statistics |= {name: found.pop(name) for name in STATISTICS.values() if name in found}
            _mark_unreadable(pooled := found.pop(POOLED), batch)
            carried |= found
            if not any(goes_on := gate(pooled)):
                return Gated(statistics, None)
            if not all(goes_on):
                # In NumPy, since PyTorch's threads would then spin, and take the runtime's cores.
                batch, carried = (
                    {name: torch.from_numpy(x.numpy()[goes_on]) for name, x in own.items()}
                    for own in (batch, carried)
                )
        found = self._run(last, batch | carried)
        _mark_unreadable(found["latent"], batch)
        return Gated(statistics, Reading.of(found))

    def compute(
        self, part: nn.Module, function: PartStep, version: object, given: Tensors
    ) -> Tensors:
        """Computes a function of a head as one graph, which is faster."""
        key = (version, *given)
        if (known := self._heads.get(part)) is None or known[0] != key:
            with exporting:
                if (known := self._heads.get(part)) is None or known[0] != key:
                    known = self._heads[part] = (key, head_session(part, function, given))
        return function(part, given) if known[1] is None else self._run(known[1], given)

    def _prepared(
        self, adapter: Adapter, rows: list[Encoded], run: Pass, cuts: tuple[int, ...]
    ) -> tuple[Tensors, list[Session]]:
        """The rows as a batch, and the sessions for its form."""
        batch = {
            name: tensor.float() if tensor.is_floating_point() else tensor
            for name, tensor in adapter.collate(rows).items()
        }
        variant = Variant(form_of(adapter, batch), run.layout, run.statistics, cuts)
        if (sessions := self._sessions.get(variant)) is None:
            with exporting:
                sessions = self._sessions.get(variant) or self._open(adapter, rows, variant)
                self._sessions[variant] = sessions
        return batch, sessions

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

    def _open(self, adapter: Adapter, rows: list[Encoded], variant: Variant) -> list[Session]:
        """Exports the variant's graphs, or takes them from the cache, and opens sessions on them."""
        if self.watch and self.watch.has_changed(adapter.backbone, adapter.weights, thorough=True):
            self.follow(adapter, thorough=False)
            raise RuntimeError(OTHER_WEIGHTS)
        if variant.form in self._failures:
            raise self.refusal(self._failures[variant.form])
        if len(self._sessions) >= MOST_GRAPHS:
            raise self.refusal("its inputs come in many sizes, and each needs a graph of its own")
        try:
            return list(map(Session, graphs_of(adapter, rows, variant, self.is_int8)))
        except ExportError as error:
            self._failures[variant.form] = f"it {error}"
            raise self.refusal(self._failures[variant.form]) from error


def _mark_unreadable(features: Tensor, batch: Tensors) -> None:
    """Gives NaN features to the rows that have any, which in integers would look like all others."""
    for tensor in filter(torch.is_floating_point, batch.values()):
        features[~tensor.reshape(len(tensor), -1).sum(1).isfinite()] = torch.nan
