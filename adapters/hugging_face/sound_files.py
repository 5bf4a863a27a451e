"""Decodes a sound file to its end, whatever length its header states."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

BLOCK_FRAMES = 2**16


def read_sound(file: Any) -> tuple[np.ndarray, int]:
    """The mean of the channels of a path or of a file's bytes, and their rate."""
    contents = file if isinstance(file, bytes) else Path(file).read_bytes()
    try:
        with _Stream(_with_true_length(contents)) as sound:
            blocks = [np.empty(0)]
            while len(block := sound.read(BLOCK_FRAMES, always_2d=True)):
                blocks.append(block.mean(1))
            return np.concatenate(blocks), sound.samplerate
    except soundfile.LibsndfileError as error:
        name = "This sound" if isinstance(file, bytes) else os.fspath(file)
        raise ValueError(f"{name} cannot be read as sound: {error.error_string}") from error


def _with_true_length(contents: bytes) -> io.BytesIO:
    """The file in a form for which libsndfile, which stops at the length it states, states enough."""
    stated = soundfile.info(io.BytesIO(contents))
    if stated.format == "MP3" and soundfile.info(_Unsized(contents)).frames > stated.frames:
        return _Unsized(contents)
    return io.BytesIO(contents)


class _Stream(soundfile.SoundFile):  # type: ignore[misc]
    """soundfile seeks after each read, which fails at the end of a FLAC of unknown length."""

    def seekable(self) -> bool:
        return False


class _Unsized(io.BytesIO):
    """A file that hides its size from the MP3 decoder.

    Without a Xing frame, that decoder guesses the length from the size and the first frame's bit
    rate. With no size it counts the frames. libsndfile asks first, and is told the truth.
    """

    _has_told_size = False

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END and self._has_told_size:
            return super().seek(0)
        self._has_told_size |= whence == os.SEEK_END
        return super().seek(offset, whence)
