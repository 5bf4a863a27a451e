"""What a recipe for fitting a network must do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from torch import Tensor

from natpn_head.basics.settings import Settings
from natpn_head.data.rows import Patches
from natpn_head.families import Family, families_for
from natpn_head.fitting.context import Context
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.fitting.splitting.folds import Folds
from natpn_head.labels import Labels
from natpn_head.network import PosteriorNetwork

# A later, richer family must gain this many nats per row to be chosen.
MIN_FAMILY_GAIN = 0.005


@dataclass(frozen=True)
class Candidate:
    """A fitted network, with its out-of-fold outputs for the rows that `Folds.scored` marks."""

    network: PosteriorNetwork
    outputs: Tensor
    log_evidence: Tensor
    log_loss: float
    # See standard_error.py. None where it was not measured.
    standard_error: Tensor | None = None
    # Those of the sample's that are worth remembering.
    patches: Patches | None = None


@dataclass(frozen=True)
class Recipe(ABC):
    """One way to fit a network on a sample."""

    sample: Sample
    labels: Labels
    context: Context

    # Whether gradients train the density, so that it follows a latent that is being trained.
    trains_density = False
    # Whether it fits a decoder, which a user's loop can train and `refresh` keeps.
    has_decoder = True

    @classmethod  # noqa: B027 (optional)
    def check(cls, settings: Settings, trains_backbone: bool) -> None:
        """Raises, before any input is read, at settings that it cannot follow."""

    @abstractmethod
    def folds(self) -> Folds: ...

    @abstractmethod
    def candidates(self, families: list[Family], folds: Folds) -> list[Candidate]:
        """Fits a new network for each family."""

    @abstractmethod
    def around(self, trained: PosteriorNetwork, folds: Folds) -> Candidate:
        """Fits a new density around a decoder that the user has trained. It may change `trained`."""

    @abstractmethod
    def start_joint(self, parts: Tensor) -> PosteriorNetwork:
        """The head that joint training starts from. Rows of parts 0 and 1 are not trained on."""

    def finish_joint(self, trained: PosteriorNetwork, folds: Folds) -> Candidate:
        """The head to ship after joint training."""
        return self.best(folds)

    def best(self, folds: Folds) -> Candidate:
        """The candidate of least held-out log loss. A later family must win by a margin."""
        ranked = enumerate(self.candidates(self.families(), folds))
        return min(ranked, key=lambda pair: pair[1].log_loss + MIN_FAMILY_GAIN * pair[0])[1]

    def families(self) -> list[Family]:
        """The families that the task allows, each with its prior matched to the targets."""
        kinds = families_for(self.context.task, self.context.settings.count_family)
        families = [kind(self.labels.shape, len(self.labels.classes)) for kind in kinds]
        for family in families:
            family.match_prior(self.sample.table.targets)
        return families

    def trained_on(self, parts: Tensor) -> Sample:
        """The sample without the rows of parts 0 and 1, which joint training sets aside."""
        return replace(self.sample, table=self.sample.table.take((parts < 0) | (parts > 1)))
