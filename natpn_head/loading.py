"""`load`: opens what `save_pretrained` wrote."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from natpn_head.attaching import open_backbone
from natpn_head.calibration import Calibration
from natpn_head.config import HeadConfig
from natpn_head.ensembles import Ensemble
from natpn_head.head import NatPNHead
from natpn_head.model import NatPNModel
from natpn_head.saving.backbone import restore_adapter
from natpn_head.saving.folder import MANIFEST, Reader


def load(
    path: str | os.PathLike[str],
    backbone: nn.Module | str | os.PathLike[str] | None = None,
    *,
    processor: Any = None,
) -> Any:
    """A saved model, head or ensemble, from a folder or a Hub name.

    Pass `backbone` to reuse one that is in memory, or where its code could not be saved; likewise
    `processor` for your own preprocessing.
    """
    reader = Reader(_folder(os.fspath(path)))
    try:
        with torch.inference_mode(False):
            return _build(reader.manifest, reader, backbone, processor)
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"{reader.folder / MANIFEST} is damaged, or names something that this release lacks "
            f"({error!r}). Copy it again, or upgrade natpn-head."
        ) from error


def _build(description: dict[str, Any], reader: Reader, backbone: Any, processor: Any) -> Any:
    if description["kind"] == "ensemble":
        joined = Ensemble([_build(m, reader, backbone, processor) for m in description["members"]])
        calibration = Calibration(**description["calibration"])
        joined._set_calibration(calibration.restore(reader.tensors(description["weights"])))
        return joined
    task, config = description["task"], HeadConfig(**description["config"])
    learner: NatPNHead | NatPNModel
    if description["kind"] == "head":
        if backbone is not None:
            raise ValueError("This head was fitted on features and has no backbone; leave it out.")
        learner = NatPNHead(task, config)
    else:
        saved = description["backbone"]
        if backbone is not None:
            backbone = open_backbone(backbone, saved["options"]["keep_classifier"])
        learner = NatPNModel(restore_adapter(saved, reader, backbone, processor), task, config)
        learner._is_tuned = saved["tuned"]
    learner._restore(description, reader)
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
