"""A server's settings. The command line reads their defaults, so this imports nothing heavy."""

from dataclasses import dataclass, field

MEGABYTE = 2**20


@dataclass(frozen=True)
class Options:
    """`max_body` is in bytes; `max_queue` and `drift_window` count inputs."""

    token: str | None = field(default=None, repr=False)
    batch_size: int = 32
    max_body: int = 16 * MEGABYTE
    max_queue: int = 1024
    drift_window: int = 500
    # Or one stalled upload could keep a server from ever stopping.
    upload_seconds: float = 60

    def __post_init__(self) -> None:
        # A secret that is missing often arrives as an empty string.
        if self.token is not None and not self.token.strip():
            raise ValueError("The token is empty. Give one, or leave it out to serve without.")
