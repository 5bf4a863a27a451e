"""What the recipes share that fit the default's evidence, but no decoder."""

from dataclasses import dataclass
from typing import ClassVar, NoReturn

from natpn_head.basics.settings import Settings
from natpn_head.fitting.recipes.closed_form import ClosedForm


@dataclass(frozen=True)
class EvidenceOnly(ClosedForm):
    """Refuses the settings that need a decoder. `refuse` raises the task's own message."""

    has_decoder = False
    refuse: ClassVar["staticmethod[[str], NoReturn]"]

    @classmethod
    def check(cls, settings: Settings, trains_backbone: bool) -> None:
        if trains_backbone:
            cls.refuse("train_backbone")
        if settings.recipe != "default":
            cls.refuse("the paper's recipe")
