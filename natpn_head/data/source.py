"""One way to walk over any collection of inputs, without copying it."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils import data

from natpn_head.basics.missing import as_array
from natpn_head.basics.notices import listed, warn
from natpn_head.data.answers import Judge
from natpn_head.data.frames import LABEL_NAMES, features_of, holds, holds_raw_inputs, named_columns
from natpn_head.data.images import is_encoded_image
from natpn_head.data.mask_sizes import Place, check_mask_sizes
from natpn_head.labels import Labels, as_rows
from natpn_head.labels.base import Label, plain
from natpn_head.labels.grades import order_of
from natpn_head.labels.masks import is_picture_path, read_label
from natpn_head.labels.names import Naming, names_of

IsOne = Callable[[Sequence[int]], bool]


class Source:
    """Any collection of inputs, with their labels, as something to walk over.

    `rows` is set where they can be indexed.

    Of a data frame it takes the `columns` of these names, or else all but a label column. `place`
    gives the size of an input that is a picture and may have a mask; features have none.
    `known_unused` names the columns that need no warning, and grows with each warning. `is_whole`
    knows a single input that looks like several, or like an input and its label. `judge` compares
    a model's own answers with their references.
    """

    # The order of the labels that `find_labels` found, where they came with one.
    label_order: list[Label] | None = None

    def __init__(
        self,
        inputs: Any,
        is_one: IsOne,
        columns: list[str] | None = None,
        place: Place | None = None,
        known_unused: set[str] | None = None,
        is_whole: Callable[[Any], bool] | None = None,
        judge: Judge | None = None,
    ) -> None:
        self.judge = judge
        self.rows: Any = None
        self.labels: list[Any] | None = None
        # Whether an item may carry its label, as a data set's (input, label) pairs do.
        self.carries_labels = False
        self.shuffled = False
        self._stream: Iterable[Any] = ()
        self._is_batched = False
        self._label_column: Any = None
        self._given = inputs
        self._naming: Naming | None = None
        self._place, self._is_whole = place, is_whole
        self._read_label: Callable[[Any], Any] = plain
        self._unused: list[str] = []
        self._known_unused = set() if known_unused is None else known_unused
        if named := named_columns(inputs):
            keys = [key for name, key in named.items() if name.lower() in LABEL_NAMES]
            if not holds_raw_inputs(inputs):
                self._label_column = inputs[keys[0]] if keys else None
                inputs = features_of(inputs, columns)
            elif columns:
                inputs = inputs[[key for x, key in named.items() if x in columns or key in keys]]
            read = named_columns(inputs)
            self._unused = [x for x, key in named.items() if x not in read and key not in keys]
        self._adopt([inputs] if is_whole and is_whole(inputs) else inputs, is_one)
        self.size: int | None = None if self.rows is None else len(self.rows)

    @property
    def index(self) -> Any:
        """The index of a frame or a Series; None for other inputs."""
        index = getattr(self._given, "index", None) if hasattr(self._given, "to_numpy") else None
        return index if index is not None and len(index) == self.size else None

    @property
    def label_names(self) -> list[str] | None:
        """After `find_labels`, what the head should remember of the names of numbered labels."""
        return self._naming.names if self._naming else None

    def _adopt(self, inputs: Any, is_one: IsOne) -> None:
        if inputs is None or isinstance(inputs, set | frozenset):
            raise ValueError(f"Inputs cannot be {type(inputs).__name__}; pass a list, in order.")
        if isinstance(inputs, str | bytes | os.PathLike | Image.Image):
            self.rows = [inputs]
        elif isinstance(inputs, np.ndarray | Tensor) or hasattr(inputs, "to_numpy"):
            self.rows = _array_rows(inputs, is_one)
            self.carries_labels = isinstance(self.rows, _Columns)
        elif isinstance(inputs, Mapping):
            self.rows, self.carries_labels = _mapping_rows(inputs, is_one), True
        elif isinstance(inputs, data.DataLoader):
            self._adopt_loader(inputs)
        elif isinstance(inputs, data.IterableDataset):
            self._stream, self.carries_labels = inputs, True
        elif hasattr(inputs, "__len__") and hasattr(inputs, "__getitem__"):
            self.rows, self.carries_labels = inputs, True
            if isinstance(inputs, list | tuple):
                self.carries_labels = bool(inputs) and _could_carry_label(inputs[0])
                # One clear label shows that the other numbers in its place are labels too.
                pairs = (x for x in inputs if isinstance(x, tuple) and _could_carry_label(x))
                if self._is_whole and not all(map(self._is_whole, pairs)):
                    self._is_whole = None
                if inputs and isinstance(inputs[0], Number):
                    self.rows = _array_rows(np.asarray(inputs), is_one)
        elif isinstance(inputs, Iterator):  # it can be read only once, and some verbs read twice
            self._adopt(list(inputs), is_one)
        elif isinstance(inputs, Iterable):
            self._stream, self.carries_labels = inputs, True
        else:
            raise ValueError(f"Cannot read inputs from a {type(inputs).__name__}; pass a list.")

    def _adopt_loader(self, loader: data.DataLoader[Any]) -> None:
        self._stream, self.carries_labels = loader, True
        self._is_batched = loader.batch_sampler is not None
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        self.shuffled = "Random" in type(sampler).__name__ or getattr(sampler, "shuffle", False)
        if loader.drop_last:
            warn("This DataLoader has drop_last=True, so its last rows are left out.")

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        """(input, label) pairs; the label is None where there is none."""
        for index, item in enumerate(self._items()):
            yield self._pair(item, index)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self._pair(self.rows[index], index)

    def numbered(self, start: int = 0, step: int = 1) -> Iterator[tuple[int, tuple[Any, Any]]]:
        if self.rows is None:
            return itertools.islice(enumerate(self), start, None, step)
        return ((index, self[index]) for index in range(start, len(self.rows), step))

    def _items(self) -> Iterator[Any]:
        if self.rows is not None:
            return (self.rows[index] for index in range(len(self.rows)))
        if self._is_batched:
            return (item for batch in self._stream for item in _unbatch(batch))
        return iter(self._stream)

    def _pair(self, item: Any, index: int) -> tuple[Any, Any]:
        item, label = self._split(item)
        return item, self._matched(label, index) if self.labels is None else self.labels[index]

    def _split(self, item: Any) -> tuple[Any, Any]:
        """An item's input, and the label that it carries or None."""
        is_whole = self._is_whole and isinstance(item, tuple | list) and self._is_whole(item)
        return _split(item) if self.carries_labels and not is_whole else (item, None)

    def _matched(self, label: Any, index: int) -> Any:
        """A label in the head's own terms, with a mask read from its file."""
        try:
            return self._read_label(plain(self._naming.label(label) if self._naming else label))
        except ValueError as error:
            raise ValueError(f"Row {index}: {error}") from error

    def make_indexable(self) -> None:
        if self.rows is None:
            self.rows, self.shuffled = list(self._items()), False
            self.size = len(self.rows)

    def count(self) -> int:
        if self.size is None:
            self.size = sum(1 for _ in self._items())
        return self.size

    def per_input(self, values: Any, name: str) -> list[Any]:
        """Labels or groups that were given apart from the inputs, checked against them."""
        if self.shuffled:
            raise ValueError(
                f"This DataLoader shuffles, so {name} given apart would not match its rows. "
                "Use shuffle=False, or pass its data set."
            )
        rows = as_rows(values, name)
        if len(rows) != self.count():
            raise ValueError(
                f"There are {self.count()} inputs but {len(rows)} {name}. Give one for each input."
            )
        theirs = named_columns(values) or {str(getattr(values, "name", None)): None}
        for column, key in named_columns(self._given).items():
            if column in self._unused and (column in theirs or holds(self._given[key], rows)):
                self._known_unused.add(column)
        return rows

    def warn_of_unused_columns(self) -> None:
        """Names a frame's columns that are neither inputs nor labels, groups or ids, once."""
        if new := [name for name in self._unused if name not in self._known_unused]:
            self._known_unused.update(new)
            advice = "Only the features of fit are."
            if isinstance(self.rows, _Columns):
                advice = (
                    'A backbone reads "text" (with "text_pair") or "image". To use other columns, '
                    "join them to the features of embed() and fit a NatPNHead."
                )
            warn(f"These columns are not read: {listed(new, 30)}. {advice}")

    def find_labels(
        self,
        given: Any,
        known: Labels | None = None,
        learns: bool = True,
        takes_masks: bool = False,
    ) -> list[Any] | None:
        """All labels, for checking before the backbone runs; a shuffled loader's in any order.

        Where their source has names for them, they are matched to the `known` ones by name.
        `takes_masks` says that a picture's path is a mask; otherwise a first fit finds that out.
        """
        given = self._label_column if given is None else given
        if known is not None:
            own = names_of(self._given if given is None else given, LABEL_NAMES)
            self._naming = Naming(own, known, learns)
            given = self._naming.columns(given)
        self.label_order = order_of(given)
        found = self._carried_labels() if given is None else self.per_input(given, "labels")
        if known is not None and found:
            self._read_label = self._label_reader(found, known, takes_masks)
        found = [self._matched(label, index) for index, label in enumerate(found)]
        if given is None and all(label is None for label in found):
            return None
        self.size = len(found)
        self.labels = None if given is None and self.rows is None else found
        if found and known is not None and self._place and len(getattr(found[0], "shape", ())) > 1:
            check_mask_sizes(self, self._place)
        return found

    def _carried_labels(self) -> list[Any]:
        """The labels that the items carry, as they come; empty if they carry none."""
        if not self.carries_labels or not _has_label_slot(next(self._items(), None)):
            return []
        columns = getattr(self.rows, "column_names", None) or ()
        column = next((name for name in columns if name.lower() in LABEL_NAMES), None)
        return as_rows(
            list(self.rows[column]) if column else [self._split(x)[1] for x in self._items()]
        )

    def _label_reader(
        self, labels: list[Any], known: Labels, takes_masks: bool
    ) -> Callable[[Any], Any]:
        """What turns the labels that are masks, in any form, into the form that the head takes."""
        first = labels[0]
        reads_paths = is_picture_path(first)
        is_volume = getattr(first, "ndim", 0) > 2
        if is_volume and first.shape == getattr(self._first_input(), "shape", ())[:-1]:
            return plain  # for the features of a volume, whose labels have no channels
        if reads_paths and not takes_masks:
            # Classes may be named like files too, but then they repeat, and no file has the name.
            are_files = Path(first).is_file() or len(set(map(str, labels))) == len(labels)
            is_first_fit = not known.classes and not known.shape_is_known
            item = self._first_input()
            has_grid = bool(self._place(item)) if self._place else getattr(item, "ndim", 0) == 3
            reads_paths = are_files and is_first_fit and has_grid
        has_one_class = known.has_classes and not known.depth()
        return partial(read_label, has_one_class=has_one_class, reads_paths=reads_paths)

    def _first_input(self) -> Any:
        return self._split(next(self._items()))[0]


class _Columns:
    """A mapping of equally long columns, as rows."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self.columns = {
            name: as_array(values) if hasattr(values, "to_numpy") else values
            for name, values in columns.items()
        }
        lengths = {name: len(x) if hasattr(x, "__len__") else 1 for name, x in self.columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The inputs' columns must be equally long, but they have {lengths}.")
        self.length = next(iter(lengths.values()), 0)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {name: values[index] for name, values in self.columns.items()}


def _array_rows(array: Any, is_one: IsOne) -> Any:
    if holds_raw_inputs(array):
        return _Columns({str(name): array[name] for name in array.columns})
    if not isinstance(array, Tensor):
        array = as_array(array)
    if isinstance(array, np.ndarray) and array.dtype.kind in "OUS":
        return array if array.ndim > 1 else np.atleast_1d(array).tolist()
    if array.ndim == 0:
        raise ValueError("A single number is not an input; pass an array with one row per input.")
    return array[None] if len(array) and is_one(array.shape) else array


def _mapping_rows(inputs: Mapping[str, Any], is_one: IsOne) -> Any:
    first: Any = next((v for name, v in inputs.items() if str(name).lower() not in LABEL_NAMES), [])
    if isinstance(first, list | tuple) and first and isinstance(first[0], Number):
        first = np.asarray(first)
    is_array = isinstance(first, np.ndarray | Tensor) and np.dtype(object) != first.dtype
    single = (
        isinstance(first, str | bytes | os.PathLike | Image.Image | Mapping)
        or is_encoded_image(inputs)
        or isinstance(inputs.get("sampling_rate"), Number)
        or (is_array and len(first) > 0 and not isinstance(first[0], str) and is_one(first.shape))
    )
    return [inputs] if single else _Columns(inputs)


def _could_carry_label(item: Any) -> bool:
    """Whether a list's item may hold its own label. Two strings do not: they may be two texts."""
    is_pair = (
        isinstance(item, tuple) and len(item) == 2 and (item[1] is None or np.isscalar(item[1]))
    )
    return isinstance(item, Mapping) or (is_pair and not np.isscalar(item[0]))


def _has_label_slot(item: Any) -> bool:
    """Whether an item has a place for a label, even if that holds None."""
    if isinstance(item, Mapping):
        return any(str(name).lower() in LABEL_NAMES for name in item)
    return _split(item)[0] is not item and len(item) == 2


def _split(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        name = next((name for name in item if str(name).lower() in LABEL_NAMES), None)
        return {key: value for key, value in item.items() if key != name}, item.get(name)
    is_pair = isinstance(item, tuple) or (
        isinstance(item, list) and len(item) in (1, 2) and not isinstance(item[0], Number | str)
    )
    if not is_pair:
        return item, None
    if len(item) > 2:
        raise ValueError(
            f"A data set's item has {len(item)} parts. Return (input, label), or a dict of the "
            'backbone\'s arguments and "label".'
        )
    return item[0], item[1] if len(item) == 2 else None


def _unbatch(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        columns = _Columns(
            {k: _unbatch(v) if isinstance(v, Mapping) else v for k, v in batch.items()}
        )
        return [columns[index] for index in range(len(columns))]
    if isinstance(batch, list | tuple) and batch:
        has_columns = isinstance(batch[0], Tensor | np.ndarray | list | tuple) or (
            isinstance(batch[0], Mapping) and len(batch) == 2 and not isinstance(batch[1], Mapping)
        )
        if has_columns:
            parts = [_unbatch(part) if isinstance(part, Mapping) else part for part in batch]
            if len({len(part) for part in parts}) == 1:
                return list(zip(*parts, strict=True))
    return list(batch)
