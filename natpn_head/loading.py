"""`load`: opens what `save_pretrained` wrote."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from natpn_head.attaching import dtype_of, for_answers, given, open_backbone
from natpn_head.backends import check_backend
from natpn_head.basics.notices import warn
from natpn_head.calibration import Calibration
from natpn_head.config import HeadConfig
from natpn_head.ensembles import Ensemble
from natpn_head.head import NatPNHead
from natpn_head.model import NatPNModel
from natpn_head.saving import hub, schema
from natpn_head.saving.backbone import restore_adapter
from natpn_head.saving.folder import MANIFEST, Reader, read_folder, version_of
from natpn_head.saving.states import restore_state

T = TypeVar("T")
BackboneOrName = nn.Module | str | os.PathLike[str] | None


def load(
    path: str | os.PathLike[str],
    backbone: BackboneOrName | list[BackboneOrName] = None,
    *,
    processor: Any = None,
    backend: str | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    token: str | bool | None = None,
    dtype: torch.dtype | str | None = None,
    generation: Mapping[str, Any] | None = None,
    judge: Callable[[Any, Any], Any] | None = None,
) -> NatPNModel | NatPNHead | Ensemble:
    """Opens what `save_pretrained` wrote: a model, a head or an ensemble.

    Args:
        path: A folder or a Hub name.
        backbone: One that is in memory, has moved, or whose code could not be saved.
        processor: Your own preprocessing, if the head was fitted with it.
        backend: As in `attach`, if not the one that it was saved with.
        revision, subfolder: Where in a Hub repository the head is.
        token: For a private head or backbone, if you are not logged in.
        dtype: What the backbone runs in, if not what it was fitted in.
        generation: For task="answers", other decoding settings than it was saved with.
        judge: For task="answers", your own judge, which is not saved.

    Another precision or decoding than the head was calibrated at voids the guarantees.
    For an ensemble, `backbone` and `processor` may each be a list with one entry per member.

    >>> model.save_pretrained("my-model")
    >>> natpn.load("my-model", backbone).classes
    ['high', 'low']
    """
    if backend is not None:
        check_backend(backend)
    options = given(token=token, dtype=None if dtype == "auto" else dtype_of(dtype))

    def build(reader: Reader) -> NatPNModel | NatPNHead | Ensemble:
        if not isinstance(saved := reader.saved, schema.Ensemble):
            return _learner(saved, reader, options, backend, backbone, processor)
        lists = [
            x if isinstance(x, list | tuple) else [x] * len(saved.members)
            for x in (backbone, processor)
        ]
        if {len(each) for each in lists} != {len(saved.members)}:
            raise ValueError(f"This ensemble has {len(saved.members)} members; list as many.")
        joined = Ensemble(
            _learner(one, reader, options, backend, *own)
            for one, *own in zip(saved.members, *lists, strict=True)
        )
        calibration = schema.from_record(saved.calibration, reader.tensors(saved.weights))
        joined._set_calibration(_with_precision(calibration, saved.members))
        return joined

    with torch.inference_mode(False):
        loaded = read_folder(folder_of(os.fspath(path), revision, subfolder or "", token), build)
    if answering := for_answers(loaded.task, generation, judge):
        assert isinstance(loaded, NatPNModel)
        loaded._adapter.configure(**answering)
    if (scorer := loaded._scorer()).has_other_precision():
        warn(
            f"This head's thresholds were set in {scorer.calibration.precision}, and it now runs in "
            f"{scorer.precision()}. It may refuse far too many inputs, or too few, until you call "
            "calibrate."
        )
    return loaded


def _learner(
    saved: schema.Head,
    reader: Reader,
    options: dict[str, Any],
    backend: str | None,
    backbone: Any,
    processor: Any,
) -> NatPNModel | NatPNHead:
    """Builds one model or head from its entry in the manifest."""
    config, state = HeadConfig(**saved.config), restore_state(saved, reader)
    learner: NatPNModel | NatPNHead
    if isinstance(saved, schema.Model):
        check_backend(backend := backend or saved.backend)
        if backbone is not None:
            fitted_in = (
                {} if isinstance(backbone, nn.Module) else {"dtype": dtype_of(saved.backbone.dtype)}
            )
            keeps = saved.backbone.options["keep_classifier"]
            backbone = open_backbone(backbone, saved.task, keeps, fitted_in | options)
        adapter = restore_adapter(saved.backbone, reader, backbone, processor, options)
        learner = NatPNModel(adapter, saved.task, config, backend)
    elif backbone is not None:
        raise ValueError("This head was fitted on features and has no backbone; leave it out.")
    elif backend not in (None, "torch"):
        raise ValueError("backend= runs a backbone, and this head has none; leave it out.")
    else:
        learner = NatPNHead(saved.task, config)
    state = state.replace(calibration=_with_precision(state.calibration, [saved]))
    learner._order, learner._head = state.labels.order, state.bound_to(learner._encoder())
    return learner


def _with_precision(calibration: Calibration, members: Sequence[schema.Head]) -> Calibration:
    """The calibration with its precision, which format 1 did not record but its backbones show."""
    names = [
        "bfloat16" if saved.config["autocast"] else saved.backbone.dtype.replace("64", "32")
        for saved in members
        if isinstance(saved, schema.Model)
    ]
    if calibration.precision or not calibration.guaranteed:
        return calibration
    return calibration.replace(precision=", ".join(names) or None)


def opened_version(folder: Path, open_folder: Callable[[Path], T]) -> tuple[T, str]:
    """What `open_folder` makes of a saved head, and the name of the very version that it read."""
    while True:
        name = version_of(folder) if (folder / MANIFEST).is_file() else None
        opened = open_folder(folder)
        if name == (now := version_of(folder)):
            return opened, now


def folder_of(
    name: str, revision: str | None = None, subfolder: str = "", token: str | bool | None = None
) -> Path:
    """The local folder of a saved head, which is downloaded first if `name` is on the Hub."""
    path = Path(name).expanduser()
    looks_like_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not path.parent.exists()
    if path.exists() and revision is not None:
        raise ValueError(f"revision= is for a Hub name, but {name} is a folder. Leave it out.")
    if path.exists():
        return path / subfolder
    if not looks_like_hub_name:
        raise FileNotFoundError(f"There is no folder {name}. Give one that save_pretrained wrote.")
    return hub.download(name, revision, subfolder, token)
