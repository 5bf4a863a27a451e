"""From inputs to readings: batching, the backbone's pass, its cache and its fingerprint."""
