"""A backbone's graph: exported once, kept on disk, and checked against PyTorch before each use."""

import copy
import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from natpn_head.adapter import Adapter, Encoded
from natpn_head.backends.probes import LONG_TEXT, probes_for
from natpn_head.backends.sessions import OPSETS, Session, Tensors, agree, exported, sources_of
from natpn_head.basics.files import write_atomically
from natpn_head.basics.notices import warn
from natpn_head.data.rows import STATISTICS
from natpn_head.encoding.batches import similar_rows
from natpn_head.encoding.cache import identity_of
from natpn_head.encoding.unfreezing import in_eval_mode
from natpn_head.export.tracing import ExportError
from natpn_head.layouts import Layout

CHECKED_ROWS = 3
# How ONNX begins a model's `doc_string` of 64 bytes, so that a sealed file is still valid ONNX.
SEAL_START = b"\x32\x40"


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("NATPN_CACHE") or Path(home, "natpn-head")).expanduser()


def form_of(adapter: Adapter, batch: Tensors) -> tuple[object, ...]:
    """A batch's names, dtypes and fixed sizes. Batches of one form can share a graph."""
    form = []
    for name, tensor in batch.items():
        shape = list(tensor.shape)
        for dimension in (0, *adapter.free_dimensions(name, tensor)):
            shape[dimension] = -1
        form.append((name, tensor.dtype, *shape))
    return tuple(sorted(form))


@torch.no_grad()
def graph_of(adapter: Adapter, rows: list[Encoded], layout: Layout, int8: bool) -> bytes:
    """The graph that gives all tensors of the `Reading`, for batches of the form of these rows."""

    def read(batch: Tensors) -> Tensors:
        return layout.read(adapter, batch, statistics=True).tensors()

    def batched(some: list[Encoded]) -> Tensors:
        return adapter.place(adapter.collate(some))

    def like_the_rows(made_up: list[Any]) -> list[Encoded]:
        with suppress(Exception):  # a user's own preprocessing may refuse them in any way
            # In a copy, since an adapter may note in its plan what inputs it has met.
            stand_in = copy.copy(adapter)
            stand_in.plan = copy.deepcopy(adapter.plan)
            encoded = [
                Encoded({name: row.tensors[name] for name in rows[0].tensors})
                for row in (layout.encode(stand_in, made_up) if made_up else [])
            ]
            return [row for row in encoded if form_of(adapter, batched([row])) == form]
        return []

    form, made_up = form_of(adapter, batched(rows[:1])), probes_for(adapter)
    probes = like_the_rows(made_up)
    # A model may take another path for long texts, which a graph of short ones would lack.
    long = like_the_rows([LONG_TEXT] if made_up and isinstance(made_up[0], str) else [])
    # Traced on the longest that can share a batch, since a size of one would be taken as fixed.
    known = (probes or rows) * CHECKED_ROWS
    joinable = [known[index] for index in similar_rows(adapter, known, len(known))[-1]]
    example = batched([joinable[0], *joinable[1 - CHECKED_ROWS :]])
    alone = [[row] for row in (rows[-1], *long)]
    settings = (form, layout.name, _versions(adapter))
    path = cache_folder() / f"{identity_of(adapter, settings)[:32]}.onnx"
    with in_eval_mode(adapter.backbone):
        checks = [(batch, read(batch)) for batch in (example, *map(batched, alone))]
        graph = _cached(path)
        if graph is None or not _is_right(graph, checks):
            graphs = (exported(adapter, read, example, adapter.free_dimensions, n) for n in OPSETS)
            if (graph := next((x for x in graphs if _is_right(x, checks)), None)) is None:
                raise ExportError("fails in ONNX Runtime, or gives other latents there")
            with suppress(OSError):  # a read-only home costs only the time to export again
                write_atomically(path, graph + _seal(graph, path), durable=False)
    if not int8:
        return graph
    return _in_int8(adapter, graph, [batched([row]) for row in probes])


def _seal(graph: bytes, path: Path) -> bytes:
    """What ends a cached file: a checksum of the graph and of the file's name."""
    hasher = hashlib.sha256(path.name.encode())
    hasher.update(graph)
    return SEAL_START + hasher.hexdigest().encode()


def _cached(path: Path) -> bytes | None:
    """The graph in a cached file; None if the file is missing or damaged."""
    with suppress(OSError):
        graph, _, _ = (contents := path.read_bytes()).rpartition(SEAL_START)
        if contents[len(graph) :] == _seal(graph, path):
            return graph
    return None


def _in_int8(adapter: Adapter, graph: bytes, probes: list[Tensors]) -> bytes:
    from onnx import load_from_string

    from natpn_head.backends.int8_convolutions import quantize_convolutions
    from natpn_head.backends.int8_linear import quantize_linear

    model = load_from_string(graph)
    # The shift signal would take the rounding of the first layers for a fault of the camera.
    exact = sources_of(model.graph, STATISTICS.values() if adapter.shifts_matter() else ())
    # Fixed scales clip, and only made-up pictures are like enough to real inputs to set them.
    has_convolutions = adapter.takes_images() and quantize_convolutions(model, probes, exact)
    if not quantize_linear(model, probes, exact) and not has_convolutions:
        warn('No layer of this backbone gains from int8, so it runs as with backend="onnx".')
    return bytes(model.SerializeToString())


def _is_right(graph: bytes, checks: list[tuple[Tensors, Tensors]]) -> bool:
    """Whether the graph gives PyTorch's results. A cached one may be of the backbone's older code."""
    with suppress(Exception):  # the runtime's errors have no common base
        session = Session(graph)
        return all(agree(session(batch), truth) for batch, truth in checks)
    return False


def _versions(adapter: Adapter) -> list[object]:
    modules = {type(module).__module__ for module in adapter.backbone.modules()}
    packages = sorted({name.partition(".")[0] for name in modules} | {"natpn_head"})
    return [getattr(sys.modules.get(name), "__version__", None) for name in packages]
