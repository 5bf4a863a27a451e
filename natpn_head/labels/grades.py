"""Labels that name ordered classes."""

from dataclasses import replace
from itertools import groupby
from typing import Any, Self

from natpn_head.basics.notices import listed
from natpn_head.labels.base import Label, Where, as_rows, in_row, is_missing
from natpn_head.labels.classes import ClassLabels

# More distinct numbers than this, which seldom repeat, are measurements.
MOST_FRACTIONS = 20


class Grades(ClassLabels):
    """One grade per row. `classes` run from low to high: by `order` if there is one, else by size."""

    takes_fractions = True

    def in_order(self, order: list[Label] | None) -> Self:
        if order is None or (self.own_names is not None and order == self.classes):
            return self
        if self.own_names is not None:
            places = self.encode(order, lambda _: "the order").tolist()
            if places != sorted(places):
                raise ValueError(
                    f"The order is not that of the classifier's outputs, {listed(self.classes)}. "
                    "Attach without keep_classifier to learn another."
                )
            return self
        had = set(self.classes)
        if [label for label in order if label in had] != self.classes:
            raise ValueError(
                f"The order {listed(order)} does not hold this head's grades as they are: "
                f"{listed(self.classes)}. Add to them, or fit again."
            )
        return replace(self, order=order)

    def learn(self, values: list[Any], where: Where = in_row) -> Self:
        grown = super().learn(values, where)
        if self.own_names is not None:
            return grown
        if self.order is None:
            if words := [label for label in grown.classes if isinstance(label, str)]:
                raise ValueError(
                    f"The order of {listed(words)} is not known. Pass order=[lowest, …, highest], "
                    "or give numbers or an ordered pandas categorical."
                )
            distinct = len(grown.classes) - len(self.classes)
            if distinct > max(MOST_FRACTIONS, len(values) / 2) and any(
                x % 1 for x in grown.classes
            ):
                raise ValueError('The labels look like real numbers; use task="regression".')
            return grown.with_classes(sorted(grown.classes))
        places = self.with_classes(self.order).indices_of(values, where)
        for index in (places < 0).nonzero()[:1, 0].tolist():
            raise ValueError(
                f"The label {values[index]!r} in {where(index)} is not in the order "
                f"{listed(self.order)}. Correct it, or give an order that has it."
            )
        present = set(grown.classes)
        return grown.with_classes([label for label in self.order if label in present])

    def renamed(self, names: list[Label]) -> Self:
        merged = [name for name, _ in groupby(names)]
        if len(merged) > len(set(names)):
            raise ValueError("Only neighbouring grades can be merged. Merge those between too.")
        own = replace(super().renamed(names), order=None)
        if self.order is None and not isinstance(merged[0], str) and merged == sorted(merged):
            return own
        # A grade that has no row yet keeps its place, unless its name is now another's.
        new = dict(zip(self.classes, names, strict=True))
        is_word = isinstance(merged[0], str)
        order = [
            new.get(label, label)
            for label in self.order or self.classes
            if label in new or (label not in merged and isinstance(label, str) == is_word)
        ]
        return replace(own, order=list(dict.fromkeys(order)))

    def sizes(self) -> list[float]:
        """Each grade as a number: itself if it is one, else its place in the order."""
        if self.order is None and self.own_names is None:
            return list(map(float, self.classes))
        return [(self.order or self.classes).index(label) for label in self.classes]


def checked_order(order: Any) -> list[Label]:
    """A user's `order=` as a list of distinct labels."""
    labels = as_rows(order, "order")
    is_valid = all(isinstance(x, str | int | float) and not is_missing(x) for x in labels)
    if not is_valid or len(set(labels)) < max(len(labels), 2):
        raise ValueError(
            f"order={order!r} is not valid. List two or more labels, each once, from low to high."
        )
    return labels


def order_of(labels: Any) -> list[Label] | None:
    """The categories of an ordered pandas categorical; None for any other labels."""
    kind = getattr(labels, "dtype", None)
    return as_rows(kind.categories) if kind is not None and getattr(kind, "ordered", None) else None
