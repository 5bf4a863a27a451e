"""Predicts and fits across machines, on Ray Data."""
