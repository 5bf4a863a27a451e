"""log n(x), as a weighted sum of terms. A new term is a file and a line in `TERMS`."""

from natpn_head.evidence import format_1
from natpn_head.evidence.alarm import Alarm
from natpn_head.evidence.budgets import BUDGETS
from natpn_head.evidence.closeness import Closeness
from natpn_head.evidence.cosine import Cosine
from natpn_head.evidence.latent import LatentDensity
from natpn_head.evidence.length import Length
from natpn_head.evidence.logits import Logits
from natpn_head.evidence.strays import KnownStrays
from natpn_head.evidence.subspace import Subspace
from natpn_head.evidence.term import Term, Training, Views
from natpn_head.evidence.vote import Vote
from natpn_head.evidence.weighted_sum import Evidence

__all__ = ["BUDGETS", "TERMS", "Evidence", "Term", "Training", "Views", "format_1"]

TERMS: list[type[Term]] = [
    LatentDensity,
    Closeness,
    Alarm,
    Cosine,
    Vote,
    Subspace,
    Logits,
    Length,
    KnownStrays,
]
