"""Turns what users pass into rows, and rows into batches."""
