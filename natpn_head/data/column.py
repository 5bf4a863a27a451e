"""A list that gives a mask when it is compared with one label."""

from collections.abc import Iterable
from typing import Any

import numpy as np


class Column(list[Any]):
    """With `depth` over 1 its items are lists of positions, and the result is a mask for each.

    A row with several labels matches each of them. Compared with a list, it is a plain list.
    """

    def __init__(self, items: Iterable[Any] = (), depth: int = 1) -> None:
        super().__init__(items)
        self._depth = depth

    def __eq__(self, other: Any) -> Any:
        return self._matches(other, True) if np.isscalar(other) else super().__eq__(other)

    def __ne__(self, other: Any) -> Any:
        return self._matches(other, False) if np.isscalar(other) else super().__ne__(other)

    def _matches(self, label: Any, wanted: bool) -> Any:
        if self._depth > 1:
            return [np.array(Column(x, self._depth - 1)._matches(label, wanted)) for x in self]
        found = [label in item if isinstance(item, list) else item == label for item in self]
        return np.array(found, dtype=bool) == wanted
