"""What a head remembers of its training rows. Its file may be deleted before sharing."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from natpn_head.fitting.gathering.sample import ENOUGH_OF_A_CLASS, Sample


def no_keys() -> Tensor:
    return torch.zeros(0, dtype=torch.long)


@dataclass(frozen=True)
class Memory:
    """The rows that a head remembers. `kept` is None if the saved folder lacked `file`."""

    kept: Sample | None
    # The keys of the inputs that the backbone was trained on.
    trained: Tensor = field(default_factory=no_keys)
    file: str = ""

    def sample(self, verb: str) -> Sample:
        """The remembered rows. Raises, in the name of `verb`, if their file was missing."""
        if self.kept is None:
            raise FileNotFoundError(
                f"{verb} needs the sample of old rows in {self.file}, which was not in the saved "
                "folder. Restore that file and load again, or fit from scratch."
            )
        return self.kept

    @property
    def comparable(self) -> Sample | None:
        """The remembered rows, unless they are gone or too few to compare inputs with."""
        return None if self.kept is None or self.kept.rests_on_names else self.kept

    def rows(self, verb: str) -> Sample:
        """The remembered rows. Raises, in the name of `verb`, if they are not `comparable`."""
        if (sample := self.sample(verb)).rests_on_names:
            raise ValueError(
                f"{verb} needs labelled rows, about {ENOUGH_OF_A_CLASS} a class, and this head has "
                f"{len(sample.table)} beside its names. Label what select picks, and call update."
            )
        return sample

    def seen(self) -> Tensor:
        """The keys of the inputs that were fitted on, as far as they are known."""
        return no_keys() if self.kept is None else self.kept.seen
