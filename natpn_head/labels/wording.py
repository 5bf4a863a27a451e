"""The words that stand for each class, from a user's `names=`."""

from collections.abc import Mapping
from typing import Any

from natpn_head.basics.notices import listed
from natpn_head.labels.base import Label, Labels, as_rows, is_missing, plain
from natpn_head.labels.names import Naming


def worded(names: Any, known: Labels) -> list[tuple[Label, str]]:
    """Each label with its name or description. A label that has several comes once for each.

    `names` is a list of names, a mapping from labels to descriptions, or True for the words of the
    `known` labels themselves.
    """
    naming = Naming(None, known, learns=False)
    if names is True:
        spelt = dict(enumerate(known.names or []))
        own: list[Any] = [x if isinstance(x, str) else spelt.get(int(x)) for x in known.classes]
        if not own or not all(own):
            raise ValueError(
                "names=True takes the labels' own words, and these labels have none. Pass "
                "names={label: description}."
            )
        return list(zip(known.classes, map(spoken, own), strict=True))
    # A Series of names has the rows' numbers for an index, and one of descriptions has labels.
    is_indexed = hasattr(names, "to_dict") and all(isinstance(x, str) for x in names.index)
    if isinstance(names, Mapping) or is_indexed:
        pairs = [
            (plain(label), x) for label, words in names.items() for x in as_rows(words) or [""]
        ]
    else:
        given = as_rows(sorted(names) if isinstance(names, set) else names, "names")
        pairs = [(name, spoken(name) if isinstance(name, str) else name) for name in given]
    if not pairs:
        raise ValueError("names is empty. Give a name for each class, or leave it out.")
    if wordless := [x for x, words in pairs if not isinstance(words, str) or is_missing(words)]:
        raise ValueError(
            f"names has no words for {listed(wordless)}. Give a list of strings, or "
            "{label: description}."
        )
    return list(dict.fromkeys((naming.label(label), words) for label, words in pairs))


def spoken(name: str) -> str:
    """A name such as "lost_card", as the words that a person would write."""
    return " ".join(name.replace("_", " ").split())
