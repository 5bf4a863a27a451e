"""Rows' ids, as rows of bytes, so that they are sampled, joined and saved like any other column."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from natpn_head.labels.base import is_missing, plain

Id = str | int

# Every row takes as many bytes as the longest id. A file's path fits; a document does not.
MAX_ID_BYTES = 500


def checked_id(value: Any, where: str) -> Id:
    value = plain(value)
    if is_missing(value):
        raise ValueError(f"The id {where} is missing. Give each row an id of its own.")
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f"The id {where} is {value!r:.60}. Use strings or integers.")
    if "\0" in str(value) or len(_encoded(value)) > MAX_ID_BYTES:
        raise ValueError(
            f"The id {where} is longer than {MAX_ID_BYTES} bytes, or holds a null. Use a short key."
        )
    return value


def packed(ids: Iterable[Id]) -> Tensor:
    """(N, bytes): a letter for the type, then the text, then zeros."""
    texts = np.array([(b"s" if isinstance(x, str) else b"i") + _encoded(x) for x in ids], bytes)
    return torch.from_numpy(texts.view(np.uint8).reshape(len(texts), texts.itemsize))


def unpacked(ids: Tensor) -> list[Id]:
    texts = np.ascontiguousarray(ids.numpy()).view(f"S{ids.shape[1]}")[:, 0].tolist()
    return [int(x[1:]) if x[:1] == b"i" else x[1:].decode(errors="surrogatepass") for x in texts]


def among(ids: Tensor, others: Iterable[Id]) -> Tensor:
    """An (N,) mask. 7 and "7" are the same id, as a spreadsheet cannot tell them apart."""
    wanted = set(map(str, others))
    return torch.tensor([str(x) in wanted for x in unpacked(ids)], dtype=torch.bool)


def _encoded(value: Id) -> bytes:
    return str(value).encode(errors="surrogatepass")
