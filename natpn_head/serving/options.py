"""A server's settings. The command line reads their defaults, so this imports nothing heavy."""

from dataclasses import dataclass, field
from pathlib import Path

MEGABYTE = 2**20


@dataclass(frozen=True)
class Options:
    """A server's settings. `max_body` is in bytes; `max_queue` and `drift_window` count inputs."""

    token: str | None = field(default=None, repr=False)
    batch_size: int = 32
    max_body: int = 16 * MEGABYTE
    max_queue: int = 1024
    drift_window: int = 500
    # Or stalled uploads would hold their memory for ever.
    upload_seconds: float = 60
    # A load balancer must close an idle connection first, and Google Cloud's waits for 600 s.
    keep_alive_seconds: int = 620
    # Kubernetes kills a process 30 s after SIGTERM.
    stop_seconds: float = 25

    def __post_init__(self) -> None:
        # A secret that is missing often arrives as an empty string.
        if self.token is not None and not self.token.strip():
            raise ValueError("The token is empty. Give one, or leave it out to serve without.")


@dataclass(frozen=True)
class Review:
    """Where `--review` keeps its log, the log's caps, and the share of all inputs that it samples.

    `training` is the data that the head was fitted on, and `data` a file to review in place of traffic.
    """

    folder: Path
    sample: float = 0.05
    rows: int = 100_000
    megabytes: int = 500
    days: float = 30
    training: Path | None = None
    data: Path | None = None
