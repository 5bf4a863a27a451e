"""n(x) = N · p(z), where z has a gap for each term. A new term is a file and a line in `TERMS`."""

from natpn_head.evidence import retired
from natpn_head.evidence.alarm import Alarm
from natpn_head.evidence.bearing import Bearing
from natpn_head.evidence.budgeted import Evidence
from natpn_head.evidence.budgets import BUDGETS
from natpn_head.evidence.closeness import Closeness
from natpn_head.evidence.cosine import Cosine
from natpn_head.evidence.discriminant import Discriminant
from natpn_head.evidence.isolation import Isolation
from natpn_head.evidence.length import Length, Size
from natpn_head.evidence.logits import Logits
from natpn_head.evidence.strays import KnownStrays
from natpn_head.evidence.subspace import Subspace
from natpn_head.evidence.term import Term, Training, Views
from natpn_head.evidence.vote import Vote
from natpn_head.evidence.weighted_sum import WeightedSum

__all__ = ["BUDGETS", "TERMS", "Evidence", "Term", "Training", "Views", "WeightedSum", "retired"]

TERMS: list[type[Term]] = [
    Closeness,
    Alarm,
    Isolation,
    Cosine,
    Bearing,
    Vote,
    Subspace,
    Discriminant,
    Logits,
    Size,
    Length,
    KnownStrays,
]
