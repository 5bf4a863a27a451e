"""Step 3 of a fit: each part of the head, estimated on the folds."""
