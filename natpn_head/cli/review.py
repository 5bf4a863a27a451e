"""`natpn review` and `natpn audit`: tables of rows for a person to look at and to label."""

import os
from pathlib import Path
from typing import Any

from natpn_head.basics.notices import warn
from natpn_head.cli import output
from natpn_head.cli.cells import Record, folded, is_blank
from natpn_head.cli.commands import NEIGHBOURS, check_paths, data_for, free_name, open_head, say
from natpn_head.cli.data import Data
from natpn_head.cli.flags import Flags
from natpn_head.cli.readers import reader_for
from natpn_head.cli.sheets import AUDITED, REVIEWED
from natpn_head.data.images import UnreadableImageError, open_image
from natpn_head.encoding.batches import Pass
from natpn_head.verbs.audit import positions_of_rows
from natpn_head.verbs.workflow import cases_to_review


def review(head: str, path: Path, flags: Flags, out: Path, most: int) -> None:
    output.check_ending(out)
    check_paths(path, out)
    model = open_head(head, flags, per_input=True)
    data, table = data_for(model, path, flags), []
    records, inputs = usable(data)
    run = Pass(flags.batch_size, True)
    cases, found = cases_to_review(model._scorer(), inputs, most, NEIGHBOURS, run)
    for row, why, group in cases:
        cells = {"value": why.value, "decision": why.decision, "reason": why.reason}
        cells |= {"neighbours": "; ".join(map(str, why.neighbours))}
        if group is not None:
            cells |= {"group": group.group, "keywords": ", ".join(group.keywords)}
        table.append((_own_cells(data, records[row], inputs[row], out), cells))
    _write(out, [], data.input_column, table, [*REVIEWED, "label"])
    print(found if found else "There are no new groups.")
    say(
        f"Wrote {len(table):,} of {len(inputs):,} rows to {out}. In its label column, type "
        f'{data.what_to_type} or "junk", or nothing; then run: natpn update {head} {out}'
    )


def audit(head: str, path: Path | None, flags: Flags, out: Path) -> None:
    output.check_ending(out)
    check_paths(path or Path(), out)
    model = open_head(head, flags, per_input=True)
    own: dict[Any, dict[str, Any]] = {}
    if path is not None:
        data = data_for(model, path, flags, "train")
        records, inputs = usable(data)
        places = positions_of_rows(model._scorer(), inputs)
        if not places:
            raise ValueError(f"{data.name} holds none of the rows that {head} was fitted on.")
        own = {key: _own_cells(data, records[at], inputs[at], out) for key, at in places.items()}
    found, table = model.audit(), []
    for row in found:
        if row.problem:
            values = (row.id, row.problem, round(row.score, 3), row.label, row.suggestion)
            table.append((own.get(row.id, {}), dict(zip(["id", *AUDITED], values, strict=True))))
    _write(out, ["id"], _input_column(model, flags), table, [*AUDITED, "label"])
    print(found)
    say(
        f"Wrote {len(table):,} rows to {out}. In its label column, type {reader_for(model).what_to_type}, "
        f'"junk" or "drop", or nothing; then run: natpn update {head} {out}'
    )


def _input_column(model: Any, flags: Flags) -> str:
    """The column by which `update` finds the header of a table that shows no inputs."""
    images = hasattr(model, "_adapter") and model._adapter.takes_images()
    return flags.text_column or (model._state().columns or ["image" if images else "text"])[0]


def usable(data: Data) -> tuple[list[Record], list[Any]]:
    """Traffic is not curated, so a blank text or a broken picture is only left out."""
    records, inputs, skipped = [], [], []
    for record, item in data:
        data.id_of(record)
        if not is_blank(item) and (not data.images or _opens(item)):
            records.append(record)
            inputs.append(item)
        else:
            skipped.append(record.place)
    if not records:
        raise ValueError(f"{data.name} holds no inputs.")
    if skipped:
        warn(f"{len(skipped)} blank or unreadable input(s) are left out, from {skipped[0]} on.")
    return records, inputs


def _opens(image: Any) -> bool:
    try:
        open_image(image)
    except UnreadableImageError:
        return False
    return True


def _own_cells(data: Data, record: Record, item: Any, out: Path) -> dict[str, Any]:
    """A picture's or a sound's path is relative to its table, so it is written anew for ours."""
    if not data.images and data.answers != "transcripts":
        return record.cells
    if not isinstance(item, str | Path):
        things = "pictures" if data.images else "sounds"
        raise ValueError(
            f"{data.name} holds the {things} themselves, which a spreadsheet cannot show. Save "
            "them as files, and give their folder."
        )
    place = os.path.relpath(Path(item).resolve(), out.resolve().parent)
    others = {name: cell for name, cell in record.cells.items() if not data.is_input(name)}
    return {data.input_column: place} | others


def _write(
    out: Path,
    before: list[str],
    input_column: str,
    table: list[tuple[dict[str, Any], dict[str, Any]]],
    after: list[str],
) -> None:
    """The data's own columns go between ours."""
    own = dict.fromkeys(name for cells, _ in table for name in cells) or {input_column: None}
    # Columns are read in any letter case, and those of the other table would mislead `update`.
    taken = {*before, *after, "neighbours", "suggestion"}
    clashing = [name for name in own if folded(name) in taken]
    renamed = {name: free_name(name, [*clashing, *taken], own) for name in own}
    with output.row_writer(out, [*before, *renamed.values(), *after]) as write:
        for cells, ours in table:
            theirs = {renamed[name]: cell for name, cell in cells.items()}
            write(dict.fromkeys(before) | theirs | dict.fromkeys(after) | ours)
