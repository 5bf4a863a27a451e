"""A saved folder: files named by their contents, and a manifest that is replaced last.

A new save never touches a file that the present manifest names, so the folder holds one whole
head at every moment. Writers take turns. A reader starts again if a writer overtakes it.
"""

import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from filelock import FileLock
from safetensors.torch import load, save_file
from torch import Tensor

from natpn_head.basics.files import flush, flush_names, naming_failures, savable, write_atomically
from natpn_head.saving.migrations import migrated
from natpn_head.saving.schema import FORMAT_VERSION, Saved, to_record

MANIFEST, CARD, LOCK = "natpn_config.json", "README.md", ".saving.lock"
NAMED_BY_CONTENTS = re.compile(r"[a-z]+-([0-9a-f]{12})(\.safetensors)?")
UNFINISHED = re.compile(rf"\.(saving-|{MANIFEST}\.|{CARD}\.)\w+\.partial")

T = TypeVar("T")


def checksum(path: Path) -> str:
    """Of a file, or of a folder's files."""
    if path.is_dir():
        return hashlib.sha256(repr(_checksums_in(path)).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksums_in(folder: Path) -> dict[str, str]:
    files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    return {path.relative_to(folder).as_posix(): checksum(path) for path in files}


@contextmanager
def writing(folder: Path) -> Iterator["Writer"]:
    folder = folder.expanduser()
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file; a head is saved as a folder.")
    is_new = not folder.exists()
    try:
        with naming_failures(folder), FileLock(folder / LOCK):
            try:
                _delete(folder, lambda path: bool(UNFINISHED.fullmatch(path.name)))
                with tempfile.TemporaryDirectory(".partial", ".saving-", folder) as staging:
                    yield Writer(folder, Path(staging))
            finally:
                with suppress(
                    OSError
                ):  # while it is held, so that a waiting writer takes a new one
                    (folder / LOCK).unlink()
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
        """Returns the file's name."""
        path = self._staging / "unnamed"
        save_file(savable(tensors), path)
        name = f"{role}-{checksum(path)[:12]}.safetensors"
        path.replace(self._staging / name)
        return name

    def add_records(self, role: str, **parts: Any) -> tuple[list[Any], str]:
        """The parts' records, and the name of the file with their tensors."""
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
            shutil.copytree(unnamed, self._staging / name, dirs_exist_ok=True)
        return name

    def commit(self, saved: Saved, card: str) -> None:
        folder, staged = self._folder, _checksums_in(self._staging)
        owns_card = not (folder / CARD).exists() or self._card_checksum() == checksum(folder / CARD)
        files = staged | ({CARD: hashlib.sha256(card.encode()).hexdigest()} if owns_card else {})
        manifest = {"format_version": FORMAT_VERSION, **msgspec.to_builtins(saved), "files": files}
        text = json.dumps(manifest, indent=1, allow_nan=False)
        for name in staged:
            flush(self._staging / name)
            (folder / name).parent.mkdir(exist_ok=True, parents=True)
            # safetensors creates its files for their owner alone; follow the folder instead.
            with suppress(OSError):  # FAT and some mounts have no modes
                (self._staging / name).chmod(folder.stat().st_mode & 0o666)
            (self._staging / name).replace(folder / name)
        for parent in {(folder / name).parent for name in staged}:
            flush_names(parent)
        write_atomically(folder / MANIFEST, text.encode())
        if owns_card:
            write_atomically(folder / CARD, card.encode())

        def is_superseded(path: Path) -> bool:
            """Only a save names a file by its checksum, so users' own files are safe."""
            ours = NAMED_BY_CONTENTS.fullmatch(path.name)
            return bool(ours and path.name not in text and checksum(path).startswith(ours[1]))

        _delete(folder, is_superseded)

    def _card_checksum(self) -> str | None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return str(json.loads((self._folder / MANIFEST).read_bytes())["files"][CARD])
        return None


def read_folder(folder: Path, build: Callable[["Reader"], T]) -> T:
    """What `build` makes of the files of one save."""
    if not (path := folder / MANIFEST).is_file():
        raise FileNotFoundError(
            f"{folder} holds no {MANIFEST}, so it is not a saved head. Give the folder that "
            "save_pretrained wrote; to wrap a backbone, use attach."
        )
    while True:
        version = _version_of(path)
        try:
            reader = Reader(path)
            if reader.is_whole or version == _version_of(path):
                return build(reader)
        except (KeyError, TypeError, AttributeError, msgspec.ValidationError) as error:
            raise ValueError(
                f"{path} is damaged, or names something that this release lacks ({error!r}). "
                "Copy it again, or upgrade natpn-head."
            ) from error
        except (OSError, ValueError):
            if version == _version_of(path):
                raise


def _version_of(path: Path) -> tuple[int, int]:
    return (status := path.stat()).st_ino, status.st_mtime_ns


class Reader:
    """Reads the manifest and its tensor files at once, before another save can delete them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            manifest = json.loads(path.read_bytes())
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
