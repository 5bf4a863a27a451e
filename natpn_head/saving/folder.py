"""A saved folder: files named by their contents, and a manifest that is replaced last.

A new save never touches a file that the present manifest names, so the folder holds one whole
head at every moment. Writers take turns. A reader starts again if a writer overtakes it.
"""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from safetensors.torch import load, save_file
from torch import Tensor

from natpn_head.basics import files as atomic
from natpn_head.saving.lock import locked
from natpn_head.saving.migrations import migrated
from natpn_head.saving.schema import FORMAT_VERSION, Saved, to_record

MANIFEST, CARD = "natpn_config.json", "README.md"
NAMED_BY_CONTENTS = re.compile(r"[a-z]+-([0-9a-f]{12})(\.safetensors)?")
UNFINISHED = re.compile(rf"\.(saving-|{MANIFEST}\.|{CARD}\.)\w+\.partial")

T = TypeVar("T")


def checksum(path: Path) -> str:
    """The SHA-256 of a file, or of the names and contents of a folder's files."""
    if path.is_dir():
        return hashlib.sha256(repr(_checksums_in(path)).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksums_in(folder: Path) -> dict[str, str]:
    files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    return {path.relative_to(folder).as_posix(): checksum(path) for path in files}


def listed_files(folder: Path) -> dict[str, str]:
    """The checksum of each file that the folder's manifest lists; none if it cannot be read."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return dict(json.loads((folder / MANIFEST).read_bytes())["files"])
    return {}


def has_edited_card(folder: Path) -> bool:
    """Whether the folder has a model card other than the one that its last save wrote."""
    return (folder / CARD).exists() and checksum(folder / CARD) != listed_files(folder).get(CARD)


def _role_of(name: str) -> str:
    """A saved file's name without its checksum, which is the same from one save to the next."""
    return re.sub(r"-[0-9a-f]{12}", "", name, count=1)


@contextmanager
def writing(folder: Path) -> Iterator["Writer"]:
    """Gives a writer for the folder, once no other save is at work there."""
    folder = folder.expanduser()
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file; a head is saved as a folder.")
    is_new = not folder.exists()
    try:
        with atomic.naming_failures(folder), locked(folder):
            _delete(folder, lambda path: bool(UNFINISHED.fullmatch(path.name)))
            with tempfile.TemporaryDirectory(".partial", ".saving-", folder) as staging:
                yield Writer(folder, Path(staging))
    finally:
        with suppress(OSError):
            if is_new:
                folder.rmdir()


def _delete(folder: Path, is_unwanted: Callable[[Path], bool]) -> None:
    for path in filter(is_unwanted, list(folder.iterdir())):
        (shutil.rmtree if path.is_dir() and not path.is_symlink() else Path.unlink)(path)


class Writer:
    """Gathers files in `staging`, until `commit` moves them into `folder`."""

    def __init__(self, folder: Path, staging: Path) -> None:
        self._folder, self._staging = folder, staging

    def add_tensors(self, role: str, tensors: Mapping[str, Tensor]) -> str:
        """Stages the tensors as one file, and returns its name."""
        path = self._staging / "unnamed"
        save_file(atomic.savable(tensors), path)
        name = f"{role}-{checksum(path)[:12]}.safetensors"
        path.replace(self._staging / name)
        return name

    def add_records(self, role: str, **parts: Any) -> tuple[list[Any], str]:
        """Stages the parts' tensors. Returns the parts' records, and the name of that file."""
        tensors: dict[str, Tensor] = {}
        records = [to_record(part, name, tensors) for name, part in parts.items()]
        return records, self.add_tensors(role, tensors)

    def add_folder(self, role: str, write: Callable[[Path], bool]) -> str | None:
        """Lets `write` fill a folder. Returns its name, or None if `write` declines."""
        with tempfile.TemporaryDirectory(dir=self._staging) as unnamed:
            if not write(Path(unnamed)):
                return None
            if any(Path(unnamed).iterdir()):  # or git on Windows changes line ends, and checksums
                Path(unnamed, ".gitattributes").write_bytes(b"* -text\n")
            name = f"{role}-{checksum(Path(unnamed))[:12]}"
            for file in _checksums_in(Path(unnamed)):  # some mounts cannot rename a folder
                (self._staging / name / file).parent.mkdir(exist_ok=True, parents=True)
                Path(unnamed, file).replace(self._staging / name / file)
        return name

    def commit(self, saved: Saved, card: str) -> None:
        """Makes the staged files the folder's head, and deletes those of earlier heads."""
        staged, owns_card = _checksums_in(self._staging), not has_edited_card(self._folder)
        files = staged | ({CARD: hashlib.sha256(card.encode()).hexdigest()} if owns_card else {})
        manifest = {"format_version": FORMAT_VERSION, **msgspec.to_builtins(saved), "files": files}
        text = json.dumps(manifest, indent=1, allow_nan=False)
        self._publish(staged, text.encode(), card.encode() if owns_card else None)

    def commit_copy(self, reader: "Reader") -> None:
        """Makes another folder's head this one's, byte for byte. An edited card stays here."""
        files, owns_card = reader.files(), not has_edited_card(self._folder)
        card = files.pop(CARD, None)
        for name, contents in files.items():
            (self._staging / name).parent.mkdir(exist_ok=True, parents=True)
            (self._staging / name).write_bytes(contents)
        self._publish(_checksums_in(self._staging), reader.manifest, card if owns_card else None)

    def _publish(self, staged: dict[str, str], manifest: bytes, card: bytes | None) -> None:
        """Moves the staged files in, then writes the manifest and any card."""
        folder = self._folder
        self._move_in(staged)
        atomic.write_atomically(folder / MANIFEST, manifest)
        if card is not None:
            atomic.write_atomically(folder / CARD, card)

        def is_superseded(path: Path) -> bool:
            """Whether an earlier save left this. Only a save names a file by its checksum."""
            ours = NAMED_BY_CONTENTS.fullmatch(path.name)
            is_listed = os.fsencode(path.name) in manifest
            return bool(ours and not is_listed and checksum(path).startswith(ours[1]))

        _delete(folder, is_superseded)

    def _move_in(self, staged: dict[str, str]) -> None:
        """Moves in the files that the folder lacks.

        Each gets the mode of the file that it supersedes, or else the one that the umask gives.
        """
        folder, fresh = self._folder, self._staging / "fresh"
        fresh.touch()  # safetensors' own files ignore the umask, which cannot be read safely
        earlier = [name for name in listed_files(folder) if (folder / name).is_file()]
        modes = {_role_of(name): atomic.mode_of(folder / name) for name in earlier}
        for name, expected in staged.items():
            if (folder / name).is_file() and checksum(folder / name) == expected:
                continue  # Windows would refuse to replace it while it is being read
            atomic.flush(self._staging / name)
            atomic.set_mode(self._staging / name, modes.get(_role_of(name), atomic.mode_of(fresh)))
            (folder / name).parent.mkdir(exist_ok=True, parents=True)
            (self._staging / name).replace(folder / name)
        for parent in {(folder / name).parent for name in staged}:
            atomic.flush_names(parent)


def read_folder(folder: Path, build: Callable[["Reader"], T]) -> T:
    """Calls `build` on the files of one save, and again if another save replaces them meanwhile."""
    if not (path := folder / MANIFEST).is_file():
        raise FileNotFoundError(
            f"{folder} holds no {MANIFEST}, so it is not a saved head. Give the folder that "
            "save_pretrained wrote; to wrap a backbone, use attach."
        )
    while True:
        stamp = _stamp_of(path)
        try:
            reader = Reader(path)
            if reader.is_whole or stamp == _stamp_of(path):
                return build(reader)
        except (KeyError, TypeError, AttributeError, msgspec.ValidationError) as error:
            raise ValueError(
                f"{path} is damaged, or names something that this release lacks ({error!r}). "
                "Copy it again, or upgrade natpn-head."
            ) from error
        except (OSError, ValueError):
            if stamp == _stamp_of(path):
                raise


def copy_saved(source: Path, folder: Path) -> None:
    """Saves the head in `source` to `folder`, as safely as any save."""
    reader = read_folder(source, lambda reader: reader)
    with writing(folder) as writer:
        writer.commit_copy(reader)


def version_of(folder: Path) -> str:
    """A short name for a saved head, which any change to it changes."""
    return checksum(folder / MANIFEST)[:10]


def _stamp_of(path: Path) -> tuple[int, int]:
    return (status := path.stat()).st_ino, status.st_mtime_ns


class Reader:
    """Reads the manifest and its tensor files at once, before another save can delete them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.manifest = path.read_bytes()
            manifest = json.loads(self.manifest)
        except ValueError as error:
            raise ValueError(f"{path} is cut or damaged. Copy the folder again.") from error
        if manifest["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {manifest['format_version']}, which is newer than "
                f"this release reads ({FORMAT_VERSION}). Upgrade natpn-head."
            )
        self._checksums: dict[str, str] = manifest["files"]
        self._contents: dict[str, bytes] = {}
        for name in self._checksums:
            with suppress(FileNotFoundError, IsADirectoryError):
                if not Path(name).is_absolute() and ".." not in Path(name).parts:
                    self._contents[name] = (path.parent / name).read_bytes()
        self.is_whole = self._contents.keys() == self._checksums.keys()
        self.saved: Saved = msgspec.convert(migrated(manifest), Saved)

    def has(self, name: str) -> bool:
        return name in self._contents

    def files(self) -> dict[str, bytes]:
        """The contents of the listed files that are there, checked. A card may have been edited."""
        return {x: self._contents[x] if x == CARD else self._verified(x) for x in self._contents}

    def tensors(self, name: str) -> dict[str, Tensor]:
        return load(self._verified(name))

    def subfolder(self, name: str) -> Path:
        for file in self._checksums:
            if file.startswith(f"{name}/"):
                self._verified(file)
        return self.path.parent / name

    def _verified(self, name: str) -> bytes:
        path = self.path.parent / name
        if not self.has(name):
            raise FileNotFoundError(f"{path} is missing. Copy the whole folder.")
        if hashlib.sha256(self._contents[name]).hexdigest() != self._checksums[name]:
            raise ValueError(f"{path} is cut or damaged: its checksum differs. Copy it again.")
        return self._contents[name]
