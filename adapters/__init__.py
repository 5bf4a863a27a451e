"""Adapters for timm, Hugging Face and plain PyTorch backbones. The core finds them by entry point."""
