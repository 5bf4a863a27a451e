"""Reads segmentation masks as labelling tools save them, and tells which classes they hold."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from natpn_head.basics.notices import listed, warn
from natpn_head.basics.picture_files import is_encoded_image, opened_upright
from natpn_head.labels.base import IGNORE, VOID_PIXEL, Label, rank_of
from natpn_head.labels.smudges import as_black_and_white, is_smudged

WHITE = VOID_PIXEL
# The class of the pixels that a colour mask leaves transparent, and their packed colour.
TRANSPARENT, PACKED_TRANSPARENT = "transparent", 1 << 24
# Values that reach this high and lie this far apart were chosen to be seen: they are grey levels,
# not class numbers. The numbers of Pascal VOC and Cityscapes end at 20 and 33.
BRIGHT_GREY, GREY_STEP = 50, 20


@dataclass(frozen=True)
class Mask:
    """A class for each pixel. `pixels` is (height, width), and indexes the two lists.

    A grey mask has `numbers`, a colour mask has `colours` ("#rrggbb"), and one with a palette both.
    """

    pixels: np.ndarray
    numbers: list[Any] | None
    colours: list[str] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.pixels.shape)

    def tolist(self) -> list[Any]:
        return [self.pixels.tolist(), self.numbers, self.colours]

    def labels(self, classes: Sequence[Label]) -> list[Label | None]:
        """The label of each of its values, for a head with these classes. None is ignored."""
        if self.numbers is None or _are_colours(classes):
            return list(self.colours or map(_grey_colour, self.numbers or []))
        numbers, has_white = self.numbers, WHITE in classes
        if has_white and (greys := _greys(self.colours)) and len(classes) <= WHITE:
            numbers = greys
        elif set(classes) == {0, WHITE} and set(numbers) <= {0, 1}:
            numbers = [WHITE * int(number) for number in numbers]
        elif classes and isinstance(classes[0], bool) and set(numbers) <= {0, WHITE}:
            numbers = [bool(number) for number in numbers]
        ignored = (IGNORE,) if has_white or len(classes) > WHITE else (IGNORE, VOID_PIXEL)
        return [None if number in ignored else number for number in numbers]


def labels_of_masks(
    masks: Sequence[Mask], classes: Sequence[Label], can_grow: bool
) -> list[list[Label | None]]:
    """Each mask's labels, for a head that has `classes` so far, which may be none.

    All masks together decide whether they are read by colour, and whether 255 is a class.
    """
    is_by_colour = any(mask.numbers is None for mask in masks) or (
        WHITE not in classes and _palettes_disagree(masks)
    )
    if is_by_colour and not _are_colours(classes):
        if classes:
            raise ValueError(
                "These masks tell classes apart by colour, but the head's classes are "
                f"{listed(classes)}. Give masks that hold those classes, or rename the classes to "
                'their colours, such as "#ff0000", with rename_labels.'
            )
        return [mask.labels([TRANSPARENT]) for mask in masks]
    found = [mask.labels(classes) for mask in masks]
    given = {number for mask in masks for number in mask.numbers or []} - {IGNORE}
    if WHITE not in given or any(WHITE in labels for labels in found) or _are_colours(classes):
        return found
    if (
        can_grow
        and not any(isinstance(x, str) for x in classes)
        and _white_is_a_class((given | set(classes)) - {WHITE})
    ):
        return [mask.labels([*classes, WHITE]) for mask in masks]
    if given == {0, WHITE} and any(None in labels for labels in found):
        warn(
            f"These masks hold only 0 and 255. The head's classes are {listed(classes)}, so 255 "
            "marks pixels to ignore. If it is a class, replace it with that class's number."
        )
    return found


def _white_is_a_class(others: Collection[Any]) -> bool:
    """Whether 255 is a class beside these values. Beside small class numbers it means "ignore"."""
    levels = sorted({0, *others})
    are_greys = levels[-1] >= BRIGHT_GREY and np.diff(levels).min() >= GREY_STEP
    return bool(levels == [0] or are_greys or len(others) > WHITE)


def _palettes_disagree(masks: Iterable[Mask]) -> bool:
    """Whether the same colours have other numbers in other files, as after a PNG optimizer."""
    pairs = {
        pair
        for mask in masks
        if mask.numbers and mask.colours
        for pair in zip(mask.numbers, mask.colours, strict=True)
    }
    return len(pairs) > max(len({pair[side] for pair in pairs}) for side in (0, 1))


def _are_colours(classes: Sequence[Label]) -> bool:
    return any(isinstance(x, str) and (x[:1] == "#" or x == TRANSPARENT) for x in classes)


def _grey_colour(number: Any) -> Any:
    if isinstance(number, bool):
        number *= WHITE
    if number == IGNORE:
        return None
    return "#" + f"{int(number):02x}" * 3 if number in range(WHITE + 1) else number


def _greys(colours: list[str] | None) -> list[int] | None:
    """The levels of these colours, if all are grey."""
    if colours and all(colour[1:] == colour[1:3] * 3 for colour in colours):
        return [int(colour[1:3], 16) for colour in colours]
    return None


def is_picture_path(label: Any) -> bool:
    """Whether a label is named like a picture's file."""
    if not isinstance(label, str | os.PathLike):
        return False
    return Path(label).suffix.lower() in Image.registered_extensions()


def read_label(label: Any, has_one_class: bool, reads_paths: bool) -> Any:
    """A picture, file or array as a `Mask`; any other label as it is.

    Unless each pixel `has_one_class`, as with real targets, the result is an array instead.
    """
    is_path = reads_paths and isinstance(label, str | os.PathLike)
    if is_path or isinstance(label, Image.Image | bytes) or is_encoded_image(label):
        image, is_jpeg = _opened(label)
        return _of_picture(image, is_jpeg) if has_one_class else np.asarray(image)
    if rank_of(label) < 2 or not _is_regular(label):
        return label
    values = np.asarray(label)
    if not has_one_class:
        return values[0] if values.ndim == 3 and len(values) == 1 < 4 < values.shape[2] else label
    is_column = values.shape[1:] == (1,) and len(values) > 1  # of labels per token
    return label if is_column or values.dtype.kind not in "biuf" else _of_array(values)


def _is_regular(rows: Any) -> bool:
    """Whether a nested list can be an array: lists of labels for each word may differ in length."""
    try:
        return np.size(rows) > 0
    except ValueError:
        return False


def _opened(label: Any) -> tuple[Image.Image, bool]:
    """The picture, and whether it was a JPEG."""
    try:
        image, file_format = opened_upright(label)
    except (MemoryError, Warning):
        raise
    except Exception as error:  # each of Pillow's decoders fails in its own way
        name = label.get("path") if isinstance(label, Mapping) else label
        name = f" {os.fspath(name):.200}" if isinstance(name, str | os.PathLike) else ""
        raise ValueError(f"The mask{name} cannot be read as a picture: {error}") from error
    return image, file_format in ("JPEG", "MPO")


def _of_picture(image: Image.Image, is_jpeg: bool) -> Mask:
    if image.mode == "P":
        pixels, numbers, firsts = _indexed(np.asarray(image))
        colours = _packed(np.asarray(image.convert("RGBA")).reshape(-1, 4)[firsts])
        return Mask(pixels, numbers, list(map(_colour_name, colours.tolist())))
    if len(image.getbands()) > 1:
        return _of_colours(np.asarray(image.convert("RGBA")), is_jpeg)
    return _of_numbers(np.asarray(image), is_jpeg)


def _of_array(values: np.ndarray) -> Mask:
    if values.ndim == 2:
        return _of_numbers(values)
    shape = values.shape
    if values.ndim == 3 and shape[0] < shape[2] and (shape[0] == 1 or shape[2] > 4):
        values = np.moveaxis(values, 0, -1)
    channels = values.shape[2] if values.ndim == 3 else 0
    if channels == 1:
        return _of_numbers(values[..., 0])
    is_one_hot = channels == 4 and (values.sum(-1) == 1).all() and not values[..., 3].all()
    if channels not in (3, 4) or is_one_hot:
        raise ValueError(
            f"A mask of shape {shape} is neither (height, width) nor a grey, RGB or RGBA picture. "
            "If it has a channel for each class, take the argmax over the channels."
        )
    if values.dtype.kind in "bf" and values.max() <= 1 and values.min() >= 0:
        values = (values * WHITE).round()  # as torchvision's ToTensor gives colours
    if not ((values >= 0) & (values <= WHITE)).all():
        if (values[..., :3] != values[..., :1]).any():
            raise ValueError("A colour mask needs values from 0 to 255. Convert it to 8 bits.")
        return _of_numbers(values[..., 0])
    return _of_colours(values.astype(np.uint8))


def _of_colours(values: np.ndarray, is_jpeg: bool = False) -> Mask:
    """From (height, width, 3 or 4) bytes. Opaque grey is read as a grey mask is."""
    packed = _packed(values)
    is_grey = (values[..., :3] == values[..., :1]).all()
    if is_grey and packed.max() < PACKED_TRANSPARENT:
        return _of_numbers(values[..., 0], is_jpeg)
    if is_jpeg or is_smudged(packed, is_colour=True):
        return _of_numbers(as_black_and_white(values[..., :3]))
    pixels, colours, _ = _indexed(packed)
    return Mask(pixels, None, list(map(_colour_name, colours)))


def _of_numbers(values: np.ndarray, is_jpeg: bool = False) -> Mask:
    if values.dtype.kind == "f":
        values = np.where(np.isnan(values), IGNORE, values)
    if is_jpeg or is_smudged(values, is_colour=False):
        values = as_black_and_white(values[..., None])
    return Mask(*_indexed(values)[:2])


def _indexed(values: np.ndarray) -> tuple[np.ndarray, list[Any], np.ndarray]:
    """Each pixel's place among the distinct values, those values, and a flat index of each."""
    if values.dtype == bool:  # Pillow stores True as the byte 255
        values = values.astype(np.uint8) > 0
    distinct, firsts = np.unique(values, return_index=True)
    places = np.searchsorted(distinct, values).astype(np.min_scalar_type(len(distinct)))
    return places, distinct.tolist(), firsts


def _packed(values: np.ndarray) -> np.ndarray:
    """(..., 3 or 4) bytes as one integer for each colour."""
    packed = values[..., :3] @ np.array([1 << 16, 1 << 8, 1], np.int32)
    is_opaque = values[..., 3] > 0 if values.shape[-1] == 4 else True
    return np.where(is_opaque, packed, PACKED_TRANSPARENT)


def _colour_name(packed: int) -> str:
    return TRANSPARENT if packed == PACKED_TRANSPARENT else f"#{packed:06x}"
