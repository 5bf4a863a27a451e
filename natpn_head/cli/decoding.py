"""Opens a text file in whichever encoding it was saved."""

import codecs
import itertools
from pathlib import Path
from typing import TextIO

import charset_normalizer

from natpn_head.basics.notices import warn

SAMPLE_BYTES = 2**18
WINDOWS_WESTERN = "cp1252"


def open_text(path: Path, encoding: str) -> TextIO:
    return path.open(encoding=encoding, newline="")


def encoding_of(path: Path, given: str | None) -> str:
    if given is not None:
        try:
            name = codecs.lookup(given).name
        except LookupError as error:
            raise ValueError(f"--encoding {given} is unknown; try utf-8 or cp1252.") from error
        return "utf-8-sig" if name == "utf-8" else name
    with path.open("rb") as file:
        sample = file.read(SAMPLE_BYTES)
        if b"\0" not in sample:
            if _is_utf8(path):
                return "utf-8-sig"
            file.seek(0)  # the lines that tell may come late
            sample = b"".join(itertools.islice((x for x in file if not x.isascii()), 500))
    matches = charset_normalizer.from_bytes(sample)
    best = matches.best()
    if best is None or sample.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise ValueError(f"{path} is not text that can be read. Save it as CSV in UTF-8.")
    if best.encoding.startswith("utf_"):
        return best.encoding
    # A few accented letters fit many code pages equally well; this is by far the commonest.
    western = any(
        WINDOWS_WESTERN in m.could_be_from_charset and m.chaos <= best.chaos + 0.1 for m in matches
    )
    found = WINDOWS_WESTERN if western else best.encoding
    warn(f"{path} is not UTF-8, and was read as {found}. If that is wrong, pass --encoding.")
    return found


def _is_utf8(path: Path) -> bool:
    try:
        with open_text(path, "utf-8") as file:
            while file.read(SAMPLE_BYTES):
                pass
    except UnicodeDecodeError:
        return False
    return True
