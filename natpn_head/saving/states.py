"""A fitted state to its entries in the manifest and its files, and back."""

from collections import defaultdict
from dataclasses import asdict

import torch
from torch import Tensor

from natpn_head.data.rows import ClassNames, Parts, Patches, StrayNames, Strays, Table, Unlabelled
from natpn_head.density.moments import Moments
from natpn_head.fitting.gathering.memory import Memory, no_keys
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.fitting.recipes import RECIPES
from natpn_head.layouts import LAYOUTS, Layout
from natpn_head.saving import schema
from natpn_head.saving.folder import Reader, Writer
from natpn_head.saving.migrations import migrated_table
from natpn_head.state import FitState

RECORDS = ("network", "shift", "calibration", "sketching", "cascade")
# The bundles of tensors that a sample may have beside its table.
OPTIONAL = {
    "spill": Moments,
    "strays": Strays,
    "patches": Patches,
    "stray_names": StrayNames,
    "parts": Parts,
    "names": ClassNames,
    "unlabelled": Unlabelled,
}


def describe_head(state: FitState, writer: Writer) -> tuple[schema.State, str]:
    """Stages a state's tensors, and gives its entry in the manifest with the name of their file."""
    records, file = writer.add_records("head", **{name: getattr(state, name) for name in RECORDS})
    labels = schema.Labels(**asdict(state.labels))
    return schema.State(labels, state.layout.name, state.columns, *records), file


def describe_memory(memory: Memory, writer: Writer) -> schema.Memory:
    """Stages the remembered rows, and gives their entry in the manifest."""
    if (sample := memory.kept) is None:
        return schema.Memory(memory.file)
    tensors: dict[str, Tensor] = {}
    for prefix in ("table", *OPTIONAL):
        if (part := getattr(sample, prefix)) is not None:
            tensors |= {f"{prefix}.{name}": x for name, x in vars(part).items() if x is not None}
    file = writer.add_tensors("memory", tensors | {"seen": sample.seen, "trained": memory.trained})
    return schema.Memory(file, sample.classes, sample.unit, "trained", sample.next_id)


def restore_state(saved: schema.Head, reader: Reader) -> FitState:
    """Builds the state that a manifest describes. Raises if it contradicts the tensors."""
    tensors = reader.tensors(saved.weights)
    parts = {name: schema.from_record(getattr(saved.head, name), tensors) for name in RECORDS}
    parts["network"].evidence.requires_grad_(RECIPES[saved.config["recipe"]].trains_density)
    labels = {name: getattr(saved.head.labels, name) for name in schema.Labels.__struct_fields__}
    if (layout := LAYOUTS.get(saved.head.layout)) is None:
        raise ValueError(
            f"{reader.path} has the layout {saved.head.layout!r}. Import the package that adds it."
        )
    state = FitState(
        labels=parts["network"].family.labels(**labels),
        layout=layout,
        memory=_restore_memory(saved.memory, reader, layout),
        columns=saved.head.columns,
        is_tuned=isinstance(saved, schema.Model) and saved.backbone.tuned,
        was_saved_stale=saved.stale,
        **parts,
    )
    if contradiction := _contradiction(state, saved):
        raise ValueError(
            f"{reader.path} does not match the saved tensors in its {contradiction}. If it was "
            "edited, undo that; else copy the folder again."
        )
    return state


def _restore_memory(saved: schema.Memory, reader: Reader, layout: Layout) -> Memory:
    if saved.classes is None or not reader.has(saved.file):
        return Memory(None, file=saved.file)
    tensors = reader.tensors(saved.file)
    columns: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        columns[name.partition(".")[0]][name.partition(".")[2]] = tensor
    table = Table.of(migrated_table(columns["table"], layout.per_position))
    own = {name: kind(**columns[name]) for name, kind in OPTIONAL.items() if name in columns}
    own |= {"unit": saved.unit, "next_id": saved.next_id or table.next_owner()}
    sample = Sample(table, saved.classes, tensors["seen"], **own)
    return Memory(sample, tensors[saved.trained] if saved.trained else no_keys(), saved.file)


@torch.no_grad()
def _contradiction(state: FitState, saved: schema.Head) -> str | None:
    """The name of a size on which the manifest and the tensors disagree; None if they agree on all."""
    labels, network, sample = state.labels, state.network, state.memory.kept
    family, calibration = network.family, state.calibration
    reading = network.blank(1)
    try:
        outputs: Tensor = network.decode(network.narrowed(reading.latent), reading.logits)
        log_evidence = network.score(reading).log_evidence
        if state.cascade is not None:
            state.with_early_answers(network.score(reading), reading)
    except (RuntimeError, AssertionError, ValueError, IndexError):
        return "sizes"
    keeps_classifier = isinstance(saved, schema.Model) and saved.backbone.options["keep_classifier"]
    agreements = {
        "task": family.task == saved.task,
        "classes": len(set(labels.classes)) == len(labels.classes) == family.classes,
        "targets": family.shape == type(family)(labels.shape, family.classes).shape,
        "outputs": outputs.shape[-1] == sum(family.stages),
        "evidence": log_evidence.shape == (1,),
        "number of outputs": (reading.logits is not None) == keeps_classifier,
        "width": len(state.sketching) == network.width,
        "signals": sum(width for _, width in calibration.signal_widths)
        == calibration.signals.shape[-1],
        "memory": sample is None or sample.classes == family.strata,
    }
    return next((name for name, agrees in agreements.items() if not agrees), None)
