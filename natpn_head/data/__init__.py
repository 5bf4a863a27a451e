"""Turns what users pass into rows, and holds rows as tensors."""
