"""What `predict` returns."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from natpn_head.basics.limits import share
from natpn_head.basics.notices import require, warn
from natpn_head.basics.text_table import format_table
from natpn_head.calibration import DECISIONS, Calibration
from natpn_head.data.answers import unpacked_answers
from natpn_head.data.column import Column
from natpn_head.data.placements import Placement
from natpn_head.data.rows import Arranged
from natpn_head.families.base import Family
from natpn_head.labels import Label, Labels
from natpn_head.layouts.base import plain_locations, unpadded
from natpn_head.layouts.grid import per_pixel
from natpn_head.layouts.items import items_of

PRINTED_ROWS = 10


class Prediction:
    """One row per input, on the CPU. Indexing gives another `Prediction`, even of one row.

    Per token or pixel, tensors have more leading dimensions and are padded: `mask` marks the real
    positions, and lists leave the others out. docs/predictions.md says what each field is for.

    >>> p = head.predict([[3, 3, 3, 3], [30, -30, 30, -30]])
    >>> p[p.decision == "accept"].value
    ['high']
    """

    def __init__(
        self,
        scores: Arranged,
        labels: Labels,
        family: Family,
        calibration: Calibration,
        index: Any = None,
    ) -> None:
        self._scores, self._labels, self._index = scores, labels, index
        self._family, self._calibration = family, calibration

    def __len__(self) -> int:
        return len(self._scores)

    def __getitem__(self, index: Any) -> "Prediction":
        if isinstance(index, bool | np.bool_):
            raise TypeError("Index with a position, a slice, or a mask with one entry per row.")
        if isinstance(index, int | slice):  # a range, so that the cost does not grow with the rows
            index = np.array(range(len(self))[index], dtype=int)
        else:
            index = index.cpu().numpy() if isinstance(index, Tensor) else index
            index = np.arange(len(self))[index]
        rows = np.atleast_1d(index)
        scores = self._scores.take(torch.from_numpy(rows))
        kept = rows if self._index is None else self._index[rows]
        return Prediction(scores, self._labels, self._family, self._calibration, kept)

    def __iter__(self) -> Iterator["Prediction"]:
        return (self[index] for index in range(len(self)))

    @cached_property
    def value(self) -> Any:
        """A list of the predicted labels or of the model's own answers, or a tensor of means.

        >>> p.value[0], (p.value == "high")[0].item()
        ('high', True)
        """
        self._family.require_target("value")
        if (answers := self._scores.answers) is not None:
            return Column(answer.value for answer in unpacked_answers(answers))
        decoded = self._labels.decode(self._scores.value)
        return decoded if isinstance(decoded, Tensor) else self._column(decoded)

    @cached_property
    def items(self) -> "Prediction":
        """A `Prediction` with a row per entity, word, box, token or cell; for other heads, per input.

        >>> len(segmented.items) == segmented.mask.sum()
        tensor(True)
        """
        own = self._calibration
        if self._scores.part_mask is not None and self._scores.part_mask.any():
            own = own.of_parts()
        return Prediction(items_of(self._scores), self._labels, self._family, own)

    @property
    def owner(self) -> Tensor:
        """Of `items`, each one's input, as a position in the prediction that they came from.

        >>> p.items.owner
        tensor([0, 1])
        """
        return torch.arange(len(self)) if self._scores.owners is None else self._scores.owners

    @cached_property
    def location(self) -> list[Any]:
        """Where each row lies in its input: (start, end) characters, a box, an index or None.

        >>> segmented.items.location[0]
        (0, 0)
        """
        if (answers := self._scores.answers) is not None:
            return [answer.location for answer in unpacked_answers(answers)]
        return plain_locations(self._scores.locations, len(self))

    @property
    def classes(self) -> list[Label] | None:
        """The labels of the columns of `probs`; None where the target has no classes.

        >>> p.classes
        ['high', 'low']
        """
        return list(self._labels.classes) if self._labels.has_classes else None

    @cached_property
    def probs(self) -> Tensor | None:
        """(..., C) posterior mean; None where the target has no classes.

        >>> p.probs.round(decimals=1)[1]
        tensor([0.5000, 0.5000])
        """
        return self._family.probs(self._scores.estimate, self.log_evidence)

    @cached_property
    def confidence(self) -> Tensor | None:
        """The posterior probability that `value` is right; None where the target is a number.

        >>> p.confidence > 0.9
        tensor([ True, False])
        """
        return self._family.confidence(self._scores.estimate, self.log_evidence, self._scores.value)

    @cached_property
    def aleatoric(self) -> Tensor:
        """The entropy of the target distribution at the decoder's output: the target's own noise.

        >>> p.aleatoric[0] < 0.1
        tensor(True)
        """
        self._family.require_target("aleatoric")
        return self._family.total(self._family.target_entropy(self._scores.estimate))

    @cached_property
    def epistemic(self) -> Tensor:
        """The entropy of the posterior: how little the head knows here.

        >>> p.epistemic[0] < p.epistemic[1]
        tensor(True)
        """
        self._family.require_target("epistemic")
        return self._family.total(self.posterior.entropy())

    @property
    def log_evidence(self) -> Tensor:
        """log n(x); higher is more familiar. A relative score, not a count of rows.

        >>> p.log_evidence > 0
        tensor([ True, False])
        """
        return self._scores.log_evidence

    @cached_property
    def familiarity(self) -> Tensor:
        """A p-value: about 5% of familiar inputs are at or under 0.05.

        >>> p.familiarity <= 0.05
        tensor([False,  True])
        """
        return self._calibration.familiarity(self._scores)

    @cached_property
    def decision(self) -> list[Any]:
        """Per row, "accept", "unfamiliar", "shifted" or "ambiguous". `==` gives a boolean each.

        >>> p.decision, p.decision == "accept"
        (['accept', 'unfamiliar'], array([ True, False]))
        """
        confidence = self.confidence if self._calibration.has_confidence_floor() else None
        codes = self._calibration.decide(self._scores, confidence)
        return self._column(np.array(DECISIONS)[codes.numpy()].tolist())

    @cached_property
    def anomaly_map(self) -> list[Tensor] | None:
        """For task="anomaly" on pictures, one (height, width) map each, of its own size; else None.

        Higher is more unusual, and about one good picture in twenty has a spot above 1. The maps
        are drawn when first asked for, so with many large pictures use `p[i].anomaly_map[0]`.

        >>> inspected.anomaly_map[0].shape
        torch.Size([40, 60])
        """
        maps, placements = self._scores.patch_map, self._scores.placements
        if maps is None:
            return None
        placed = map(Placement.unpacked, [] if placements is None else placements)
        return [own.drawn(cells[grid]) for cells, (own, grid) in zip(maps, placed, strict=True)]

    def at_picture_size(self) -> "Prediction":
        """Gives a per-pixel prediction at the pictures' own sizes, not on the latent's grid.

        `mask` marks each picture's pixels, but for any that preprocessing cropped away. Every
        field grows with the pixels, so with many large pictures use `p[i].at_picture_size()`.

        >>> segmented.at_picture_size().familiarity.shape
        torch.Size([1, 40, 60])
        """
        scores = self._scores
        if scores.mask is None or (len(self) and scores.placements is None):
            raise ValueError(
                "at_picture_size is for a model that predicts per pixel of a picture, once. "
                'For task="anomaly", anomaly_map already has that size.'
            )
        if len(self):
            pictures = map(scores.take, range(len(self)))
            scores = Arranged.join([per_pixel(picture, self._family) for picture in pictures])
        return Prediction(scores, self._labels, self._family, self._calibration, self._index)

    @property
    def mask(self) -> Tensor | None:
        """Per token or pixel, which positions are real and not padding; else None.

        >>> p.mask is None
        True
        """
        return self._scores.mask

    @property
    def truncated(self) -> Tensor:
        """Per row, whether the input was longer than the model takes, and was cut.

        >>> p.truncated
        tensor([False, False])
        """
        return self._scores.truncated

    @cached_property
    def posterior(self) -> Any:
        """A `torch.distributions` object over the parameters of the target's distribution.

        >>> p.posterior.concentration[1].round()
        tensor([1., 1.])
        """
        return self._family.posterior(self._scores.estimate, self.log_evidence)

    @cached_property
    def predictive(self) -> Any:
        """A `torch.distributions` object over the target.

        >>> p.predictive.probs[1]
        tensor([0.5000, 0.5000])
        """
        self._family.require_target("predictive")
        return self.posterior.predictive()

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """Gives (low, high), between which a real, counted or angular target lies.

        For a direction it gives a cone instead, as (axis, half-angle in radians).

        Args:
            level: The share of familiar inputs whose target it holds.

        >>> sums = natpn.NatPNHead("regression").fit(features, features.sum(1))
        >>> [round(end.item()) for end in sums.predict([3, 3, 3, 3]).interval(0.9)]
        [12, 12]
        """
        self._family.require_target("interval")
        if self._labels.has_classes:
            raise ValueError("Classes have no interval; use label_sets(level).")
        if (bound := self._calibration.conformal_bound(level)) is not None:
            return self._family.conforming(self.predictive, bound)
        low, high = self.predictive.central(torch.tensor((1 - level) / 2).double())
        return low, high

    def credible_interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """Gives (low, high), between which a head fitted on many more rows would answer.

        It is about the predicted class's probability, each label's for multi-label, or the mean.
        It narrows as the head gets more rows, and widens away from them. For a direction it is a
        cone, as in `interval`.

        Args:
            level: For how many inputs it should hold that answer.

        >>> low, high = p.credible_interval(0.9)
        >>> high - low > 0.5
        tensor([False,  True])
        """
        self._family.require_target("credible_interval")
        family, scores = self._family, self._scores
        standard_error = self._calibration.standard_error
        level = share("level", level)
        if standard_error is None:
            warn(
                "This head has not measured how much its fits disagree, so these intervals are too "
                "narrow. A kept classifier and the paper's recipe never do; for a head saved in "
                "format 1, call update."
            )
        centre = family.opened(scores.estimate, self.log_evidence, scores.value)
        prior_share = (family.log_prior_evidence - self.log_evidence).sigmoid()
        prior_share = prior_share[..., None] if family.each else prior_share
        variance = prior_share * family.prior_deviation() ** 2
        variance = variance if standard_error is None else variance + standard_error**2
        return family.credible(centre, variance.sqrt().to(centre.dtype), level)

    def label_sets(self, level: float = 0.9) -> list[Any]:
        """Gives each row's possible labels, the likeliest first.

        Args:
            level: The share of familiar inputs whose true label is among them.

        >>> [len(labels) for labels in p.label_sets(0.9)]
        [1, 2]
        """
        self._family.require_target("label_sets")
        inside = self._calibration.set_members(self._family, self._scores, level)
        # By the estimate, which still ranks the labels where the prior has flattened `probs`.
        log_chances = self._scores.estimate
        log_chances = log_chances if log_chances.ndim == inside.ndim else log_chances[..., 0]
        order = log_chances.argsort(dim=-1, descending=True, stable=True)
        return self._trimmed(self._named(order.numpy(), inside.gather(-1, order).numpy()))

    def to_records(self) -> list[dict[str, Any]]:
        """Gives one plain dict per row, ready for JSON or a data frame.

        >>> p.to_records()[0]["decision"]
        'accept'
        """
        columns = self._recorded()
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def to_pandas(self) -> Any:
        """Gives the records and `truncated` as a data frame, under the index that the inputs had.

        >>> import pandas as pd
        >>> inputs = pd.DataFrame([[3, 3, 3, 3]], index=["first"])
        >>> head.predict(inputs).to_pandas().loc["first", "value"]
        'high'
        """
        columns = {name: list(x) for name, x in self._recorded().items()}
        columns["truncated"] = self.truncated.tolist()
        return require("pandas", "pandas").DataFrame(columns, index=self._index)

    def __repr__(self) -> str:
        shown = self[:PRINTED_ROWS]._columns(["value", "confidence", "familiarity", "decision"])
        shown = self[:PRINTED_ROWS]._places() | shown
        table = format_table(list(shown), list(zip(*shown.values(), strict=True)))
        return table + (f"\n… {len(self)} rows" if len(self) > PRINTED_ROWS else "")

    def _recorded(self) -> dict[str, list[Any]]:
        """The columns of the records. An answer that has parts lists theirs as "items"."""
        columns, answers = (
            self._places() | self._columns(self._family.recorded),
            self._scores.answers,
        )
        if answers is not None and any(x.parts is not None for x in unpacked_answers(answers[:1])):
            columns["items"] = [[] for _ in range(len(self))]
            for own in self.items.to_records():
                shown = {
                    name: own[name] for name in ("value", "location", "confidence", "decision")
                }
                columns["items"][own["owner"]].append(shown)
        return columns

    def _places(self) -> dict[str, list[Any]]:
        """The columns that say where the rows lie, if they lie within inputs."""
        places = {} if self._scores.owners is None else {"owner": self.owner.tolist()}
        has_any = any(own is not None for own in self.location)
        return places | ({"location": self.location} if has_any else {})

    def _columns(self, names: Iterable[str]) -> dict[str, list[Any]]:
        """Those of these fields that the target has, as plain lists."""
        names = [name for name in names if name in self._family.recorded]
        columns = {name: getattr(self, name) for name in names}
        return {
            name: self._trimmed(column.tolist()) if isinstance(column, Tensor) else column
            for name, column in columns.items()
            if column is not None
        }

    def _interval_records(self) -> list[dict[str, Any]]:
        """Each row's 90% interval, as the columns of a table."""
        cells = (column.tolist() for column in self._family.interval_cells(*self.interval(0.9)))
        names = self._family.interval_columns
        return [dict(zip(names, row, strict=True)) for row in zip(*cells, strict=True)]

    def _named(self, order: np.ndarray, inside: np.ndarray) -> list[Any]:
        if order.ndim > 1:
            return [self._named(*row) for row in zip(order, inside, strict=True)]
        return [self._labels.classes[index] for index in order[inside]]

    def _column(self, nested: list[Any]) -> Column:
        return Column(self._trimmed(nested), depth=self.log_evidence.ndim)

    def _trimmed(self, nested: list[Any]) -> list[Any]:
        return unpadded(nested, None if self.mask is None else self.mask.numpy())
