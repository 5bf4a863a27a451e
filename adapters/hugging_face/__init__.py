"""Hugging Face models. transformers is imported only once such a model is in hand."""

from natpn_adapters.hugging_face.adapter import HuggingFaceAdapter

__all__ = ["HuggingFaceAdapter"]
