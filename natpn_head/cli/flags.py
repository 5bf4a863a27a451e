"""The flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from natpn_head.basics.choices import BACKENDS, check_choice
from natpn_head.basics.limits import share

TEXT_HELP = (
    'The column of texts or of image paths, or a,b,c for features. [default: "text", "image", or '
    "the columns that the head was fitted on]"
)
LABEL_HELP = 'The column of labels, or x,y,z for several numbers. [default: "label"]'
PAIR_HELP = 'The column of second texts. [default: "text_pair", if any]'
GROUP_HELP = "The column that tells which rows share a user or a document."
BACKEND_HELP = "torch, onnx or onnx-int8. [default: the head's own; for fit, torch]"
BACKBONE_HELP = "Where the head's backbone is, if it has moved."
NAMES_HELP = "The classes' names: one a line in a .txt file, or a table of label and description."

Text = str | None


@dataclass(frozen=True)
class Flags:
    """How to read a data file, and how to run the model."""

    text_column: Annotated[Text, Option(help=TEXT_HELP)] = None
    label_column: Annotated[Text, Option(help=LABEL_HELP)] = None
    encoding: Annotated[Text, Option(help="The table's encoding, if it is misjudged.")] = None
    decimal: Annotated[Text, Option(help='The decimal mark of numbers: "." or ",".')] = None
    pair_column: Annotated[Text, Option(help=PAIR_HELP)] = None
    group_column: Annotated[Text, Option(help=GROUP_HELP)] = None
    id_column: Annotated[Text, Option(help="The column that identifies each row.")] = None
    batch_size: Annotated[int, Option(min=1, help="The most inputs per pass of the backbone.")] = 32
    device: Annotated[str, Option(help='Where the model runs, such as "cuda".')] = "cpu"
    backend: Annotated[Text, Option(help=BACKEND_HELP)] = None
    backbone: Annotated[Text, Option(metavar="MODEL", help=BACKBONE_HELP)] = None
    names: Annotated[Path | None, Option(metavar="FILE", help=NAMES_HELP)] = None
    label_names: Annotated[bool, Option("--label-names", help="Use the labels' own words.")] = False
    order: Annotated[Text, Option(help="For ordinal labels, their order: low,medium,high.")] = None
    # No flag: the input columns of a head on numbers, or an empty list if it has no names for them.
    features: list[str] | None = None
    # No flag: the kind of answer that the model gives, under --task answers.
    answers: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f'--decimal {self.decimal} is not valid; use "." or ",".')
        if self.backend is not None:
            check_choice("backend", self.backend, BACKENDS)


def check_shares(**shares: float | None) -> None:
    """Raises at any of these flags that was given and is not between 0 and 1."""
    for name, value in shares.items():
        if value is not None:
            share(f"--{name.replace('_', '-')}", value)


def with_flags(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command these of the shared flags, which reach it as its first argument."""

    def decorated(function: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(function)
        def command(**given: Any) -> None:
            function(Flags(**{name: given.pop(name) for name in names}), **given)

        _, *own = inspect.signature(function).parameters.values()
        own += [inspect.signature(Flags).parameters[name] for name in names]
        vars(command)["__signature__"] = inspect.Signature(own)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in own}
        return command

    return decorated
