"""Files of a model that is either a local folder or a Hub repository."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError


def fetch(name: str, file: str, revision: str | None = None, download: bool = True) -> Path:
    if Path(name).is_absolute() or Path(name).is_dir():
        path = Path(name) / file
        if not path.is_file():
            raise FileNotFoundError(f"{path} does not exist.")
        return path
    return Path(
        huggingface_hub.hf_hub_download(
            name, file, revision=revision, local_files_only=not download
        )
    )


def read_json(name: str, file: str) -> Any:
    """None where there is no such model or file."""
    try:
        return json.loads(fetch(name, file).read_bytes()) if name else None
    except (FileNotFoundError, EntryNotFoundError, HfHubHTTPError, HFValidationError):
        return None


def cached_revision(name: str, file: str) -> str | None:
    """The commit that the cached file is from."""
    if Path(name).is_absolute():
        return None
    path = huggingface_hub.try_to_load_from_cache(name, file)
    return Path(path).parent.name if isinstance(path, str) else None
