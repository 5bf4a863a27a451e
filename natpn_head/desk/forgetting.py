"""Removes inputs from the log, and every trace of them from the kept versions."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from natpn_head.desk.log import TRAINING, Log
from natpn_head.desk.versions import Versions
from natpn_head.learner import Learner
from natpn_head.verbs.audit import hashes_of
from natpn_head.verbs.correct import remembered_among


def forget_everywhere(
    log: Log,
    versions: Versions,
    load: Callable[[Path], Learner],
    ids: Sequence[Any],
    groups: Sequence[Any],
) -> tuple[int, int]:
    """Gives how many logged inputs were deleted, and how many versions were changed or deleted.

    The log goes last, so a call that was cut short can be repeated.
    """
    entries, live, changed = log.named(ids, groups), versions.live(), 0
    ids = [*ids, *(entry.id for entry in entries if not entry.id.startswith(TRAINING))]
    checked = [entry.item for entry in entries if entry.lot is not None and entry.mark]
    for version in sorted(versions.all(), key=lambda own: own.name != live.name):
        model = load(versions.folder_of(version))
        before, known = (
            model._head,
            remembered_among(model._state().memory.sample("forget"), ids, groups),
        )
        try:
            model.forget(*known)
        except ValueError:  # too little of it is left to fit
            if version.name == live.name:
                raise
            versions.delete([version])
            changed += 1
            continue
        _drop_from_calibration(model, checked)
        if model._head is not before:
            cleaned = versions.keep(model.save_pretrained, versions.find(version.name), version)
            if version.name == live.name:
                versions.make_live(cleaned)
            versions.delete([version])
            changed += 1
    log.delete(entries)
    return len(entries), changed


def _drop_from_calibration(model: Learner, items: list[Any]) -> None:
    """Removes these inputs' signals and hashes from the rows that `drift` compares with."""
    scorer = model._scorer()
    if not items or (keys := scorer.calibration.keys) is None:
        return
    gone = keys.new_tensor(list(hashes_of(scorer, items).values()))
    if not (stays := ~torch.isin(keys, gone)).all():
        own = {"keys": keys[stays], "signals": scorer.calibration.signals[stays]}
        model._set_calibration(scorer.calibration.replace(**own))
