"""`load`: opens what `save_pretrained` wrote."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from natpn_head.attaching import open_backbone
from natpn_head.config import HeadConfig
from natpn_head.ensembles import Ensemble
from natpn_head.head import NatPNHead
from natpn_head.model import NatPNModel
from natpn_head.saving import schema
from natpn_head.saving.backbone import restore_adapter
from natpn_head.saving.folder import MANIFEST, Reader, read_folder
from natpn_head.saving.states import restore_state

BackboneOrName = nn.Module | str | os.PathLike[str] | None


def load(
    path: str | os.PathLike[str],
    backbone: BackboneOrName | list[BackboneOrName] = None,
    *,
    processor: Any = None,
) -> NatPNModel | NatPNHead | Ensemble:
    """Opens what `save_pretrained` wrote: a model, a head or an ensemble.

    Args:
        path: A folder or a Hub name.
        backbone: One that is in memory, has moved, or whose code could not be saved.
        processor: Your own preprocessing, if the head was fitted with it.

    For an ensemble, each of these two may be a list with one entry per member.

    >>> model.save_pretrained("my-model")
    >>> natpn.load("my-model", backbone).classes
    ['high', 'low']
    """

    def build(reader: Reader) -> NatPNModel | NatPNHead | Ensemble:
        if not isinstance(saved := reader.saved, schema.Ensemble):
            return _learner(saved, reader, backbone, processor)
        given = [
            x if isinstance(x, list | tuple) else [x] * len(saved.members)
            for x in (backbone, processor)
        ]
        if {len(each) for each in given} != {len(saved.members)}:
            raise ValueError(f"This ensemble has {len(saved.members)} members; list as many.")
        joined = Ensemble(
            _learner(one, reader, *own) for one, *own in zip(saved.members, *given, strict=True)
        )
        joined._set_calibration(
            schema.from_record(saved.calibration, reader.tensors(saved.weights))
        )
        return joined

    with torch.inference_mode(False):
        return read_folder(_folder(os.fspath(path)), build)


def _learner(
    saved: schema.Head, reader: Reader, backbone: Any, processor: Any
) -> NatPNModel | NatPNHead:
    config, state = HeadConfig(**saved.config), restore_state(saved, reader)
    learner: NatPNModel | NatPNHead
    if isinstance(saved, schema.Model):
        if backbone is not None:
            backbone = open_backbone(backbone, saved.backbone.options["keep_classifier"])
        adapter = restore_adapter(saved.backbone, reader, backbone, processor)
        learner = NatPNModel(adapter, saved.task, config)
    elif backbone is not None:
        raise ValueError("This head was fitted on features and has no backbone; leave it out.")
    else:
        learner = NatPNHead(saved.task, config)
    learner._head = state.bound_to(learner._encoder())
    return learner


def _folder(name: str) -> Path:
    path = Path(name).expanduser()
    looks_like_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not path.parent.exists()
    if path.exists():
        return path
    if not looks_like_hub_name:
        raise FileNotFoundError(f"There is no folder {name}. Give one that save_pretrained wrote.")
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download(name, MANIFEST)  # before a whole other model is fetched
        return Path(huggingface_hub.snapshot_download(name))
    except Exception as error:  # the Hub's errors have no common base
        raise FileNotFoundError(
            f"{name} is neither a folder nor a saved head on the Hub: {error}"
        ) from error
