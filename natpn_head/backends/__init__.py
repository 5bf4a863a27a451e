"""Other ways than PyTorch to run a backbone and a head. ONNX Runtime is imported on first use."""

from natpn_head.backends.encoder import CANNOT_TRAIN, OnnxBackbone
from natpn_head.backends.runtime import BackendError, Runtime, check_backend

__all__ = ["CANNOT_TRAIN", "BackendError", "OnnxBackbone", "Runtime", "check_backend"]
