"""The methods that a head, a model and an ensemble share once they are fitted."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Self

from torch import nn

from natpn_head.calibration import Calibration
from natpn_head.calibration.drift import Drift
from natpn_head.encoding.batches import Pass
from natpn_head.evaluation import Evaluation
from natpn_head.labels import Label
from natpn_head.prediction import Prediction
from natpn_head.review.results import Discovery, Explanations, Selection
from natpn_head.verbs.calibrate import calibrate
from natpn_head.verbs.evaluate import evaluate
from natpn_head.verbs.predict import drift, predict
from natpn_head.verbs.review import discover, explain, select
from natpn_head.verbs.save import push_to_hub, save
from natpn_head.verbs.scorers import Scorer


class Predictor(nn.Module, ABC):
    """Each method hands a scorer to the function of the same name in `verbs`."""

    task: str

    @abstractmethod
    def _scorer(self) -> Scorer:
        """Raises before `fit`."""

    @abstractmethod
    def _set_calibration(self, calibration: Calibration) -> None: ...

    @property
    def classes(self) -> list[Label] | None:
        """The labels, in the order of the columns of `probs`; None where there are no classes.

        >>> head.classes
        ['high', 'low']
        """
        labels = self._scorer().labels
        return list(labels.classes) if labels.has_classes else None

    @property
    def family(self) -> str:
        """The name of the target's distribution, such as "poisson" or "negative_binomial".

        >>> head.family
        'categorical'
        """
        return self._scorer().family.name

    @property
    def guarantees(self) -> dict[str, float | None] | None:
        """The rates that `calibrate` guarantees; None before it, and once they are void.

        >>> head.calibrate(fresh_features).guarantees
        {'false_alarm': 0.05, 'max_error': None}
        """
        return self._scorer().guarantees()

    def predict(
        self, inputs: Any, *, batch_size: int | None = None, progress: bool = True
    ) -> Prediction:
        """Gives one row per input, in order, without gradients.

        Args:
            inputs: One input, or a list, array, frame, data set or loader of them.
            batch_size: The most inputs per pass of the backbone. The default of `predict` is 32,
                or on a CPU as many short texts as make 2,048 tokens.
            progress: Whether to show a progress bar on standard error.

        >>> head.predict([[3, 3, 3, 3], [30, -30, 30, -30]]).decision
        ['accept', 'unfamiliar']
        """
        run = Pass(32 if batch_size is None else batch_size, progress, fills=batch_size is None)
        return predict(self._scorer(), inputs, run)

    def calibrate(
        self,
        inputs: Any,
        labels: Any = None,
        *,
        groups: Any = None,
        false_alarm: float = 0.05,
        max_error: float | None = None,
        batch_size: int = 32,
        progress: bool = True,
    ) -> Self:
        """Sets the thresholds on fresh rows, with guarantees for inputs drawn like them.

        Args:
            inputs: Familiar inputs that `fit` never saw.
            labels: Theirs. `max_error`, label sets and intervals need them.
            groups: One value per input, such as its user. `max_error` and `drift` then allow for
                how alike the rows of one group are.
            false_alarm: The greatest share of familiar inputs to call "unfamiliar" or "shifted".
            max_error: The greatest error rate among accepted inputs, with 90% confidence.
            batch_size, progress: As in `predict`.

        >>> head.calibrate(fresh_features, labels, max_error=0.05).guarantees
        {'false_alarm': 0.05, 'max_error': 0.05}
        """
        run = Pass(batch_size, progress)
        found = calibrate(self._scorer(), inputs, labels, groups, false_alarm, max_error, run)
        self._set_calibration(found)
        return self

    def drift(
        self,
        inputs: Any,
        groups: Any = None,
        *,
        level: float = 0.05,
        batch_size: int = 32,
        progress: bool = True,
    ) -> Drift:
        """Tests whether a batch has moved from the calibration rows. It needs no labels.

        It also estimates the share of unfamiliar inputs in the batch, and the accuracy on it.

        Args:
            inputs: The batch, such as a day's traffic.
            groups: One value per input, such as its user, or None for an input that has none.
                Without them, rows are taken to be as related as those of `fit` or `calibrate` were.
            level: How often an unchanged batch may be called drifted.
            batch_size, progress: As in `predict`.

        >>> head.drift(fresh_features + 2).drifted
        True
        """
        return drift(self._scorer(), inputs, groups, level, Pass(batch_size, progress))

    def explain(
        self, inputs: Any, k: int = 3, *, batch_size: int = 32, progress: bool = True
    ) -> Explanations:
        """Says why each input got its decision, and which training rows are most like it.

        Args:
            inputs: As in `predict`.
            k: How many training rows to show for each.
            batch_size, progress: As in `predict`.

        >>> why = head.explain(features[:1] + 0.01)[0]
        >>> why.neighbours[0].id, why.neighbours[0].label
        (0, 'low')
        """
        return explain(self._scorer(), inputs, k, Pass(batch_size, progress))

    def discover(self, inputs: Any, *, batch_size: int = 32, progress: bool = True) -> Discovery:
        """Groups the unfamiliar inputs into candidates for new classes, the largest first.

        Args:
            inputs: Traffic as it came, familiar inputs included.
            batch_size, progress: As in `predict`.

        >>> found = head.discover(torch.cat([fresh_features, features[:40:2] + 20]))
        >>> len(found), found.groups[0], found.groups[-1]
        (1, -1, 0)
        """
        return discover(self._scorer(), inputs, Pass(batch_size, progress))

    def select(
        self, inputs: Any, n: int, *, batch_size: int = 32, progress: bool = True
    ) -> Selection:
        """Gives the positions of the inputs most worth labelling: uncertain, varied and not junk.

        Args:
            inputs: The unlabelled pool. Copies, and inputs that the head already has, come last.
            n: How many to choose.
            batch_size, progress: As in `predict`.

        >>> list(head.select([[3, 3, 3, 3], [0, 0, 0, 0], [90, -90, 90, -90]], 1))
        [1]
        """
        return select(self._scorer(), inputs, n, Pass(batch_size, progress))

    def evaluate(
        self,
        inputs: Any,
        labels: Any = None,
        unfamiliar: Any = None,
        *,
        batch_size: int = 32,
        progress: bool = True,
    ) -> Evaluation:
        """Measures the head on labelled rows, with the usual baselines beside it.

        Args:
            inputs: Familiar inputs that `fit` never saw.
            labels: Theirs. They are required, unless the inputs carry them or task="anomaly". Rows
                of a class that the head lacks count as unfamiliar.
            unfamiliar: Inputs that should be flagged. Without them, some classes are hidden.
            batch_size, progress: As in `predict`.

        >>> found = head.evaluate(fresh_features, labels, unfamiliar=10 * fresh_features)
        >>> found["accuracy"], found["auroc"]
        (1.0, 1.0)
        """
        return evaluate(self._scorer(), inputs, labels, unfamiliar, Pass(batch_size, progress))

    def save_pretrained(self, path: str | os.PathLike[str]) -> None:
        """Writes a folder that `load` opens. An interrupted save leaves the earlier one whole.

        Args:
            path: The folder. It is made if need be, and your own files in it are left alone.

        >>> head.save_pretrained("my-head")
        >>> natpn.load("my-head").classes
        ['high', 'low']
        """
        save(self._scorer(), Path(path))

    def push_to_hub(
        self, name: str, *, private: bool = True, token: str | bool | None = None
    ) -> str:
        """Uploads what `save_pretrained` writes, in one commit, and gives that commit's URL.

        Args:
            name: The repository, such as "me/my-head". It is made if need be.
            private: The files hold latents of training rows, so by default a new repository is
                private and a public one is refused. False publishes them.
            token: One that may write, if you are not logged in.

        >>> def publish():
        ...     head.push_to_hub("me/my-head")
        ...     return natpn.load("me/my-head")
        """
        return push_to_hub(self._scorer(), name, private, token)
