"""The `natpn` command. Nothing here imports torch until a command runs."""

import os
import signal
import sys
import warnings
from functools import partial
from typing import Any

from natpn_head.cli import serve
from natpn_head.cli.app import app

DEBUG = "NATPN_DEBUG"

for _command in (serve.review, serve.serve, serve.versions, serve.forget):
    app.command()(_command)


def main(arguments: list[str] | None = None) -> None:
    """A mistake gets one line on standard error and a non-zero exit."""
    # So that `kill` runs the clean-up of half-written files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # A file is read twice, and its faults are told once.
    warnings.showwarning = partial(_show_warning, set())
    try:
        sys.exit(app(arguments, prog_name="natpn", standalone_mode=False))
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except Exception as error:
        if os.environ.get(DEBUG):
            raise
        print(f"natpn: {_one_line(_explained(error))}", file=sys.stderr)
        sys.exit(getattr(error, "exit_code", 1))


def _explained(error: Any) -> str:
    if hasattr(error, "format_message"):
        return f"{error.format_message()} See natpn --help."
    if isinstance(error, ValueError | OSError | RuntimeError | ImportError):
        message = str(error).replace("load(path, backbone=...)", "--backbone MODEL")
        return message.replace("order=[lowest, …, highest]", "--order lowest,…,highest")
    return f"{type(error).__name__}: {error}. Set {DEBUG}=1 to see where."


def _one_line(message: object) -> str:
    return " ".join(str(message).split())


def _show_warning(shown: set[str], message: object, *_: Any, **__: Any) -> None:
    if (line := _one_line(message)) not in shown:
        shown.add(line)
        print(f"natpn: warning: {line}", file=sys.stderr)
