"""What a person can say of an input, for each task; and whether what they typed is valid."""

import difflib
import json
from dataclasses import dataclass
from typing import Any

from natpn_head.basics.notices import listed
from natpn_head.labels import Label, Labels
from natpn_head.verbs.scorers import OneScorer

MAX_LABEL_LENGTH, NEAR_SPELLINGS = 200, 5
# The tasks whose labels are a few words, with what each teaches.
VERDICTS: dict[str, dict[str, Any]] = {
    "answers": {"right": True, "wrong": False},
    "anomaly": {"good": "good"},
}


class NewClassError(ValueError):
    """A label that is no class yet. `near` are the classes that are spelt much like it."""

    def __init__(self, label: Label, near: list[Label]) -> None:
        hint = f" Did you mean {listed(near)}?" if near else ""
        super().__init__(f'{label!r} is not a class.{hint} To add it, send "new": true.')
        self.label, self.near = label, near


@dataclass(frozen=True)
class Vocabulary:
    """The labels that can be given. `classes` are the head's, then those that await an Apply."""

    task: str
    labels: Labels
    classes: list[Label]
    can_grow: bool

    @classmethod
    def of(cls, scorer: OneScorer, given: list[Any]) -> "Vocabulary":
        labels, classes = scorer.labels, list[Label](VERDICTS.get(scorer.task, []))
        if labels.has_classes and not classes:
            flat = [x for label in given for x in (label if isinstance(label, list) else [label])]
            classes = list(dict.fromkeys([*(labels.order or labels.classes), *flat]))
        is_fixed = scorer.encoder.keeps_classifier or labels.order or scorer.task in VERDICTS
        return cls(scorer.task, labels, list(classes), labels.has_classes and not is_fixed)

    @property
    def form(self) -> str:
        """How a label is entered: as "one" class, as "several", or as "numbers"."""
        if self.task in VERDICTS:
            return "one"
        return (
            ("several" if self.labels.depth() else "one") if self.labels.has_classes else "numbers"
        )

    def checked(self, label: Any, may_be_new: bool) -> Any:
        """The label as the head takes it. Raises, with the fix, if it cannot be one."""
        if (verdicts := VERDICTS.get(self.task)) is not None:
            if isinstance(label, bool) and self.task == "answers":
                return label
            if not isinstance(label, str) or label.strip().lower() not in verdicts:
                raise ValueError(f"The label is {label!r:.60}; give one of {list(verdicts)}.")
            return verdicts[label.strip().lower()]
        if self.form == "numbers":
            own = _numbers(label) if isinstance(label, str) else label
        elif self.form == "several":
            each = label if isinstance(label, list) else [label]
            return list(dict.fromkeys(self._class(x, may_be_new) for x in each))
        else:
            own = self._class(label, may_be_new)
        self.labels.learn([own], lambda _: "the request")
        return own

    def near(self, typed: str) -> list[Label]:
        """The classes that are spelt much like this, the nearest first."""
        folded = {_folded(str(label)): label for label in self.classes}
        return [
            folded[x] for x in difflib.get_close_matches(_folded(typed), folded, NEAR_SPELLINGS)
        ]

    def _class(self, label: Any, may_be_new: bool) -> Label:
        if not isinstance(label, str | int | float) or not str(label).strip():
            raise ValueError(f"The label is {label!r:.60}. Give the name of one class.")
        spellings, typed = {str(own): own for own in self.classes}, " ".join(str(label).split())
        for own in (str(label), typed):
            if own in spellings:
                return spellings[own]
        near = self.near(typed)
        if not self.can_grow:
            raise ValueError(
                f"This head cannot add {typed!r:.60} to {listed(near or self.classes)}."
            )
        if len(typed) > MAX_LABEL_LENGTH or not typed.isprintable():
            raise ValueError(
                f"A class needs a name of at most {MAX_LABEL_LENGTH} printable characters."
            )
        new: Label = typed if isinstance(self.classes[0], str) else _numbers(typed)
        self.labels.learn([[new] if self.form == "several" else new], lambda _: "the request")
        if not may_be_new and new not in self.classes:
            raise NewClassError(new, near)
        return new


def _folded(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").replace("-", " ").split())


def _numbers(text: str) -> Any:
    """One number, or several with spaces or semicolons between them."""
    words = text.replace(";", " ").replace(", ", " ").strip("[] ").split()
    try:
        found = [json.loads(word) for word in words]
    except ValueError:
        found = []
    if not found or not all(isinstance(x, int | float) for x in found):
        raise ValueError(f"{text!r:.60} is not a number such as 1234.5, as this head's labels are.")
    return found[0] if len(found) == 1 else found
