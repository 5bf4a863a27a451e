"""Target families. A new one is a file and a line in `FAMILIES`."""

from natpn_head.basics.choices import check_choice
from natpn_head.families.base import Family, Posterior
from natpn_head.families.bernoulli import BernoulliFamily
from natpn_head.families.categorical import CategoricalFamily
from natpn_head.families.correctness import CorrectnessFamily
from natpn_head.families.negative_binomial import NegativeBinomialFamily
from natpn_head.families.no_target import NoTargetFamily
from natpn_head.families.normal import NormalFamily
from natpn_head.families.ordinal import OrdinalFamily
from natpn_head.families.poisson import PoissonFamily
from natpn_head.families.von_mises import VonMisesFamily
from natpn_head.families.von_mises_fisher import VonMisesFisherFamily

__all__ = ["FAMILIES", "Family", "Posterior", "families_for"]

_ALL: list[type[Family]] = [
    CategoricalFamily,
    BernoulliFamily,
    OrdinalFamily,
    NormalFamily,
    PoissonFamily,
    NegativeBinomialFamily,
    VonMisesFamily,
    VonMisesFisherFamily,
    NoTargetFamily,
    CorrectnessFamily,
]
FAMILIES = {family.name: family for family in _ALL}


def families_for(task: str, preferred: str = "auto") -> list[type[Family]]:
    """The families that can serve a task; `fit` picks among several by held-out likelihood."""
    check_choice("task", task, list(dict.fromkeys(family.task for family in FAMILIES.values())))
    found = [family for family in FAMILIES.values() if family.task == task]
    return [family for family in found if family.name == preferred] or found
