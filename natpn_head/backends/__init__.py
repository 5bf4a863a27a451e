"""Other ways than PyTorch to run a backbone and a head."""
