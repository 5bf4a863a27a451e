"""Gradient training of the backbone with the head, by `fit` or in a loop of the user's own."""
