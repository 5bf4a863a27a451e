"""Turns a request's JSON into inputs.

Adapters for pictures and sound take a string for a path, and some fetch a URL. So a string is
passed on only to a model that is known to read it as text.
"""

import base64
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from natpn_head.basics.limits import check_same_width
from natpn_head.basics.notices import listed
from natpn_head.encoding.encoder import Backbone
from natpn_head.predictor import Predictor
from natpn_head.verbs.scorers import OneScorer

# Of Pillow's other formats, EPS is a program and can name files.
PICTURE_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
# Hours of silence fit into a small file.
MAX_SOUND_SECONDS, MAX_SOUND_RATE, MAX_SOUND_SAMPLES = 300, 384_000, 30_000_000
DATA_URL = re.compile(r"data:[^,]{0,200};base64,")


@dataclass(frozen=True)
class Kind:
    """What a model takes: a `name`, one input's JSON `schema`, and the function that reads it."""

    name: str
    schema: dict[str, Any]
    read: Callable[[Any], Any]

    def read_all(self, items: list[Any]) -> list[Any]:
        inputs = []
        for row, item in enumerate(items):
            try:
                inputs.append(self.read(item))
            except ValueError as error:
                raise ValueError(f"Row {row}: {error}") from error
        return inputs


def kind_of(model: Predictor) -> Kind:
    kinds = [_kind(member) for member in model._scorer().members]
    if len(names := sorted({kind.name for kind in kinds})) > 1:
        raise ValueError(f"This ensemble's members take {listed(names)}; a server takes one kind.")
    return kinds[0]


def _kind(member: OneScorer) -> Kind:
    """What one member of the served model takes."""
    columns, numbers = member.state.columns, {"type": "array", "items": {"type": "number"}}
    is_whole = not member.layout.feature_axes
    if isinstance(member.encoder, Backbone):
        adapter = member.encoder.adapter
        modality = adapter.plan.get("modality")
        file = {"type": "string", "contentEncoding": "base64"}
        if adapter.takes_images():
            return Kind("pictures", file, _picture)
        if modality == "audio":
            return Kind("sounds", file, _sound)
        if (answers := adapter.plan.get("answers")) is not None:
            return Kind("texts", *ASKED[answers])
        own = getattr(adapter.backbone, "modalities", None)  # a SentenceTransformer's
        if modality is None and own not in (None, ["text"]):
            raise ValueError(
                f"This backbone takes {own}, so it could open a path or a URL from a request. "
                "Serve a head on a model of texts alone."
            )
        if modality == "text" or own == ["text"]:
            pair = _object({"text": TEXT, "text_pair": TEXT})
            other = pair if is_whole else {"type": "array", "items": TEXT}
            return Kind("texts", {"anyOf": [TEXT, other]}, partial(_text, is_whole))
        schema: dict[str, Any] = {"type": "array", "items": {}}
        read = partial(_numbers, columns)
    else:
        schema = numbers if is_whole else {"type": "array", "items": numbers}
        read = partial(_features, columns, member.state.network.width, is_whole)
    if columns:
        schema = {"anyOf": [schema, _object({name: {"type": "number"} for name in columns})]}
    return Kind("features", schema, read)


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _text(is_whole: bool, item: Any) -> Any:
    if isinstance(item, str):
        return item
    if is_whole and isinstance(item, dict) and item.keys() <= {"text", "text_pair"}:
        text, second = item.get("text"), item.get("text_pair")
        if isinstance(text, str) and isinstance(second, str | None):
            return text if second is None else item
    if not is_whole and isinstance(item, list) and all(isinstance(word, str) for word in item):
        return item
    other = '{"text": ..., "text_pair": ...}' if is_whole else "a list of words"
    raise ValueError(f"This input is {item!r:.60}. Give a string, or {other}.")


def _prompt(item: Any) -> Any:
    """A prompt, a chat, or either with an answer. A message holds only text, and so names no file."""
    is_answered = isinstance(item, dict) and item.keys() <= {"prompt", "answer"}
    prompt = item.get("prompt") if is_answered else item
    is_chat = isinstance(prompt, list) and all(_has_texts(x, "role", "content") for x in prompt)
    if is_chat or isinstance(prompt, str):
        return item
    raise ValueError(
        f'This input is {item!r:.60}. Give a string, a list of {{"role": ..., "content": ...}}, '
        'or {"prompt": ..., "answer": ...}.'
    )


def _question(item: Any) -> Any:
    if not _has_texts(item, "question", "context"):
        raise ValueError(f'This input is {item!r:.60}. Give {{"question": ..., "context": ...}}.')
    return item


def _has_texts(item: Any, *names: str) -> bool:
    """Whether an item is an object with a string under each of these names, and nothing else."""
    is_object = isinstance(item, dict) and item.keys() == set(names)
    return is_object and all(isinstance(value, str) for value in item.values())


TEXT = {"type": "string"}
PROMPT = {"anyOf": [TEXT, {"type": "array", "items": _object({"role": TEXT, "content": TEXT})}]}
# For each kind of answer to texts, one input's schema and the function that reads it.
ASKED: dict[str, tuple[dict[str, Any], Callable[[Any], Any]]] = {
    "generated text": ({"anyOf": [PROMPT, _object({"prompt": PROMPT, "answer": TEXT})]}, _prompt),
    "spans": (_object({"question": TEXT, "context": TEXT}), _question),
    "entities": ({"anyOf": [TEXT, {"type": "array", "items": TEXT}]}, partial(_text, False)),
}


def _numbers(columns: list[str] | None, item: Any) -> np.ndarray:
    if columns and isinstance(item, dict):
        if missing := [name for name in columns if name not in item]:
            raise ValueError(f"The head was fitted with the columns {listed(missing)}. Add them.")
        item = [item[name] for name in columns]
    try:
        array = np.array(item if isinstance(item, list) else [])
    except ValueError:  # lists of unequal lengths
        array = np.array([])
    if not array.size or array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise ValueError(
            f"This input is {item!r:.60}. Each of the inputs must be a list of finite numbers."
        )
    return array


def _features(columns: list[str] | None, width: int, is_whole: bool, item: Any) -> np.ndarray:
    array = _numbers(columns, item)
    if is_whole != (array.ndim == 1):
        wanted = "one list of numbers" if is_whole else "a list of numbers for each position"
        raise ValueError(f"This input has shape {array.shape}. Give {wanted}.")
    check_same_width(array.shape[-1], width)
    return array


def _file(item: Any) -> bytes:
    """Decodes base64 of either alphabet. Padding, line breaks and a `data:` prefix are optional."""
    if isinstance(item, str):
        prefix = DATA_URL.match(item)
        text = "".join(item[prefix.end() if prefix else 0 :].split()).rstrip("=")
        try:
            return base64.b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True)
        except ValueError:
            pass
    raise ValueError(
        f"This input is {item!r:.60}. Give a file's bytes in base64; no path or URL is opened."
    )


def _picture(item: Any) -> bytes:
    contents = _file(item)
    try:
        Image.open(io.BytesIO(contents), formats=_picture_formats()).close()  # only the header
    except Image.DecompressionBombError as error:
        raise ValueError(f"This picture has too many pixels: {error}") from error
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise ValueError(
            f"This is not the base64 of a picture in {', '.join(_picture_formats())}."
        ) from error
    return contents


def _picture_formats() -> list[str]:
    """The accepted formats of pictures that this build of Pillow can read."""
    Image.init()
    return [name for name in PICTURE_FORMATS if name in Image.OPEN]


def _sound(item: Any) -> bytes:
    """A sound file's bytes. Its header may be wrong, so it is decoded until it ends or is too long."""
    import soundfile

    from natpn_head.data.sound_files import BLOCK_FRAMES, open_sound

    contents, frames = _file(item), 0
    try:
        with open_sound(contents) as sound:
            while len(block := sound.read(BLOCK_FRAMES, "float32")):
                frames += len(block)
                _require_within_limits(frames, sound.samplerate, sound.channels)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"This is not the base64 of a sound file: {error.error_string}") from error
    return contents


def _require_within_limits(frames: int, rate: int, channels: int) -> None:
    seconds = frames / rate
    if (
        seconds > MAX_SOUND_SECONDS
        or rate > MAX_SOUND_RATE
        or frames * channels > MAX_SOUND_SAMPLES
    ):
        raise ValueError(
            f"This sound has {seconds:.0f} s or more, at {rate:,} Hz. The limits are "
            f"{MAX_SOUND_SECONDS} s, {MAX_SOUND_RATE:,} Hz and {MAX_SOUND_SAMPLES:,} samples over "
            "all channels; split it or resample it."
        )
