"""Natural Posterior Network uncertainty for any pretrained model.

The names in `__all__` are the public API; docs/api.md describes them.
"""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from natpn_head.adapter import Adapter, Encoded
    from natpn_head.attaching import attach, pipeline
    from natpn_head.comparing import compare
    from natpn_head.config import HeadConfig
    from natpn_head.data.rows import Reading
    from natpn_head.ensembles import ensemble
    from natpn_head.head import NatPNHead
    from natpn_head.loading import load
    from natpn_head.model import NatPNModel
    from natpn_head.prediction import Prediction

# ONNX Runtime reports to Microsoft unless this is set before it loads. It is set here, since
# PyTorch's exporter may load it too, and since every Ray worker imports this package first.
if "ORT_DISABLE_TELEMETRY" not in os.environ:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if _loaded := sys.modules.get("onnxruntime"):
        _loaded.disable_telemetry_events()

__all__ = [
    "Adapter",
    "Encoded",
    "HeadConfig",
    "NatPNHead",
    "NatPNModel",
    "Prediction",
    "Reading",
    "attach",
    "compare",
    "ensemble",
    "load",
    "pipeline",
]

# Imported on first use, so that `natpn --help` does not wait for torch.
_HOMES = {
    "Adapter": "adapter",
    "Encoded": "adapter",
    "HeadConfig": "config",
    "NatPNHead": "head",
    "NatPNModel": "model",
    "Prediction": "prediction",
    "Reading": "data.rows",
    "attach": "attaching",
    "compare": "comparing",
    "ensemble": "ensembles",
    "load": "loading",
    "pipeline": "attaching",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
