"""A saved folder: files named by their contents, and a manifest that is replaced last.

A new save never touches a file that the present manifest names, so the folder holds one whole
head at every moment.
"""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from safetensors.torch import load, save_file
from torch import Tensor

from natpn_head.saving.files import flush, savable, write_atomically

MANIFEST, CARD = "natpn_config.json", "README.md"
FORMAT_VERSION = 1


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Writer:
    def __init__(self, folder: Path) -> None:
        if folder.is_file():
            raise NotADirectoryError(f"{folder} is a file; a head is saved as a folder.")
        self._folder = folder
        self._checksums: dict[str, str] = {}

    def __enter__(self) -> Self:
        self._is_new = not self._folder.exists()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._staging = Path(tempfile.mkdtemp(".partial", ".saving-", self._folder))
        return self

    def __exit__(self, *exception: object) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)
        if self._is_new and not any(self._folder.iterdir()):
            self._folder.rmdir()

    def add_tensors(self, role: str, tensors: Mapping[str, Tensor]) -> str:
        """Returns the file's name."""
        path = self._staging / "unnamed"
        save_file(savable(tensors), path)
        contents = checksum(path)
        name = f"{role}-{contents[:12]}.safetensors"
        path.replace(self._staging / name)
        self._checksums[name] = contents
        return name

    def add_folder(self, role: str, write: Callable[[Path], bool]) -> str | None:
        """Lets `write` fill a folder. Returns its name, or None if `write` declines."""
        folder = Path(tempfile.mkdtemp(dir=self._staging))
        if not write(folder):
            return None
        files = {
            p.relative_to(folder).as_posix(): checksum(p)
            for p in sorted(folder.rglob("*"))
            if p.is_file()
        }
        name = f"{role}-{hashlib.sha256(repr(files).encode()).hexdigest()[:12]}"
        if not (self._staging / name).exists():
            folder.replace(self._staging / name)
        self._checksums |= {f"{name}/{file}": contents for file, contents in files.items()}
        return name

    def commit(self, description: dict[str, Any], card: str) -> None:
        earlier = self._earlier_files()
        card_path = self._folder / CARD
        owns_card = not card_path.exists() or (
            card_path.is_file() and earlier.get(CARD) == checksum(card_path)
        )
        files = dict(self._checksums)
        if owns_card:
            files[CARD] = hashlib.sha256(card.encode()).hexdigest()
        manifest = {"format_version": FORMAT_VERSION, **description, "files": files}
        text = json.dumps(manifest, indent=1, allow_nan=False)
        for name in self._checksums:
            flush(self._staging / name)
            (self._folder / name).parent.mkdir(exist_ok=True, parents=True)
            # safetensors creates its files for their owner alone; follow the folder instead.
            (self._staging / name).chmod(self._folder.stat().st_mode & 0o666)
            (self._staging / name).replace(self._folder / name)
        write_atomically(self._folder / MANIFEST, text.encode())
        if owns_card:
            write_atomically(card_path, card.encode())
        for name in earlier.keys() - files.keys():
            path = self._folder / name
            if path.is_file() and checksum(path) == earlier[name]:
                path.unlink()
                if path.parent != self._folder and not any(path.parent.iterdir()):
                    path.parent.rmdir()

    def _earlier_files(self) -> dict[str, str]:
        try:
            files = json.loads((self._folder / MANIFEST).read_bytes())["files"]
            return {name: value for name, value in files.items() if _is_inside(name)}
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return {}


class Reader:
    def __init__(self, folder: Path) -> None:
        self.folder, path = folder, folder / MANIFEST
        if not path.is_file():
            raise FileNotFoundError(
                f"{folder} holds no {MANIFEST}, so it is not a saved head. Give the folder that "
                "save_pretrained wrote; to wrap a backbone, use attach."
            )
        try:
            self.manifest: dict[str, Any] = json.loads(path.read_bytes())
            is_newer = self.manifest["format_version"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is cut or damaged. Copy the folder again.") from error
        if is_newer:
            raise ValueError(
                f"{path} has format version {self.manifest['format_version']}, which is newer than "
                f"this release reads ({FORMAT_VERSION}). Upgrade natpn-head."
            )

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def tensors(self, name: str) -> dict[str, Tensor]:
        return load(self._verified(name))

    def subfolder(self, name: str) -> Path:
        for file in self.manifest["files"]:
            if file.startswith(f"{name}/"):
                self._verified(file)
        return self.folder / name

    def _verified(self, name: str) -> bytes:
        path = self.folder / name
        if not _is_inside(name) or not path.is_file():
            raise FileNotFoundError(f"{path} is missing. Copy the whole folder.")
        contents = path.read_bytes()
        if hashlib.sha256(contents).hexdigest() != self.manifest["files"][name]:
            raise ValueError(f"{path} is cut or damaged: its checksum differs. Copy it again.")
        return contents


def _is_inside(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts
