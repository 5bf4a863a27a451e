"""Reads the classes' names from a file, and the order of grades from a flag."""

import json
from pathlib import Path
from typing import Any

from natpn_head.cli.cells import Record, is_blank
from natpn_head.cli.data import cell_of, has_column, text_of
from natpn_head.cli.files import DataFile
from natpn_head.cli.label_cells import parse_labels
from natpn_head.cli.records import Records
from natpn_head.cli.tables import AnyOf
from natpn_head.labels import Label
from natpn_head.labels.wording import spoken

FORMS = (
    'Give a table with a column "label" and perhaps "description", or a .txt file with a name on '
    "each line."
)


def read_names(path: Path, encoding: str | None, known: list[Any]) -> dict[Label, list[str]]:
    """Each label's descriptions. One that has none stands for itself, or has a `name` beside it."""
    if not path.is_file():
        raise FileNotFoundError(f"--names {path} is not a file. {FORMS}")
    records = _records(path, encoding)
    if not records:
        raise ValueError(f"{path} holds no names. {FORMS}")
    cells = [(x.place, cell_of(x, "label" if has_column(x, "label") else "name")) for x in records]
    names: dict[Label, list[str]] = {}
    for record, label in zip(
        records, parse_labels(cells, "classification", known, None), strict=True
    ):
        words = text_of(record, cell_of(record, "description"))
        words = words or spoken(text_of(record, cell_of(record, "name")))
        if not words and not isinstance(label, str):
            raise ValueError(f"{record.place}: the label {label} says nothing. Add a description.")
        names.setdefault(label, []).append(words or spoken(str(label)))
    return names


def read_order(text: str) -> list[Label]:
    """The grades in a flag such as low,medium,high."""
    grades = text.split(";" if ";" in text else ",")
    return parse_labels([("--order", grade) for grade in grades], "classification", [], None)


def _records(path: Path, encoding: str | None) -> list[Record]:
    """The rows of a table, the lines of a .txt file, or the entries of a JSON list or object."""
    file = DataFile(path, encoding)
    if file.ending == ".txt":
        with file.text() as lines:
            typed = [
                (f"{path}, line {number}", line.strip()) for number, line in enumerate(lines, 1)
            ]
        return [Record(place, {"label": line}) for place, line in typed if line]
    if file.ending == ".json":
        with file.text() as text:
            try:
                found = json.load(text)
            except ValueError as error:
                raise ValueError(f"{path} is not valid JSON ({error}). {FORMS}") from error
        if isinstance(found, dict):
            found = [{"label": label, "description": words} for label, words in found.items()]
        entries = enumerate(found if isinstance(found, list) else [found], 1)
        return [
            Record(f"{path}, entry {n}", x if isinstance(x, dict) else {"label": x})
            for n, x in entries
        ]
    label = AnyOf("label")
    label.others = ["name"]
    try:
        records = list(Records(path, [label, "name", "description"], encoding, None))
    except ValueError as error:
        raise ValueError(
            str(error).replace("Name the column with --text-column.", FORMS)
        ) from error
    return [record for record in records if not all(map(is_blank, record.cells.values()))]
