"""`natpn fit`, `update` and `compare`."""

from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch

import natpn_head as natpn
from natpn_head.basics.notices import require
from natpn_head.calibration import DEFAULT_FALSE_ALARM, rows_needed
from natpn_head.cli.commands import check_paths, data_for, open_head, promised, say
from natpn_head.cli.data import Data, cell_of, has_column
from natpn_head.cli.flags import Flags
from natpn_head.cli.names import read_names, read_order
from natpn_head.cli.records import Records
from natpn_head.cli.sheets import Sheet
from natpn_head.cli.tables import AnyOf
from natpn_head.families import families_for
from natpn_head.fitting.splitting.folds import bundles_of
from natpn_head.labels.masks import is_picture_path
from natpn_head.labels.names import Numbered
from natpn_head.verbs.changes import changes_between

USUAL_SHARE = 0.25
SAME_ROWS = (
    " The thresholds were set on these same rows, so they meet their budgets here by design."
)


@dataclass(frozen=True)
class Promise:
    """What `fit` is asked to guarantee and to report, on rows that it sets aside."""

    set_aside: float | None
    false_alarm: float | None
    max_error: float | None
    report: Path | None

    def __bool__(self) -> bool:
        return any(value is not None for value in vars(self).values())

    def check(self, path: Path | None, task: str) -> None:
        """Raises, before any slow work, at what could not be done in the end."""
        if path is None:
            raise ValueError("There are no rows to set aside. Give DATA, or calibrate later.")
        if self.max_error is not None and not families_for(task)[0].tempered:
            raise ValueError(f"--max-error counts wrong labels, which --task {task} has not.")
        if self.report is not None:
            check_paths(path, self.report)
            require("matplotlib", "report")


def fit(
    name: str,
    path: Path | None,
    flags: Flags,
    out: Path,
    options: dict[str, Any],
    cache_dir: Path | None,
    promise: Promise,
) -> None:
    """Fits a head, calibrates it if there is a `promise`, and saves it. `options` go to `attach`."""
    check_paths(path or flags.names or Path(), out, is_folder=True)
    names, order = _names(flags, [], path), flags.order and read_order(flags.order)
    if promise:
        promise.check(path, options["task"])
    model = natpn.attach(name, backend=flags.backend or "torch", order=order, **options)
    model.to(flags.device)
    rows: dict[str, Any] = {"inputs": []}
    if path is not None:
        known = order or (list(names) if isinstance(names, dict) else [])
        is_optional = options["keep_classifier"] or isinstance(names, dict)
        rows = _rows(data_for(model, path, flags, "train"), model.task, known, not is_optional)
    if promise:
        rows, aside = _set_aside(rows, promise, model.task, has_names=bool(names))
    model.fit(**rows, names=names, batch_size=flags.batch_size, cache_dir=cache_dir)
    model.save_pretrained(out)
    say(f"Fitted on {_counted(model, rows['inputs'])}, and saved in {out}.")
    if promise:
        _keep_promise(model, out, aside, promise, flags.batch_size)


def update(head: str, path: Path | None, flags: Flags, is_dry_run: bool) -> None:
    model = open_head(head, flags, in_place=True)
    before = model._scorer()
    done = _teach(model, path, flags)
    if is_dry_run:
        print(*changes_between(before, model._scorer()).lines(), sep="\n")
        say(f"Nothing was saved. It would update {head}{done}.")
        return
    model.save_pretrained(head)
    say(f"Updated {head}{done}.")


def compare(path: Path, names: list[str], flags: Flags, task: str, out: Path | None) -> None:
    check_paths(path, out, is_folder=True)
    order = flags.order and read_order(flags.order)
    data = Data(path, flags, _holds_pictures(path, flags), "train")
    inputs, labels = data.labelled(task, order or [], required=True)
    options: dict[str, Any] = {"order": order, "backend": flags.backend or "torch"}
    options |= {"groups": data.groups(), "device": flags.device, "batch_size": flags.batch_size}
    found = natpn.compare(names or None, inputs, labels, task=task, **options)
    print(found)
    if out is not None:
        found.best.save_pretrained(out)
        say(f"Saved the head on {found[0]['backbone']} in {out}.")


def _teach(model: Any, path: Path | None, flags: Flags) -> str:
    """Updates the model with a file's rows and any names. Gives the end of a sentence that says so."""
    if flags.order:
        model.order = read_order(flags.order)
    known = model.order or model.classes or []
    names = _names(flags, known, path)
    rows: dict[str, Any] = {"inputs": []}
    if path is not None:
        data = data_for(model, path, flags, "train", Sheet)
        if data.is_review or data.is_audit:
            done = data.teach(model)
            if names:
                model.update(names=names, batch_size=flags.batch_size)
            return f": {done}"
        scorer = model._scorer()
        has_names = (
            isinstance(names, dict) or scorer.state.memory.sample("update").names is not None
        )
        known = [*known, *(names if isinstance(names, dict) else [])]
        rows = _rows(data, model.task, known, not (scorer.encoder.keeps_classifier or has_names))
    model.update(**rows, names=names, batch_size=flags.batch_size)
    return f" with {_counted(model, rows['inputs'])}"


def _names(flags: Flags, known: list[Any], path: Path | None) -> Any:
    """The `names=` that the flags ask for. Raises if there are neither names nor data."""
    if flags.names is not None and flags.label_names:
        raise ValueError("Give --names or --label-names, and not both.")
    if flags.names is not None:
        return read_names(flags.names, flags.encoding, known)
    if path is None:
        raise ValueError("DATA is missing. Give a file of rows, or the classes' names in --names.")
    return flags.label_names or None


def _rows(data: Data, task: str, known: list[Any], required: bool) -> dict[str, Any]:
    """A file's rows, as the arguments of `fit`."""
    inputs, labels = data.labelled(task, known, required)
    return {"inputs": inputs, "labels": labels, "groups": data.groups(), "ids": data.ids()}


def _set_aside(
    rows: dict[str, Any], promise: Promise, task: str, has_names: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The rows to fit on, and a random share of them to calibrate on. A group stays together.

    So do copies of an input, and a class that would otherwise have no row to fit on stays whole.
    """
    inputs, labels, needs_labels = (
        rows["inputs"],
        rows["labels"],
        promise.max_error or promise.report,
    )
    if labels is None and (has_names or (needs_labels and task != "anomaly")):
        raise ValueError("These rows have no labels, which the guarantees or the report need.")
    links = [inputs, *([rows["groups"]] if rows["groups"] else [])]
    bundles = bundles_of([torch.tensor([hash(repr(x)) for x in link]) for link in links]).numpy()
    order = np.random.default_rng(0).permutation(bundles.max() + 1)
    sizes = np.bincount(bundles)[order]
    wanted = (promise.set_aside or USUAL_SHARE) * len(inputs)
    is_aside = np.isin(bundles, order[sizes.cumsum() - sizes / 2 <= wanted])
    if labels is not None and families_for(task)[0].labels.has_classes:
        each = [set(x) if isinstance(x, list) else {x} for x in labels]
        taught = set[Any]().union(*compress(each, ~is_aside))
        is_aside &= ~np.isin(bundles, bundles[[not own <= taught for own in each]])
    needed = rows_needed(promise.false_alarm or DEFAULT_FALSE_ALARM)
    if is_aside.sum() < needed or is_aside.all():
        raise ValueError(
            f"That sets aside {is_aside.sum():,} of {len(inputs):,} rows. Calibrating takes {needed}, "
            "and fitting the rest: change --set-aside, or add rows or groups."
        )
    # A row keeps its number in the file for an id, whichever others are set aside.
    rows = rows | {"ids": rows["ids"] or list(range(len(inputs)))}

    def part(values: Any, mask: np.ndarray) -> Any:
        own = values and list(compress(values, mask))
        return Numbered(own, values.names) if isinstance(values, Numbered) else own

    kept, aside = (
        {name: part(x, mask) for name, x in rows.items()} for mask in (~is_aside, is_aside)
    )
    return kept, aside


def _keep_promise(
    model: Any, out: Path, rows: dict[str, Any], promise: Promise, batch_size: int
) -> None:
    """Calibrates a saved head on the rows that were set aside, and reports on them."""
    given, false_alarm = (
        (rows["inputs"], rows["labels"]),
        promise.false_alarm or DEFAULT_FALSE_ALARM,
    )
    rates = {"false_alarm": false_alarm, "max_error": promise.max_error}
    try:
        model.calibrate(*given, groups=rows["groups"], batch_size=batch_size, **rates)
    except ValueError as error:
        raise ValueError(f"{error} The head in {out} works, but has no guarantees.") from error
    model.save_pretrained(out)
    say(
        f"Calibrated it on {len(given[0]):,} other rows: {promised(false_alarm, promise.max_error)}."
    )
    if promise.report is not None:
        evaluation = model.evaluate(*given, batch_size=batch_size)
        evaluation.verdict += SAME_ROWS
        evaluation.save_html(promise.report)
        print(evaluation.verdict)


def _holds_pictures(path: Path, flags: Flags) -> bool:
    """Whether the data's inputs are pictures, by its first row."""
    column = AnyOf(flags.text_column or "text")
    column.others = [] if flags.text_column else ["image"]
    first = (
        None if path.is_dir() else next(iter(Records(path, [column], flags.encoding, None)), None)
    )
    if first is None or not has_column(first, column):
        return path.is_dir() or (first is not None and has_column(first, "image"))
    cell = cell_of(first, column)
    return isinstance(cell, bytes | dict) or is_picture_path(cell)


def _counted(model: Any, inputs: list[Any]) -> str:
    classes = f" ({len(model.classes):,} classes in all)" if model.classes else ""
    return (f"{len(inputs):,} rows" if inputs else "names alone") + classes
