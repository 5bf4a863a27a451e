"""log n(x), as a weighted sum of terms. A new term is a file and a line in `TERMS`."""

from natpn_head.evidence.budgets import BUDGETS
from natpn_head.evidence.contrast import Contrast
from natpn_head.evidence.latent import LatentDensity
from natpn_head.evidence.length import Length
from natpn_head.evidence.logits import Logits
from natpn_head.evidence.neighbours import Directions, Neighbours
from natpn_head.evidence.term import Term, Training, Views
from natpn_head.evidence.weighted_sum import Evidence

__all__ = ["BUDGETS", "TERMS", "Evidence", "Term", "Training", "Views"]

TERMS: list[type[Term]] = [
    LatentDensity,
    Neighbours,
    Directions,
    Contrast,
    Logits,
    Length,
]
