"""A fitted state to its entries in the manifest and its files, and back."""

from dataclasses import asdict

import torch
from torch import Tensor

from natpn_head.data.rows import Patches, StrayNames, Strays, Table
from natpn_head.density.moments import Moments
from natpn_head.fitting.memory import Memory, no_keys
from natpn_head.fitting.recipes import RECIPES
from natpn_head.fitting.sample import Sample
from natpn_head.saving import schema
from natpn_head.saving.folder import Reader, Writer
from natpn_head.state import FitState

RECORDS = ("network", "shift", "calibration", "sketching")


def describe_head(state: FitState, writer: Writer) -> tuple[schema.State, str]:
    """Also gives the name of the file with its tensors."""
    records, file = writer.add_records("head", **{name: getattr(state, name) for name in RECORDS})
    return schema.State(schema.Labels(**asdict(state.labels)), state.columns, *records), file


def describe_memory(memory: Memory, writer: Writer) -> schema.Memory:
    if (sample := memory.kept) is None:
        return schema.Memory(memory.file)
    tensors = {f"table.{name}": column for name, column in sample.table.tensors().items()}
    if sample.spill is not None:
        tensors |= {f"spill.{name}": value for name, value in vars(sample.spill).items()}
    for prefix in ("strays", "patches", "stray_names"):
        if (rows := getattr(sample, prefix)) is not None:
            tensors |= {f"{prefix}.{name}": column for name, column in rows.tensors().items()}
    file = writer.add_tensors("memory", tensors | {"seen": sample.seen, "trained": memory.trained})
    return schema.Memory(file, sample.classes, sample.unit, "trained", sample.next_id)


def restore_state(saved: schema.Head, reader: Reader) -> FitState:
    tensors = reader.tensors(saved.weights)
    parts = {name: schema.from_record(getattr(saved.head, name), tensors) for name in RECORDS}
    parts["network"].evidence.requires_grad_(RECIPES[saved.config["recipe"]].trains_density)
    labels = {name: getattr(saved.head.labels, name) for name in schema.Labels.__struct_fields__}
    state = FitState(
        labels=parts["network"].family.labels(**labels),
        memory=_restore_memory(saved.memory, reader),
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


def _restore_memory(saved: schema.Memory, reader: Reader) -> Memory:
    if saved.classes is None or not reader.has(saved.file):
        return Memory(None, file=saved.file)
    tensors = reader.tensors(saved.file)
    table, spill, strays, patches, names = (
        {n.removeprefix(prefix): x for n, x in tensors.items() if n.startswith(prefix)}
        for prefix in ("table.", "spill.", "strays.", "patches.", "stray_names.")
    )
    moments = Moments(**spill) if spill else None
    sample = Sample(
        Table.of(table),
        saved.classes,
        tensors["seen"],
        moments,
        saved.unit,
        Strays.of(strays) if strays else None,
        saved.next_id or int(table["owners"].max()) + 1,
        Patches.of(patches) if patches else None,
        StrayNames.of(names) if names else None,
    )
    return Memory(sample, tensors[saved.trained] if saved.trained else no_keys(), saved.file)


@torch.no_grad()
def _contradiction(state: FitState, saved: schema.Head) -> str | None:
    """Runs the network on a row of zeros, and compares each size that is stated twice."""
    labels, network, sample = state.labels, state.network, state.memory.kept
    family, calibration = network.family, state.calibration
    reading = network.blank(1)
    try:
        outputs: Tensor = network.decode(network.encode(reading.latent), reading.logits)
        network.score(reading)
    except (RuntimeError, AssertionError, ValueError):
        return "sizes"
    keeps_classifier = isinstance(saved, schema.Model) and saved.backbone.options["keep_classifier"]
    agreements = {
        "task": family.task == saved.task,
        "classes": len(set(labels.classes)) == len(labels.classes) == family.classes,
        "targets": family.shape == type(family)(labels.shape, family.classes).shape,
        "outputs": outputs.shape[-1] == sum(family.stages),
        "number of outputs": (reading.logits is not None) == keeps_classifier,
        "width": len(state.sketching) == network.width,
        "signals": sum(width for _, width in calibration.signal_widths)
        == calibration.signals.shape[-1],
        "memory": sample is None or sample.classes == family.strata,
    }
    return next((name for name, agrees in agreements.items() if not agrees), None)
