"""Step 2 of a fit: the folds, which keep copies and groups together."""
