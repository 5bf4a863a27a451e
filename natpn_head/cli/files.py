"""A data file, gzipped or not, or standard input, as bytes or text that can be read twice."""

import codecs
import gzip
import io
import shutil
import sys
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any, TextIO

import chardet

from natpn_head.basics.notices import warn

STANDARD_INPUT = Path("-")
# A pipe has no name to tell its format by.
MAGIC = {b"PAR1": ".parquet", b"PK\3": ".xlsx", b"\xd0\xcf": ".xls", b"{": ".json", b"[": ".json"}
UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Each further Latin code page would claim some Western files with few accents.
CODE_PAGES = (
    *("cp1252", "cp1250", "cp1254", "cp1251", "koi8-r", "cp866", "iso8859-5", "cp1253"),
    *("cp1255", "cp1256", "cp874", "cp932", "euc-jp", "gb18030", "cp949", "big5"),
)
# A lone "£5" fits many code pages, and is likeliest to be in the first.
LEAST_CONFIDENCE = 0.025
SAMPLE_BYTES = 2**26


class DataFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.name = "standard input" if path == STANDARD_INPUT else str(path)
        self._path, self._given_encoding = path, encoding
        if path != STANDARD_INPUT and not path.exists():
            raise FileNotFoundError(f"{path} does not exist.")
        if path == STANDARD_INPUT or not path.is_file():  # a pipe can be read only once
            self._scratch = tempfile.TemporaryDirectory()
            self._path = Path(self._scratch.name, "data")
            with self._path.open("wb") as copy:
                source = sys.stdin.buffer if path == STANDARD_INPUT else path.open("rb")
                shutil.copyfileobj(source, copy)
        with self._path.open("rb") as file:
            self._is_gzipped = file.read(2) == b"\x1f\x8b"
        self.ending = Path(path.name.lower().removesuffix(".gz")).suffix
        if not self.ending:
            with self.bytes() as file:
                start = file.read(1024).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")
            self.ending = next((e for mark, e in MAGIC.items() if start.startswith(mark)), ".csv")

    def bytes(self) -> Any:
        return gzip.open(self._path) if self._is_gzipped else self._path.open("rb")

    def text(self) -> TextIO:
        return io.TextIOWrapper(self.bytes(), self.encoding, newline="")

    @cached_property
    def encoding(self) -> str:
        try:
            name = codecs.lookup(self._given_encoding or self._detected()).name
        except LookupError as error:
            raise ValueError(f"--encoding has an {error}; try utf-8 or cp1252.") from error
        return "utf-8-sig" if name == "utf-8" else name

    def _detected(self) -> str:
        with self.bytes() as file:
            sample = file.read(SAMPLE_BYTES)
        # Lines of plain ASCII fit every code page, and would drown the few that tell.
        telling = b"".join(x for x in sample.splitlines(True) if not x.isascii() or b"\0" in x)
        telling = telling.replace(b"\xa3\xe1", b"\xa1\xe1")  # chardet's Big5 lacks Windows' €
        allowed = UNICODE + CODE_PAGES
        guess = chardet.detect(telling, max_bytes=SAMPLE_BYTES, include_encodings=allowed)
        found = "cp950" if guess["encoding"] == "Big5" else guess["encoding"] or "utf-8"
        if not found.lower().startswith("utf"):
            found = found if guess["confidence"] > LEAST_CONFIDENCE else CODE_PAGES[0]
            self._refuse_damaged_utf8(sample)
            warn(f"{self.name} is not UTF-8, and was read as {found}. If wrong, pass --encoding.")
        return found

    def _refuse_damaged_utf8(self, sample: Any) -> None:
        """Raises if a file is mostly UTF-8, since a code page would garble all of its accents."""
        text = sample.decode(errors="replace")
        if 0 < 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore")):
            line = text.count("\n", 0, text.find("\ufffd")) + 1
            raise ValueError(
                f"{self.name}, line {line} is not UTF-8, though other lines are. Correct that "
                "line, or pass --encoding."
            )
