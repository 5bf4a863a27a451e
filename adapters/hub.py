"""Files of a model that is either a local folder or a Hub repository."""

import json
import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import huggingface_hub
from huggingface_hub import errors

COMMIT = re.compile(r"[0-9a-f]{40}")


class HubError(OSError, ValueError):
    """The Hub could not be asked, or would not say. That never means that a file is absent."""


@dataclass(frozen=True)
class Location:
    """`name` is a Hub repository, or a folder's absolute path."""

    name: str
    revision: str | None = None
    subfolder: str = ""
    token: str | bool | None = field(default=None, repr=False, compare=False)

    @classmethod
    def of(
        cls,
        name: str,
        revision: str | None = None,
        subfolder: str | None = None,
        token: str | bool | None = None,
    ) -> Self:
        if not Path(name).is_dir():
            return cls(name, revision, token=token).inside(subfolder or "")
        if revision is not None:
            raise ValueError(f"revision= is for a Hub name, but {name} is a folder. Leave it out.")
        return cls(str(Path(name, subfolder or "").resolve()), token=token)

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that is pickled must not take the token with it."""
        return type(self), (self.name, self.revision, self.subfolder)

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    def inside(self, folder: str) -> Self:
        if self.is_local:
            return replace(self, name=str(Path(self.name, folder)))
        joined = posixpath.normpath(posixpath.join(self.subfolder, folder))
        if joined.startswith(("/", "..")) or "\\" in joined:
            raise ValueError(f"{folder!r} is not a folder inside {self.name}.")
        return replace(self, subfolder="" if joined == "." else joined)

    def arguments(self) -> dict[str, Any]:
        """For a `from_pretrained`, beside `name`."""
        return {"revision": self.revision, "subfolder": self.subfolder, "token": self.token}

    def find(self, file: str, download: bool = True) -> Path | None:
        """None only where the file is known not to exist."""
        if self.is_local:
            return path if (path := Path(self.name, file)).is_file() else None
        try:
            if COMMIT.fullmatch(self.revision or "") and self._is_known_absent(file):
                return None
            return Path(
                huggingface_hub.hf_hub_download(
                    self.name, file, local_files_only=not download, **self.arguments()
                )
            )
        except (errors.RemoteEntryNotFoundError, errors.HFValidationError):
            return None
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
            if _is_plain_404(error):
                self._note_absent(file)
                return None
            if self._is_known_absent(file):
                return None
            raise HubError(self._explained(error, file)) from error

    def read_json(self, file: str) -> Any:
        path = self.find(file)
        try:
            return path and json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error

    def pinned(self, file: str) -> Self:
        """At the commit that the cached `file` is from, so that all files are of one commit."""
        cached = None if self.is_local else self._cached(file)
        if not isinstance(cached, str):
            return self
        return replace(self, revision=Path(cached).parents[len(Path(self.subfolder).parts)].name)

    def cached_copies(self, file: str) -> dict[Self, Path]:
        """The commits and subfolders of this repository whose `file` has been downloaded."""
        snapshots = self._cache_folder() / "snapshots"
        found = {}
        for path in sorted(snapshots.rglob(file)):
            commit, *folders = path.parent.relative_to(snapshots).parts
            found[replace(self, revision=commit, subfolder="/".join(folders))] = path.parent
        return found

    def _cache_folder(self) -> Path:
        folder = huggingface_hub.file_download.repo_folder_name(
            repo_id=self.name, repo_type="model"
        )
        return Path(huggingface_hub.constants.HF_HUB_CACHE, folder)

    def _note_absent(self, file: str) -> None:
        """As the Hub's client does when the Hub itself says so, for later use offline."""
        if self.revision and COMMIT.fullmatch(self.revision):
            mark = self._cache_folder() / ".no_exist" / self.revision / self.subfolder / file
            with suppress(OSError):
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()

    def _cached(self, file: str) -> Any:
        try:
            return huggingface_hub.try_to_load_from_cache(
                self.name, posixpath.join(self.subfolder, file), revision=self.revision
            )
        except errors.HFValidationError:
            return None

    def _is_known_absent(self, file: str) -> bool:
        return self._cached(file) is huggingface_hub._CACHED_NO_EXIST

    def _explained(self, error: Exception, file: str) -> str:
        if isinstance(error, errors.GatedRepoError):
            return f"{self.name} is gated. Accept its terms on the Hub, then log in or pass token=."
        if isinstance(error, errors.RepositoryNotFoundError):
            return (
                f"{self.name!r} is not a timm or Hugging Face model that you can see. Check the "
                "name or the folder; for a private model, log in or pass token=."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self.name} has no revision {self.revision!r}. Give a branch, tag or commit."
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        return (
            f"Could not ask the Hub for {file} of {self.name}, which is not a folder, and the cache "
            f"does not tell ({cause}). Check the name, or try again later."
        )


def _is_plain_404(error: BaseException) -> bool:
    """How a mirror says that a file is absent: without the Hub's own error code."""
    answer = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    return type(answer) is errors.HfHubHTTPError and answer.response.status_code == 404
