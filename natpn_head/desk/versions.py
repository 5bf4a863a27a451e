"""Copies of the heads that have been live. The head's own folder says which one is now."""

import shutil
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from natpn_head.basics.notices import listed
from natpn_head.desk.log import Log
from natpn_head.saving.folder import copy_saved, version_of
from natpn_head.saving.lock import locked

MOST_KEPT = 10
STAGING = "next"


@dataclass(frozen=True)
class Version:
    """A saved head. It has learnt what was said up to the step `applied`, and followed `parent`."""

    name: str
    time: float
    note: str
    applied: int
    parent: str | None


def after(version: Version | None) -> tuple[int, str | None]:
    """The `applied` and the `parent` of a version that follows this one and has learnt no more."""
    return (0, None) if version is None else (version.applied, version.name)


class Versions:
    """A copy is made and listed before it goes live, so a kill at any moment leaves a known version."""

    def __init__(self, head: Path, folder: Path, log: Log) -> None:
        self.head, self._folder, self._log = head, folder / "versions", log

    def all(self) -> list[Version]:
        """The newest first."""
        return [Version(**fields) for fields in self._log.note("versions") or []]

    def folder_of(self, version: Version) -> Path:
        return self._folder / version.name

    def find(self, name: str) -> Version:
        """The version with this name. "previous" is the one that the live version followed."""
        kept = {version.name: version for version in self.all()}
        if name == "previous" and (parent := self.live().parent) in kept:
            return kept[parent]
        if name not in kept:
            raise ValueError(f"There is no version {name!r}. Those kept are {listed(list(kept))}.")
        return kept[name]

    def live(self) -> Version:
        """The version in the head's folder. One that was saved there from outside is kept now."""
        name, kept = version_of(self.head), {version.name: version for version in self.all()}
        if name not in kept:
            last = kept.get(self._log.note("live"))
            note = "The first version" if last is None else "Saved from outside"
            draft = Version("", time.time(), note, *after(last))
            kept[name] = self.keep(lambda folder: copy_saved(self.head, folder), draft)
        if self._log.note("live") != kept[name].name:
            self._log.keep_note("live", kept[name].name)
        return kept[name]

    def keep(
        self, save: Callable[[Path], Any], draft: Version, in_place_of: Version | None = None
    ) -> Version:
        """Lists the head that `save` writes to a folder, under the name that its contents give."""
        with locked(self._folder.parent):
            shutil.rmtree(staging := self._folder / STAGING, ignore_errors=True)
            save(staging)
            version = replace(draft, name=version_of(staging))
            if version.name == draft.parent:  # nothing changed
                version = replace(self.find(version.name), applied=draft.applied)
            copy_saved(staging, self.folder_of(version))
            shutil.rmtree(staging)
            others = [own for own in self.all() if own.name != version.name]
            if in_place_of is not None:
                old = in_place_of.name
                others = [replace(x, parent=version.name) if x.parent == old else x for x in others]
            self._list(sorted([version, *others], key=lambda own: -own.time))
        return version

    def make_live(self, version: Version) -> None:
        """Saves a kept version over the head, and deletes the oldest of too many others."""
        copy_saved(self.folder_of(version), self.head)
        self._log.keep_note("live", version.name)
        spared = (version.name, version.parent)
        self.delete([own for own in self.all()[MOST_KEPT:] if own.name not in spared])

    def delete(self, versions: list[Version]) -> None:
        """Deletes these versions, and any folder that a kill left unlisted."""
        gone = {version.name for version in versions}
        with locked(self._folder.parent):
            self._list(kept := [own for own in self.all() if own.name not in gone])
            for folder in set(self._folder.iterdir()) - set(map(self.folder_of, kept)):
                shutil.rmtree(folder, ignore_errors=True)

    def _list(self, versions: list[Version]) -> None:
        self._log.keep_note("versions", list(map(asdict, versions)))
