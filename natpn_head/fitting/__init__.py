"""Fits a head: a sample of rows and a context go in, and a `Fit` comes out."""
