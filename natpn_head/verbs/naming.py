"""The steps of `fit` and `update` that classes' names add."""

from typing import Any

from natpn_head.basics import limits
from natpn_head.basics.notices import listed, warn
from natpn_head.encoding.encoder import Encoder
from natpn_head.fitting.context import Context
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.labels import Label, Labels
from natpn_head.labels.wording import worded
from natpn_head.layouts import WHOLE, Layout


def check_names_apply(encoder: Encoder, context: Context, trains_backbone: bool | int) -> None:
    """Raises, before any input is read, where names cannot be used."""
    obstacles = {
        f"task={context.task!r}": context.task != "classification",
        "keep_classifier=True": encoder.keeps_classifier,
        "train_backbone": trains_backbone,
        "the paper's recipe": context.settings.recipe != "default",
    }
    for name in (name for name, is_there in obstacles.items() if is_there):
        raise ValueError(
            f"names= does not go with {name}. It is for classes that the default head learns on a "
            "frozen backbone; leave out one of the two."
        )


def with_named_classes(
    names: Any, known: Labels, layout: Layout
) -> tuple[Labels, list[tuple[Label, str]]]:
    """The label set with the named classes too, in the order given; and each label's words."""
    if layout is not WHOLE:
        raise ValueError("names= is for one class per input, and not per token or pixel.")
    words = worded(names, known)
    given = list(dict.fromkeys(label for label, _ in words))
    known.learn(given, lambda _: "names")  # raises at one that is no label, or of another type
    had = set(known.classes)
    grown = known.with_classes([*known.classes, *(x for x in given if x not in had)])
    limits.check_classes(len(grown.classes))
    return grown, words


def warn_of_doubtful_names(
    encoder: Encoder, sample: Sample, labels: Labels, is_first_fit: bool
) -> None:
    """Warns of a backbone that was not made for names, and of names that may be misspelt labels."""
    has_rows, is_named = sample.totals() > 0, sample.is_named()
    if not encoder.matches_names() and (is_named & ~has_rows).any():
        warn(
            "This backbone is not known as a sentence encoder, and others match names with texts "
            "poorly. Use one such as sentence-transformers/all-MiniLM-L6-v2, or give labelled rows."
        )
    rowless, nameless = (labels.only((~x).nonzero()[:, 0].tolist()) for x in (has_rows, is_named))
    if is_first_fit and rowless.classes and nameless.classes:
        warn(
            f"{listed(rowless.classes, 3)} have a name but no row, and {listed(nameless.classes, 3)} "
            "rows but no name. If some are one class, spell them alike."
        )
