"""The methods that fit, shared by `NatPNHead` and `NatPNModel`. Each swaps in a new state."""

import os
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from natpn_head.basics.notices import warn
from natpn_head.calibration import Calibration
from natpn_head.config import HeadConfig
from natpn_head.data.frames import feature_columns
from natpn_head.encoding.batches import Pass
from natpn_head.encoding.encoder import Encoder
from natpn_head.families import families_for
from natpn_head.fitting.context import Context
from natpn_head.labels import Label
from natpn_head.labels.grades import checked_order
from natpn_head.predictor import Predictor
from natpn_head.review.results import Audit
from natpn_head.saving.migrations import migrate_state_dict
from natpn_head.state import FitState
from natpn_head.verbs import together
from natpn_head.verbs.audit import audit
from natpn_head.verbs.correct import forget, relabel, rename_labels
from natpn_head.verbs.fit import Request, fit
from natpn_head.verbs.refresh import refresh
from natpn_head.verbs.scorers import OneScorer
from natpn_head.verbs.update import remove_labels, update


class Learner(Predictor):
    """What can be fitted: an encoder and one state, `_head`. Users' state dicts hold that name."""

    # Trainer would otherwise skip its division by the number of accumulation steps.
    accepts_loss_kwargs = False

    def __init__(self, task: str, config: HeadConfig | None, order: Any = None) -> None:
        super().__init__()
        if config is not None and not isinstance(config, HeadConfig):
            raise ValueError(f"config is a {type(config).__name__}; pass a HeadConfig.")
        families_for(task)  # raises if it is unknown
        self.task, self.head_config = task, config or HeadConfig()
        self._head: FitState | None = None
        self._order: list[Label] | None = None
        if order is not None:
            self.order = order

    @property
    def order(self) -> list[Label] | None:
        """For task="ordinal", the grades from low to high; None where numbers give their own order.

        To teach a grade that it lacks, set it to a longer list before `update`.

        >>> graded = natpn.NatPNHead("ordinal", order=["low", "high"]).fit(features, labels)
        >>> graded.order = ["low", "high", "top"]
        >>> graded.update(features + 20, ["top"] * len(features)).classes
        ['low', 'high', 'top']
        """
        own = self._order or (None if self._head is None else self._head.labels.order)
        return own and list(own)

    @order.setter
    def order(self, order: Any) -> None:
        if not families_for(self.task)[0].is_ordered:
            raise ValueError('order= is for task="ordinal"; leave it out.')
        self._order = checked_order(order)

    @abstractmethod
    def _encoder(self) -> Encoder: ...

    def fit(
        self,
        inputs: Any = None,
        labels: Any = None,
        *,
        names: Any = None,
        groups: Any = None,
        ids: Any = None,
        unfamiliar: Any = None,
        train_backbone: bool | int = False,
        batch_size: int = 32,
        cache_dir: str | os.PathLike[str] | None = None,
        progress: bool = True,
    ) -> Self:
        """Fits from scratch; with a frozen backbone, in one pass over the inputs.

        Under torchrun, call `fit`, `update` and `refresh` in every process, with all the rows.
        The processes share the backbone's work, and all end with rank 0's weights and head.

        Args:
            inputs: A list, array, frame, data set or loader.
            labels: One per input, unless the inputs carry them or the classifier is kept. None for
                task="anomaly", whose inputs are all good examples.
            names: The classes' names, {label: description}, or True for the labels' own words.
                With them, `inputs` may have no labels and hold other topics too, or be left out.
            groups: One value per input, such as its author. A group is held out together.
            ids: A string or an integer per input, by which `explain`, `audit`, `relabel` and
                `forget` know it. By default a Series' or a frame's index, else the row's number.
            unfamiliar: Examples of inputs that must be refused. They never become a class.
            train_backbone: True to train all of the backbone, or a number of its last blocks.
            cache_dir: A folder from which a killed fit resumes.
            batch_size, progress: As in `predict`.

        >>> natpn.NatPNHead().fit(features, labels).predict([3, 3, 3, 3]).value
        ['high']
        """

        def fitted(run: Pass) -> FitState:
            encoder, columns = self._encoder(), feature_columns(rows, labels)
            context = Context(self.task, self.head_config, encoder.device, encoder.dtype, progress)
            given = {"labels": labels, "groups": groups, "ids": ids, "unfamiliar": unfamiliar}
            given |= {"names": _given(names), "order": self._order}
            source = encoder.source(rows, columns)
            request = Request(source, run, train_backbone=train_backbone, columns=columns, **given)
            return fit(encoder, self._head, context, request)

        rows = [] if inputs is None else inputs
        folder = None if cache_dir is None else Path(cache_dir).expanduser()
        run = Pass(batch_size, progress, cache_dir=folder)
        return self._together("fit", fitted, run, train_backbone)

    def update(
        self,
        inputs: Any = None,
        labels: Any = None,
        *,
        names: Any = None,
        groups: Any = None,
        ids: Any = None,
        unfamiliar: Any = None,
        batch_size: int = 32,
        progress: bool = True,
    ) -> Self:
        """Adds rows, and any new classes, without the old inputs. It voids the guarantees.

        A new row replaces at most one remembered row, and a warning says how many were replaced.

        Args:
            inputs: The new inputs. Without ids, one that the head has once takes its new label.
            labels, groups: As in `fit`. A head with names also takes inputs without labels.
            names: As in `fit`. They replace those that their classes had, and may add classes.
            ids: As in `fit`. A row replaces the one that has its id; under a new id it is added.
            unfamiliar: More inputs that must be refused. With them, `inputs` may be empty, and
                then `ids` and `groups` are theirs, for `forget`.
            batch_size, progress: As in `predict`.

        >>> head.update(features + 20, ["far"] * len(features)).classes
        ['high', 'low', 'far']
        """
        given = {"labels": labels, "groups": groups, "ids": ids, "unfamiliar": unfamiliar}
        rows, run = [] if inputs is None else inputs, Pass(batch_size, progress)
        return self._again(update, rows, run, names=_given(names), order=self._order, **given)

    def remove_labels(self, labels: Any) -> Self:
        """Forgets some classes, so that their inputs are unfamiliar again.

        Args:
            labels: One label, or several.

        >>> head.update(features + 20, ["far"] * len(features)).remove_labels("low").classes
        ['high', 'far']
        """
        self._head = remove_labels(self._scorer(), labels)
        return self

    def relabel(self, changes: Any) -> Self:
        """Corrects the labels of training rows and fits again, without their inputs.

        Args:
            changes: A dict from a row's id to its new label, which may be a new class. Per token or
                pixel, each key is (id, location).

        >>> head.relabel({0: "other", 2: "other"}).classes
        ['high', 'low', 'other']
        """
        self._head = relabel(self._scorer(), changes, self._order)
        return self

    def rename_labels(self, changes: Any) -> Self:
        """Renames classes. Two that get the same name are merged, which voids the guarantees.

        Args:
            changes: A dict from old names to new ones.

        >>> head.rename_labels({"high": "up"}).classes
        ['up', 'low']
        """
        self._head = rename_labels(self._scorer(), changes)
        self._order = self._order and self._head.labels.order
        return self

    def forget(self, ids: Any = None, groups: Any = None) -> Self:
        """Drops training rows and strays, and fits again. Save over the old folder to clear that too.

        It warns where a trace may stay, as in a backbone that was trained.

        Args:
            ids: One row's id, or several.
            groups: One group, or several, as given to `fit` or `update`. 3, 3.0 and "3" are one.

        >>> len(head.forget(ids=[0, 1]).audit())
        98
        """
        self._head = forget(self._scorer(), ids, groups)
        return self

    def audit(self) -> Audit:
        """Ranks the training rows, the most suspect first, by fits that did not see them.

        >>> head.relabel({0: "high"}).audit()[0].suggestion
        'low'
        """
        return audit(self._scorer())

    def refresh(
        self,
        inputs: Any,
        labels: Any = None,
        *,
        groups: Any = None,
        batch_size: int = 32,
        progress: bool = True,
    ) -> Self:
        """Fits the density and the thresholds again after your own training; the decoder stays.

        Args:
            inputs: Familiar inputs of every class, some of which were not trained on.
            labels: Theirs. After training the backbone, a later `update` needs them.
            groups: As in `fit`.
            batch_size, progress: As in `predict`.

        >>> head.refresh(fresh_features, labels).predict([3, 3, 3, 3]).decision
        ['accept']
        """
        run = Pass(batch_size, progress)
        return self._again(refresh, inputs, run, labels=labels, groups=groups)

    def _again(
        self, verb: Callable[[OneScorer, Request], FitState], inputs: Any, run: Pass, **given: Any
    ) -> Self:
        """Runs a verb that reads more inputs for the present head."""

        def fitted(shared: Pass) -> FitState:
            scorer = self._scorer()
            return verb(scorer, Request(scorer.source(inputs), shared, **given))

        return self._together(verb.__name__, fitted, run)

    def _together(
        self, name: str, verb: Callable[[Pass], FitState], run: Pass, trains: bool | int = False
    ) -> Self:
        """Runs a verb that reads inputs. Several processes start from rank 0's model, and end on it."""
        encoder = self._encoder()
        if (team := encoder.team(name)).size == 1:
            self._head = verb(run)
            return self
        call = {"verb": name, "task": self.task, **vars(self.head_config)}
        call |= {"train_backbone": repr(trains), "batch_size": run.batch_size if trains else None}
        together.require_same_call(team, call)
        together.take_first_weights(team, encoder)
        own, self._head = self._head, together.first_state(team, self._head, encoder)
        if own is not None and own is not self._head and name != "fit":
            warn(f"This process had another head than rank 0, whose head {name} now starts from.")
        state = verb(replace(run, team=team))
        together.require_same_weights(team, encoder)
        # Devices that round differently fit different heads to the same rows.
        self._head = together.first_state(team, state, encoder)
        return self

    def _state(self) -> FitState:
        if self._head is None:
            raise RuntimeError("This head is not fitted yet. Call fit first, or load a saved one.")
        return self._head

    def _scorer(self) -> OneScorer:
        return OneScorer(self._encoder(), self._state(), self.task, self.head_config)

    def _set_calibration(self, calibration: Calibration) -> None:
        self._head = self._state().replace(calibration=calibration)

    def _load_from_state_dict(self, saved: dict[str, Any], prefix: str, *others: Any) -> None:
        if self._head is not None:
            migrate_state_dict(saved, f"{prefix}_head.", self._head)
        super()._load_from_state_dict(saved, prefix, *others)


def _given(names: Any) -> Any:
    return None if names is False else names
