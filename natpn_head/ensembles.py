"""NatPE: several fitted models, whose updates are joined by Bayes' rule."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from natpn_head.calibration import Calibration
from natpn_head.encoding.gates import cannot_exit
from natpn_head.learner import Learner
from natpn_head.network import PosteriorNetwork
from natpn_head.predictor import Predictor
from natpn_head.verbs.scorers import JoinedScorer, OneScorer


def ensemble(models: Iterable[Learner]) -> "Ensemble":
    """Joins fitted models or heads of one task: evidence adds up, and weighs their predictions.

    Args:
        models: They must have the same classes, and take the same inputs.

    >>> other = natpn.NatPNHead().fit(fresh_features, labels)
    >>> natpn.ensemble([head, other]).predict([3, 3, 3, 3]).value
    ['high']
    """
    return Ensemble(models)


class Ensemble(Predictor):
    """What `ensemble` returns. The prior, the shift signal and any map are the first member's.

    >>> natpn.ensemble([head, head]).classes
    ['high', 'low']
    """

    def __init__(self, models: Iterable[Learner]) -> None:
        super().__init__()
        self._members = list(models)
        if not self._members or not all(isinstance(member, Learner) for member in self._members):
            raise ValueError("ensemble needs a list of one or more fitted models or heads.")
        self._registered = nn.ModuleList(self._members)
        self.task = self._members[0].task
        # A calibration holds only for the networks that it was made with.
        self._calibrated: tuple[list[PosteriorNetwork], Calibration | None] = ([], None)
        self._scorer()

    def __getattr__(self, name: str) -> Any:
        if name in ("update", "remove_labels", "audit", "relabel", "rename_labels", "forget"):
            raise AttributeError(f"An ensemble has no rows of its own. Call {name} on each member.")
        return super().__getattr__(name)

    def _scorer(self) -> JoinedScorer:
        members = [member._scorer() for member in self._members]
        networks, calibration = self._calibrated
        _check_agreement(members)
        if calibration is None or networks != [member.state.network for member in members]:
            calibration = Calibration.joined([member.calibration for member in members])
            self._set_calibration(calibration)
        return JoinedScorer(members, calibration)

    def _set_calibration(self, calibration: Calibration) -> None:
        self._calibrated = ([member._state().network for member in self._members], calibration)


def _check_agreement(members: list[OneScorer]) -> None:
    for member in members:
        member.family.require_own_head("an ensemble")
        if member.state.cascade is not None:
            raise cannot_exit("is not for an ensemble, whose members must all answer")
    described = [
        (m.family.name, m.labels.classes, m.labels.shape, m.layout.feature_axes) for m in members
    ]
    for index, own in enumerate(described):
        if own != described[0]:
            raise ValueError(
                f"Members 0 and {index} differ in task, family or classes: {described[0][:3]} "
                f"against {own[:3]}. Fit all of them on the same labels, in the same way."
            )
    if len({tuple(member.state.columns) for member in members if member.state.columns}) > 1:
        raise ValueError("The members were fitted on other columns, or in another order. Use one.")
    if len({tuple(member.labels.names) for member in members if member.labels.names}) > 1:
        raise ValueError("The members number their classes or targets differently. Use one order.")
