"""Data for `--task answers`: what each kind of model is asked, and references as labels."""

import ast
import json
import re
import unicodedata
from contextlib import suppress
from typing import Any

from natpn_head.cli.cells import Record, folded, is_blank
from natpn_head.cli.data import Data, cell_of, has_column, key_of, text_of
from natpn_head.cli.sheets import Sheet

VERDICTS = dict.fromkeys(["true", "right", "yes", "up", "1", "1.0"], True)
VERDICTS |= dict.fromkeys(["false", "wrong", "no", "down", "0", "0.0"], False)
# For each kind of answer, the columns that may hold its input. A sound's is "audio". An audit
# that shows no inputs has "text" for all.
COLUMNS = {
    "generated text": ("prompt", "messages", "text"),
    "spans": ("question", "text"),
    "entities": ("text", "tokens", "words"),
}


class Asked(Data):
    """A label is a reference; or beside an `answer` column, whether that answer is right."""

    what_to_type = 'the right answer (in an audit, "right" or "wrong")'

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if not self.images and not self._flags.text_column:
            first = next(iter(self._records), None)
            present = (x for x in self.usual_columns() if first and has_column(first, x))
            self._input = self.input_column = next(present, self._input)

    def usual_columns(self) -> tuple[str, ...]:
        if self.images:
            return super().usual_columns()
        return COLUMNS.get(self.answers or "", ("audio", "text"))

    def is_input(self, column: str) -> bool:
        beside = {"spans": self._flags.pair_column or "context", "generated text": "answer"}
        own = [self._input, beside.get(self.answers or "", "")]
        return folded(column) in map(folded, own)

    def labelled(self, task: str, known: list[Any], required: bool) -> tuple[list[Any], Any]:
        records, inputs = self._rows
        is_named = self._flags.label_column is not None
        if not is_named and not any(has_column(record, self._label) for record in records):
            return inputs, None
        if (verdicts := self._verdicts()) is not None:
            return inputs, verdicts
        names = self._records.class_names(self._label)
        return inputs, [self._reference(record, names) for record in records]

    def _verdicts(self) -> list[bool] | None:
        """The labels as thumbs up and down; None if they are references. Raises if that is unclear."""
        records, inputs = self._rows
        if not all(isinstance(item, dict) and "answer" in item for item in inputs):
            return None
        cells = [cell_of(record, self._label, "--label-column") for record in records]
        words = list(map(_word, cells))
        odd = [row for row, word in enumerate(words) if word not in VERDICTS]
        if 2 * len(odd) >= len(words):
            return None
        fix = 'Label each answer "right" or "wrong", or spell references as lists: ["yes"].'
        if odd:
            raise ValueError(f"{records[odd[0]].place} has the label {words[odd[0]]!r:.60}. {fix}")
        used = set(words)
        alike = sum(_word(item["answer"]) in used for item in inputs)
        if 2 * alike > len(words) and not all(isinstance(cell, bool) for cell in cells):
            raise ValueError(f"Answers and labels are both words such as {words[0]!r}. {fix}")
        return [VERDICTS[word] for word in words]

    def _reference(self, record: Record, names: list[str] | None) -> Any:
        cell, kind = cell_of(record, self._label, "--label-column"), self.answers
        if is_blank(cell):
            if kind == "generated text":
                raise ValueError(f"{record.place} has no reference. Give one, or remove that row.")
            return "" if kind == "transcripts" else []
        if kind == "transcripts":
            return cell if isinstance(cell, bool) else str(cell)
        found = _listed(cell)
        if kind == "entities" and isinstance(found, str):
            return found.split()
        return [names[tag] for tag in found] if names and kind == "entities" else found

    def _input_of(self, record: Record) -> Any:
        if self.images:
            return super()._input_of(record)
        cell, kind = cell_of(record, self._input, "--text-column"), self.answers
        if kind == "transcripts":
            return self._records.path.parent / cell.strip() if isinstance(cell, str) else cell
        if kind == "spans":
            context = cell_of(record, self._flags.pair_column or "context", "--pair-column")
            return {"question": text_of(record, cell), "context": text_of(record, context)}
        # A prompt's spaces count, and so do those of a text whose entities are given by offsets.
        given = _listed(cell) if folded(self._input) in ("messages", "tokens", "words") else cell
        given = given if isinstance(given, list) else "" if given is None else str(given)
        has_answer = has_column(record, "answer") and folded(self._label) != "answer"
        if kind == "entities" or not has_answer:
            return given
        answer = cell_of(record, "answer")
        return {"prompt": given, "answer": "" if answer is None else str(answer)}


class AskedSheet(Sheet, Asked):
    def corrections(self, task: str, known: list[Any]) -> dict[Any, Any]:
        """Whether each answer of an audit that was given a label is right, by its row's id."""
        found = {}
        for record in self.marked(None) if self.is_audit else []:
            if (word := _word(cell_of(record, self._label))) not in VERDICTS:
                raise ValueError(f'{record.place} has the label {word!r}. Type "right" or "wrong".')
            found[key_of(record, "id", "that row")] = VERDICTS[word]
        return found


def _word(cell: Any) -> str:
    """A cell as it is looked up among the verdicts."""
    return folded(unicodedata.normalize("NFKC", str(cell))).rstrip(".!")


def _listed(cell: Any) -> Any:
    """The list that a cell spells as JSON or Python does; any other cell as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(ValueError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError):
            # NumPy prints no commas, and Python would join such strings into one.
            return ast.literal_eval(re.sub(r"""(['"])\s+(?=['"])""", r"\1,", cell.strip()))
    return cell
