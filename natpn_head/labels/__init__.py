"""Checks users' labels, turns them into target tensors, and gives them back as they came."""

from natpn_head.labels.absent import NoLabels
from natpn_head.labels.base import Label, Labels, as_rows
from natpn_head.labels.classes import ClassLabels, LabelSets
from natpn_head.labels.grades import Grades
from natpn_head.labels.numbers import Angles, Counts, Directions, RealTargets
from natpn_head.labels.verdicts import Verdicts

__all__ = [
    "Angles",
    "ClassLabels",
    "Counts",
    "Directions",
    "Grades",
    "Label",
    "LabelSets",
    "Labels",
    "NoLabels",
    "RealTargets",
    "Verdicts",
    "as_rows",
]
