"""Makes the processes that save into one folder take turns."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, SoftFileLock, Timeout

LOCK, MARKER = ".saving.lock", ".saving.marker"
NO_LOCKS = (errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)
# A marker outlives a save that was killed on another machine, so it is not waited for for ever.
MARKER_SECONDS = 300


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds the system's lock on the folder or, on a mount without locks, a marker file."""
    with ExitStack() as held:
        try:
            held.enter_context(FileLock(folder / LOCK))
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
            try:
                held.enter_context(SoftFileLock(folder / MARKER, timeout=MARKER_SECONDS))
            except Timeout as timeout:
                raise TimeoutError(
                    f"Another save holds {folder / MARKER}. If none is running, delete that file."
                ) from timeout
        try:
            yield
        finally:
            # Deleted while it is held, so that a waiting writer takes a new one.
            with suppress(OSError):
                (folder / LOCK).unlink()
