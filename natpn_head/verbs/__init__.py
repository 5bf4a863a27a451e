"""What users can do, as functions. One that changes a head returns a new state."""
