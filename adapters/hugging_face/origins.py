"""Where a transformers model came from, which it does not record beyond a name."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from natpn_adapters.hub import HubError, Location
from natpn_head.basics.notices import warn

ATTRIBUTE = "natpn_origin"
WEIGHTS = ("*.safetensors", "pytorch_model*.bin")


@dataclass(frozen=True)
class Origin:
    """`weights` has the checkpoint. `root` is what was named: it may hold that, or only adapt it."""

    weights: Location
    root: Location


def note(model: Any, origin: Origin) -> None:
    """Records its origin on a model that we opened ourselves."""
    vars(model)[ATTRIBUTE] = origin


def noted(model: Any) -> Origin | None:
    origin: Origin | None = vars(model).get(ATTRIBUTE)
    return origin


def origin_of(model: Any, **given: Any) -> Origin | None:
    """`given` are the `revision`, `subfolder` and `token` that the caller loaded it with."""
    if noted(model) or not model.name_or_path:
        return noted(model)
    location = Location.of(model.name_or_path, **given)
    if given.keys() <= {"token"}:
        location = _with_weights_of(model, location)
    location = location.pinned("config.json")
    return Origin(location, location)


def is_saved_bare(location: Location, prefix: str) -> bool:
    """Whether the cached weights lack the `prefix` that a transformer has inside a larger model."""
    names: list[str] = []
    with suppress(HubError):
        config = location.find("config.json", download=False)
        for path in config.parent.glob("*.safetensors") if config else ():
            with safe_open(path, "pt") as file:
                names += file.keys()
    return bool(names) and not any(name.startswith(f"{prefix}.") for name in names)


def _with_weights_of(model: Any, location: Location) -> Location:
    """The revision and subfolder, among those on this computer, that hold the model's weights."""
    if location.is_local:
        files = sorted(Path(location.name).glob("*/config.json"))
        folders = {location: Path(location.name)} | {
            Location(str(x.parent)): x.parent for x in files
        }
    else:
        folders = location.cached_copies("config.json")
    folders = {
        place: folder
        for place, folder in folders.items()
        if any(next(folder.glob(pattern), None) for pattern in WEIGHTS)
    }
    if len(folders) < 2:
        return next(iter(folders), location)
    usual = location.pinned("config.json")
    ordered = sorted(folders, key=lambda place: place != usual)
    found = next((place for place in ordered if _holds(folders[place], model)), None)
    if found is None and not location.is_local:
        warn(
            f"Several versions of {location.name} are cached, and none has this model's weights. "
            "Its tokenizer and pooling are those of main, unless you pass revision= or subfolder=."
        )
    return found or location


def _holds(folder: Path, model: Any) -> bool:
    """Whether a folder has the model's weights, going by the first row of each tensor."""
    own, compared = model.base_model.state_dict(), 0
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                ours = own.get(name.removeprefix(f"{model.base_model_prefix}."), own.get(name))
                if ours is None or not ours.ndim:
                    continue
                theirs = file.get_slice(name)
                if theirs.get_shape() != list(ours.shape):
                    return False
                if not torch.equal(theirs[:1].to(ours.dtype), ours[:1].cpu()):
                    return False
                compared += 1
    return compared > 0
