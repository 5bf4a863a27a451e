"""What `natpn serve` runs. It needs the `serve` extra."""
