"""Lets one view that is far out be heard, however little it counts otherwise."""

from typing import Self

from torch import Tensor

from natpn_head.evidence.term import Term, Training, Views

# In deviations of held-out rows.
ALARM_FROM = 1.5


class Alarm(Term):
    name = "alarm"

    @classmethod
    def fit(cls, training: Training) -> Self:
        return cls()

    def forward(self, views: Views) -> Tensor:
        closeness: Tensor = views.near.closeness
        return (closeness + ALARM_FROM).clamp(max=0).mean(-1)

    def unit(self, held_out: Tensor) -> Tensor:
        return held_out.new_ones(())
