"""A saved head on the Hugging Face Hub. Its client is imported late, since that takes time."""

import posixpath
from pathlib import Path

from natpn_head.saving.folder import MANIFEST

# What an earlier push left: a role and a checksum of 12 digits, as a file or a folder.
OUR_FILES = [f"[a-z]*-{'[0-9a-f]' * 12}{ending}" for ending in (".safetensors", "/*")]


def download(name: str, revision: str | None, subfolder: str, token: str | bool | None) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        # First, lest a whole other model be fetched.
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


def upload(folder: Path, name: str, private: bool, token: str | bool | None) -> str:
    """In one commit, so that the repository always holds one whole head. Gives the commit's URL."""
    import huggingface_hub as hub

    repository = hub.create_repo(name, private=private, token=token, exist_ok=True)
    commit = hub.upload_folder(
        repo_id=repository.repo_id,
        folder_path=folder,
        token=token,
        delete_patterns=OUR_FILES,
        commit_message="Upload a natpn head",
    )
    return str(commit.commit_url)
