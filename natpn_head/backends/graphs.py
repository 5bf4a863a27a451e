"""A backbone's graph: exported once, kept on disk, and checked against PyTorch before each use."""

import copy
import hashlib
import sys
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from natpn_head.adapter import Adapter, Encoded
from natpn_head.backends.probes import LONG_TEXT, probes_for
from natpn_head.backends.sessions import (
    OPSETS,
    Session,
    Tensors,
    agree,
    program_of,
    sources_of,
    without_outputs,
)
from natpn_head.backends.store import name_of, store, stored, stored_or_made
from natpn_head.basics.notices import warn
from natpn_head.data.rows import STATISTICS
from natpn_head.encoding.batches import key_of, similar_rows
from natpn_head.encoding.cache import identity_of
from natpn_head.encoding.unfreezing import in_eval_mode
from natpn_head.export.tracing import ExportError
from natpn_head.layouts import Layout

CHECKED_ROWS = 3


class Variant(NamedTuple):
    """Which graphs are wanted: for what form of batch, and cut at which of `Reading.layers`."""

    form: tuple[object, ...]
    layout: Layout
    statistics: bool
    cuts: tuple[int, ...] = ()


def form_of(adapter: Adapter, batch: Tensors) -> tuple[object, ...]:
    """A batch's names, dtypes and fixed sizes. Batches of one form can share a graph."""
    form = []
    for name, tensor in batch.items():
        shape = list(tensor.shape)
        for dimension in (0, *adapter.free_dimensions(name, tensor)):
            shape[dimension] = -1
        form.append((name, tensor.dtype, *shape))
    return tuple(sorted(form))


def graphs_of(adapter: Adapter, rows: list[Encoded], variant: Variant, int8: bool) -> list[bytes]:
    """The variant's graph, or with cuts its stages, for batches like these rows."""
    graph, probes = _checked_graph(adapter, rows, variant.layout)
    if variant.statistics and not variant.cuts and not int8:
        return [graph]
    origin = hashlib.sha256(graph).hexdigest(), int8 and list(map(key_of, probes))

    def rounded() -> bytes:
        if not int8:
            return graph
        return stored_or_made(name_of(origin), 1, lambda: [_in_int8(adapter, graph, probes)])[0]

    def rewritten() -> list[bytes]:
        own = rounded() if variant.statistics else without_outputs(rounded(), STATISTICS.values())
        if not variant.cuts:
            return [own]
        from natpn_head.backends.stages import stages_of

        return stages_of(own, variant.cuts)

    if variant.statistics and not variant.cuts:
        graphs = [rounded()]
    else:
        name = name_of(origin, variant.statistics, variant.cuts)
        graphs = stored_or_made(name, len(variant.cuts) + 1, rewritten)
    if int8 and not any(b"QuantizeLinear" in own for own in graphs):
        warn('No layer of this backbone gains from int8, so it runs as with backend="onnx".')
    return graphs


@torch.no_grad()
def _checked_graph(
    adapter: Adapter, rows: list[Encoded], layout: Layout
) -> tuple[bytes, list[Tensors]]:
    """The graph that gives all tensors of the `Reading`, and made-up batches that it takes."""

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
    name = identity_of(adapter, settings)[:32]
    with in_eval_mode(adapter.backbone):
        checks = [(batch, read(batch)) for batch in (example, *map(batched, alone))]
        graph = stored(name)
        if graph is None or not _is_right(graph, checks):
            programs = (
                program_of(adapter, read, example, adapter.free_dimensions, n) for n in OPSETS
            )
            graphs = map(_streamlined, programs)
            if (graph := next((x for x in graphs if _is_right(x, checks)), None)) is None:
                raise ExportError("fails in ONNX Runtime, or gives other latents there")
            store(name, graph)
    return graph, [batched([row]) for row in probes]


def _streamlined(program: Any) -> bytes:
    from natpn_head.backends.attention import fold_heads_into_attention

    fold_heads_into_attention(model := program.model_proto)
    return bytes(model.SerializeToString())


def _in_int8(adapter: Adapter, graph: bytes, probes: list[Tensors]) -> bytes:
    from onnx import load_from_string

    from natpn_head.backends.int8_convolutions import quantize_convolutions
    from natpn_head.backends.int8_linear import quantize_linear

    model = load_from_string(graph)
    # The shift signal would take the rounding of the first layers for a fault of the camera.
    exact = sources_of(model.graph, STATISTICS.values() if adapter.shifts_matter() else ())
    # Fixed scales clip, and only made-up pictures are like enough to real inputs to set them.
    if adapter.takes_images():
        quantize_convolutions(model, probes, exact)
    quantize_linear(model, probes, exact)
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
