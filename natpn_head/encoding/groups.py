"""Groups, such as a user or a conversation, as 64-bit hashes. 3, 3.0 and "3" are one group."""

import re
from typing import Any

import torch
from torch import Tensor

from natpn_head.data.source import Source
from natpn_head.encoding.batches import digest
from natpn_head.labels.base import is_missing, plain

# Without leading zeros, since "007" and "7" may well be two accounts.
WHOLE_NUMBER = re.compile(r"(0|-?[1-9]\d{0,39})(\.0+)?")


def group_keys(source: Source, given: Any, allows_missing: bool = False) -> Tensor | None:
    """One hash per input. With `allows_missing`, an input without a group is in one of its own."""
    if given is None:
        return None
    keys = []
    for row, group in enumerate(source.per_input(given, "groups")):
        if is_missing(group) and not allows_missing:
            raise ValueError(f"The group of row {row} is missing. Give it a value of its own.")
        keys.append(digest(b"row %d" % row) if is_missing(group) else _hashed(_standard(group)))
    return torch.tensor(keys, dtype=torch.long)


def keys_of_group(group: Any) -> set[int]:
    """Every hash that a group may have in a head. Format 2 hashed each type of value apart."""
    standard = _standard(group)
    spellings = [group, standard, str(standard)]
    if isinstance(standard, int):
        spellings += [float(standard), f"{standard}.0"]
    elif re.fullmatch(r"-?\d+\.\d+", str(standard)):
        spellings.append(float(standard))
    return set(map(_hashed, spellings))


def _standard(group: Any) -> Any:
    """An integer if the value spells one, and else its text; a list of those for several parts."""
    group = plain(group)
    if isinstance(group, list) or getattr(group, "ndim", 0) > 0:
        return [_standard(part) for part in group]
    if isinstance(group, float) and group.is_integer():
        return int(group)
    text = (group.decode(errors="replace") if isinstance(group, bytes) else str(group)).strip()
    return int(whole[1]) if (whole := WHOLE_NUMBER.fullmatch(text)) else text


def _hashed(value: Any) -> int:
    return digest(repr(value).encode())
