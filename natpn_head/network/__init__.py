"""From a reading to the posterior's update, and to the shift score."""

from natpn_head.network.anomaly import AnomalyNetwork
from natpn_head.network.answers import AnswerNetwork
from natpn_head.network.named import NamedNetwork
from natpn_head.network.posterior import NO_EVIDENCE, PosteriorNetwork
from natpn_head.network.shift import ShiftSignal

__all__ = [
    "NO_EVIDENCE",
    "AnomalyNetwork",
    "AnswerNetwork",
    "NamedNetwork",
    "PosteriorNetwork",
    "ShiftSignal",
]
