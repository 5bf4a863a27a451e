"""What the commands on a fitted head do, through the public API; and what all commands share."""

import itertools
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

import natpn_head as natpn
from natpn_head.basics.notices import require, warn
from natpn_head.cli import output
from natpn_head.cli.data import Data
from natpn_head.cli.files import STANDARD_INPUT
from natpn_head.cli.flags import Flags
from natpn_head.cli.label_cells import label_columns
from natpn_head.cli.maps import MapFolder
from natpn_head.cli.readers import reader_for
from natpn_head.data.images import UnreadableImageError, open_image
from natpn_head.encoding.batches import Pass
from natpn_head.layouts.whole import WholeInputs
from natpn_head.verbs.review import explain_traffic, read_traffic

UNREADABLE = "unreadable"
NEIGHBOURS = 3
# What `predict` adds for each kind of answer.
ANSWER_COLUMNS = {"spans": ["location"]} | {
    x: ["items"] for x in ("entities", "transcripts", "boxes")
}
# Rows held at a time by `predict`: enough texts to sort by length, or a few batches of pictures.
TEXT_CHUNK, IMAGE_CHUNK = 1024, 256


def calibrate(
    head: str, path: Path, flags: Flags, false_alarm: float, max_error: float | None
) -> None:
    model = open_head(head, flags, in_place=True)
    data = data_for(model, path, flags, "validation")
    inputs, labels = data.labelled(model.task, model.classes or [], required=max_error is not None)
    rates = {"false_alarm": false_alarm, "max_error": max_error}
    model.calibrate(inputs, labels, groups=data.groups(), batch_size=flags.batch_size, **rates)
    model.save_pretrained(head)
    say(f"Calibrated {head} on {len(inputs):,} rows: {promised(false_alarm, max_error)}.")


def predict(
    head: str,
    path: Path,
    flags: Flags,
    out: Path | None,
    mark_truncated: bool,
    explains: bool,
    maps: Path | None,
) -> None:
    output.check_ending(out)
    check_paths(path, out)
    model = open_head(head, flags, per_input=explains)
    data = data_for(model, path, flags)
    family = model._scorer().family
    results = family.recorded[:4]  # the entropies are left to Python
    added = [*results, *family.interval_columns, *["error"] * data.images]
    added += ANSWER_COLUMNS.get(data.answers or "", [])
    added += ["truncated"] * mark_truncated
    added += ["reason", "neighbours"] * explains
    folder = None
    if maps is not None:
        if not model._state().network.reads_patches():
            raise ValueError("--maps needs a head that was fitted on pictures with --task anomaly.")
        folder, added = MapFolder(maps, path, (item for _, item in data)), [*added, "map"]
    # A first reading finds every column, and any fault, before a single row is written.
    own: dict[str, None] = {}
    total = 0
    for record, _ in data:
        data.id_of(record)
        own |= dict.fromkeys(record.cells)
        total += 1
    if not total:
        warn(f"{data.name} holds no inputs.")
    if data.features:  # beside a text or a picture, nobody takes other columns for inputs
        data.warn_of_unused(own)
    renamed = {name: free_name(name, added, own) for name in own}
    rows, numbers = iter(data), itertools.count(1)
    with (
        output.row_writer(out, [*renamed.values(), *added], for_excel=False) as write,
        tqdm(total=total, desc="Predicting", unit=" inputs", delay=1) as bar,
    ):
        while chunk := list(itertools.islice(rows, IMAGE_CHUNK if data.images else TEXT_CHUNK)):
            found = _results(
                model, [item for _, item in chunk], data.images, flags.batch_size, explains
            )
            for (record, item), result, number in zip(chunk, found, numbers, strict=False):
                if folder is not None and "source" in result:
                    # One at a time, since maps are as large as their pictures.
                    prediction, row = result["source"]
                    result["map"] = folder.write(item, number, prediction[row].anomaly_map[0])
                cells = {renamed[name]: cell for name, cell in record.cells.items()}
                shown = {name: result[name] for name in added if name in result}
                write(cells | dict.fromkeys(results) | shown)
            bar.update(len(chunk))


def report(head: str, path: Path, flags: Flags, unfamiliar: Path | None, out: Path) -> None:
    check_paths(path, out)
    require("matplotlib", "report")
    model = open_head(head, flags)
    data = data_for(model, path, flags, "test")
    inputs, labels, others = data.for_report(model.task, model.classes or [])
    others += [] if unfamiliar is None else data_for(model, unfamiliar, flags).inputs()
    evaluation = model.evaluate(inputs, labels, others or None, batch_size=flags.batch_size)
    evaluation.save_html(out)
    print(evaluation.verdict)


def export(head: str, out: Path, backbone: str | None) -> None:
    model = natpn.load(head, backbone)
    if not isinstance(model, natpn.NatPNModel | natpn.NatPNHead):
        raise ValueError(f"{head} is an ensemble; export its members one by one.")
    model.float().export_onnx(out)
    say(f"Exported to {out}; it agrees with PyTorch.")


def _results(
    model: Any, items: list[Any], images: bool, batch_size: int, explains: bool
) -> list[dict[str, Any]]:
    """One dict of results per input. An unreadable picture gets an error in place of a prediction."""
    failures = {}
    for place, item in enumerate(items if images else []):
        try:
            open_image(item)
        except UnreadableImageError as error:
            failures[place] = {"decision": UNREADABLE, "error": str(error)}
            warn(str(error))
    readable = [item for place, item in enumerate(items) if place not in failures]
    if explains:  # in the same pass of the backbone
        traffic = read_traffic(model._scorer(), readable, "--explain", Pass(batch_size, False))[1]
        prediction = traffic.prediction
    else:
        prediction = model.predict(readable, batch_size=batch_size, progress=False)
    found = prediction.to_records()
    for row, is_cut in enumerate(prediction.truncated.tolist()):
        found[row] |= {"truncated": is_cut, "source": (prediction, row)}
    if found and model._scorer().family.interval_columns:
        for record, interval in zip(found, prediction._interval_records(), strict=True):
            record |= interval
    if explains:
        reasons = explain_traffic(model._scorer(), traffic, NEIGHBOURS)
        for record, why in zip(found, reasons, strict=True):
            record |= {"reason": why.reason, "neighbours": "; ".join(map(str, why.neighbours))}
    remaining = iter(found)
    return [failures.get(place) or next(remaining) for place in range(len(items))]


def open_head(head: str, flags: Flags, in_place: bool = False, per_input: bool = False) -> Any:
    """Loads a model or a head. `in_place` says that it will be saved over, so it must be a folder.

    `per_input` says that a table will give one reason or finding for each input.
    """
    if in_place:
        own_folder(head)
    model = natpn.load(head, flags.backbone, backend=flags.backend)
    if not isinstance(model, natpn.NatPNModel | natpn.NatPNHead):
        raise ValueError(f"{head} is an ensemble, so it is for use from Python.")
    if per_input and not isinstance(model._scorer().layout, WholeInputs):
        raise ValueError(f"{head} predicts per token or pixel, so review it from Python.")
    return model.to(flags.device)


def own_folder(head: str) -> Path:
    """The head's folder, which will be saved over, and so cannot be a name on the Hub."""
    if not (folder := Path(head).expanduser()).is_dir():
        raise FileNotFoundError(f"There is no folder {head}. Give one that natpn fit wrote.")
    return folder


def data_for(
    model: Any, path: Path, flags: Flags, split: str | None = None, reader: type[Data] = Data
) -> Any:
    """Reads `path` as the kind of input that the model takes: texts, pictures or numbers."""
    reader = reader_for(model, reader)
    columns = None if model._head is None else model._head.columns
    if columns or isinstance(model, natpn.NatPNHead):
        named = label_columns(flags.text_column, []) if flags.text_column else columns
        return reader(path, replace(flags, features=named or []), False, split)
    flags = replace(flags, answers=model._adapter.plan.get("answers"))
    return reader(path, flags, model._adapter.takes_images(), split)


def check_paths(data: Path, out: Path | None, is_folder: bool = False) -> None:
    """Raises, before any slow work, if the data is absent or `out` cannot be written."""
    if data != STANDARD_INPUT and not data.exists():
        raise FileNotFoundError(f"{data} does not exist.")
    if out is None:
        return
    if out.exists() and data.exists() and out.samefile(data):
        raise ValueError(f"--out {out} would overwrite the data; name another place.")
    if out.exists() and out.is_dir() != is_folder:
        raise ValueError(f"--out {out} must be a {'folder' if is_folder else 'file'}, and is not.")
    nearest = next(folder for folder in out.resolve().parents if folder.exists())
    if not nearest.is_dir() or not (out.is_dir() or os.access(nearest, os.W_OK)):
        raise PermissionError(f"Cannot write {out}: {nearest} is not a writable folder.")


def free_name(name: str, added: list[str], own: dict[str, None]) -> str:
    """A name for an input's column that clashes with none that we add: "input_" goes before it."""
    free = name
    while free in added or (free != name and free in own):
        free = f"input_{free}"
    return free


def promised(false_alarm: float, max_error: float | None) -> str:
    errors = "" if max_error is None else f", and {max_error:.1%} errors among accepted inputs"
    return f"at most {false_alarm:.1%} false alarms{errors}"


def say(message: str) -> None:
    print(message, file=sys.stderr)
