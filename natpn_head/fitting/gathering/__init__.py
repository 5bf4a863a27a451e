"""Step 1 of a fit: one pass over the inputs, into a bounded sample of rows."""
