"""A saved head on the Hugging Face Hub. Its client is imported late, since that takes time."""

import posixpath
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from natpn_head.saving.folder import CARD, MANIFEST, NAMED_BY_CONTENTS, listed_files


def download(name: str, revision: str | None, subfolder: str, token: str | bool | None) -> Path:
    """Fetches a saved head into the Hub's cache, and returns its folder there."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        # The manifest comes first, so that a repository without a head is not fetched whole.
        hub.hf_hub_download(name, MANIFEST, subfolder=subfolder, revision=revision, token=token)
        wanted = posixpath.join(subfolder, "*")
        folder = hub.snapshot_download(name, revision=revision, token=token, allow_patterns=wanted)
    except (
        errors.RemoteEntryNotFoundError,
        errors.RepositoryNotFoundError,
        errors.RevisionNotFoundError,
        errors.HFValidationError,
    ) as error:
        raise FileNotFoundError(
            f"{name} is neither a folder nor a saved head on the Hub. If it is private or gated, "
            f"log in or pass token=. {error}"
        ) from error
    except Exception as error:  # the errors of the Hub and of the network have no common base
        raise ConnectionError(
            f"{name} is not a folder, and the Hub could not be asked for it: {error}"
        ) from error
    return Path(folder, subfolder)


@contextmanager
def pushing(name: str, private: bool, token: str | bool | None) -> Iterator["Push"]:
    """Makes the repository if need be, and refuses a public one if `private` is asked for."""
    import huggingface_hub as hub

    name = hub.create_repo(name, private=private, token=token, exist_ok=True).repo_id
    repository = hub.model_info(name, token=token)
    if private and repository.private is False:
        raise ValueError(
            f"{name} is a public repository, and a head holds latents, labels and ids of its "
            "training rows, so nothing was uploaded. Make the repository private, or pass "
            "private=False to publish them."
        )
    with tempfile.TemporaryDirectory() as scratch:
        yield Push(name, repository.sha, token, Path(scratch))


class Push:
    """One commit on top of `parent`: save a head into `folder`, then call `commit`.

    The folder starts with the repository's manifest and card. A save then treats the card as it
    does in any folder, and leaves an edited one alone.
    """

    def __init__(
        self, name: str, parent: str | None, token: str | bool | None, scratch: Path
    ) -> None:
        import huggingface_hub as hub

        self._name, self._parent, self._token = name, parent, token
        self.folder = scratch / "head"
        self.folder.mkdir()
        present = set(hub.list_repo_files(name, revision=parent, token=token))
        for file in present & {MANIFEST, CARD}:
            found = hub.hf_hub_download(
                name, file, revision=parent, token=token, cache_dir=scratch / "cache"
            )
            shutil.copyfile(found, self.folder / file)
        listed = present & listed_files(self.folder).keys()
        self._earlier = {x for x in listed if NAMED_BY_CONTENTS.fullmatch(x.partition("/")[0])}

    def commit(self) -> str:
        """Uploads the new head, deletes the earlier one's files, and returns the commit's URL."""
        import huggingface_hub as hub

        new = {MANIFEST, *listed_files(self.folder)}
        added = [hub.CommitOperationAdd(file, self.folder / file) for file in sorted(new)]
        deleted = [hub.CommitOperationDelete(file) for file in sorted(self._earlier - new)]
        commit = hub.create_commit(
            self._name,
            [*added, *deleted],
            commit_message="Upload a natpn head",
            token=self._token,
            parent_commit=self._parent,  # fails, and so overwrites no edit that was made meanwhile
        )
        return str(commit.commit_url)
