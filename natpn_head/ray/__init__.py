"""Predicts and fits across machines, on Ray Data. It needs the `ray` extra; see docs/ray.md."""

from natpn_head.ray.fitting import fit
from natpn_head.ray.predicting import predict

__all__ = ["fit", "predict"]
