"""Sends each input to the tokenizer, the image processor or the feature extractor."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from natpn_adapters import items as kinds
from natpn_adapters.hooked import HookedAdapter, mode_of
from natpn_adapters.hub import HubError
from natpn_adapters.hugging_face import media, origins, sounds, sources, text_settings, texts
from natpn_adapters.hugging_face.routes import parameter_names
from natpn_adapters.hugging_face.sentences import Sentence
from natpn_adapters.placing import without_centre_crop
from natpn_head.adapter import Encoded
from natpn_head.basics.notices import warn

READY_INPUTS = {
    "input_ids": "text",
    "pixel_values": "image",
    "input_values": "audio",
    "input_features": "audio",
}
PARTS = {"text": "tokenizer", "image": "image_processor", "audio": "feature_extractor"}
COLUMNS = {"image": ("image", "img"), "audio": ("audio",)}
HUB_OPTIONS = ("revision", "subfolder", "token")
MADE_UP_TEXTS = [
    "A short one.",
    "Here is a somewhat longer sentence, to give the batch some padding.",
]


class Preprocessor:
    def __init__(self, adapter: HookedAdapter, sentence: Sentence | None) -> None:
        self._adapter, self._sentence = adapter, sentence
        model = adapter.core
        self.argument_names = parameter_names(type(model).forward)
        has_towers = hasattr(model, "get_image_features") and hasattr(model, "get_text_features")
        main = model.main_input_name
        if main not in self.argument_names or main not in READY_INPUTS:
            main = next((name for name in self.argument_names if name in READY_INPUTS), main)
        self._main = main
        # A model with two towers uses whichever the first inputs are for.
        self.own_modality = None if has_towers else READY_INPUTS.get(main, "other")
        self._found: dict[str, Any] = {}
        if sentence is not None and sentence.tokenizer is not None:
            self._found["text"] = sentence.tokenizer
        self._hub_options: dict[str, Any] = {}
        self._unanswered = ""

    @cached_property
    def origin(self) -> origins.Origin | None:
        return origins.origin_of(self._adapter.core, **self._hub_options)

    def configure(self, options: Mapping[str, Any]) -> None:
        self._hub_options = {name: x for name, x in options.items() if name in HUB_OPTIONS}
        text_options = {name: x for name, x in options.items() if name not in HUB_OPTIONS}
        if text_options and self.own_modality not in ("text", None):
            raise ValueError(f"{next(iter(text_options))}= is for a model of texts; leave it out.")
        if text_options or self.own_modality == "text":
            self._plan_texts(**text_options)
            if text_options:
                self._text_encoder().check_room()

    def _plan_texts(self, **options: Any) -> None:
        adapter, sentence = self._adapter, self._sentence
        has_pooling = adapter.pooling is not None or adapter.layer is not None
        if sentence is None:
            classifies = any(sources.is_classifier(x.__name__) for x in type(adapter.core).__mro__)
            origin = None if classifies else self.origin
            sentence = text_settings.sentence_of(origin, has_pooling)
        if sentence.unanswered:
            if not has_pooling and self.own_modality == "text":
                text_settings.check_unknown_pooling(adapter.core, self.origin, sentence.unanswered)
            warn(
                f"{sentence.unanswered} If this is a sentence-transformers model, its own pooling, "
                "prompt and length limit are not used."
            )
        adapter.plan |= text_settings.text_plan(
            adapter.core, self._tokenizer(), sentence, **options
        )
        if (sentence.pooling or sentence.stages) and not has_pooling:
            counts_prompt = sentence.stages or not sentence.pools_prompt
            adapter.plan["sentence"] = {
                "pooling": sentence.pooling,
                "prompt_tokens": self._text_encoder().prompt_tokens() if counts_prompt else 0,
                "width": sentence.width,
            }

    def _tokenizer(self) -> Any:
        """The tokenizer, or None if there is none. Beside a function of the caller's, it is the model's."""
        given = self._adapter.processor
        return self._own("text") if _is_function(given) else self._processor("text", False)

    def tower_tokenizer(self) -> Any:
        """The tokenizer of a two-tower model that reads pictures, or None if there is none."""
        return getattr(self._adapter.processor, "tokenizer", None) or self._own("text")

    def _text_encoder(self) -> texts.TextEncoder:
        if "max_length" not in self._adapter.plan:
            self._plan_texts()
        plan = self._adapter.plan
        return texts.TextEncoder(
            self._tokenizer(),
            plan["max_length"],
            closing_ids=self._closing_ids,
            **{name: plan[name] for name in ("chunks", "prompt", "lower_case") if name in plan},
        )

    @cached_property
    def _closing_ids(self) -> tuple[int, ...]:
        config = self._adapter.core.config.get_text_config()
        ids = (getattr(config, f"{kind}_token_id", None) for kind in ("eos", "sep"))
        return tuple(i for i in ids if isinstance(i, int))

    @property
    def modality(self) -> str:
        return str(self._adapter.plan.get("modality") or self.own_modality or "image")

    def settle(self, example: Encoded) -> None:
        """Records in the plan what the first inputs showed."""
        plan = self._adapter.plan
        plan["modality"] = self.own_modality or (
            "text" if "input_ids" in example.tensors else "image"
        )
        if "input_ids" in example.tensors:
            config, tokenizer = self._adapter.core.config.get_text_config(), self._tokenizer()
            holders = [(config, "pad"), (tokenizer, "pad"), (tokenizer, "eos"), (config, "eos")]
            ids = [getattr(holder, f"{kind}_token_id", None) for holder, kind in holders]
            size = getattr(config, "vocab_size", None) or texts.NO_LIMIT
            plan["pad_id"] = next((i for i in ids if isinstance(i, int) and 0 <= i < size), 0)

    def encode(self, items: Sequence[Any], per_position: bool) -> list[Encoded]:
        modality = (
            self._adapter.plan.get("modality") or self.own_modality or _guess_modality(items[0])
        )
        encoder = self._text_encoder() if modality == "text" else None
        if encoder and _is_function(self._adapter.processor):
            items = [self._through_function(item, encoder.prompt) for item in items]
        rows = [self._ready(item, modality, encoder) for item in items]
        raw = [item for item, row in zip(items, rows, strict=True) if row is None]
        if not raw:
            fresh = []
        elif encoder:
            self._processor("text")
            texts.warn_of_unread_texts(raw[0])
            fresh = encoder.words(raw, self._tag_names()) if per_position else encoder.texts(raw)
        else:
            fresh = [self._encode_media(item, modality, per_position) for item in raw]
        remaining = iter(fresh)
        return [row or next(remaining) for row in rows]

    def _tag_names(self) -> list[str]:
        """The names of a kept tagger's outputs; empty for any other model."""
        adapter = self._adapter
        is_tagger = adapter.keep_classifier and adapter.predicts_per_position()
        return [str(name) for name in adapter.output_names()] if is_tagger else []

    def _through_function(self, item: Any, prompt: str) -> Any:
        """Encodes one text with the caller's own function, which gives ids or a dict with `input_ids`."""
        if _is_numeric(item) or (isinstance(item, Mapping) and "input_ids" in item):
            return item
        if not isinstance(item, Mapping) or "text_pair" not in item:
            item = kinds.column_of(item, texts.TEXT_COLUMNS)
        result = self._adapter.processor(prompt + item if isinstance(item, str) else item)
        named = result if isinstance(result, Mapping) else {"input_ids": result}
        if "input_ids" not in named or isinstance(result, str):
            raise ValueError(
                f"processor= gave {result!r:.60}. For a text it must give token ids, or a dict with "
                '"input_ids". To put words before each text, use prompt=.'
            )
        tensors = {name: kinds.as_tensor(value) for name, value in named.items()}
        is_batch = tensors["input_ids"].ndim == 2 and len(tensors["input_ids"]) == 1
        return {name: x[0] for name, x in tensors.items()} if is_batch else tensors

    def _ready(self, item: Any, modality: str, encoder: texts.TextEncoder | None) -> Encoded | None:
        """Encodes an input that is already tensors; None for a raw one."""
        if isinstance(item, str):
            return None
        if isinstance(item, Mapping):
            if not any(name in item for name in (*READY_INPUTS, self._main)):
                return None
            wanted = (*self.argument_names, *READY_INPUTS, "attention_mask")
            tensors = {
                n: kinds.as_tensor(x) for n, x in item.items() if n in wanted and x is not None
            }
        elif modality == "text" and _is_numeric(item):
            tensors = {"input_ids": kinds.as_tensor(item)}
        else:
            return None
        if self.own_modality is None and ("input_ids" in tensors) != (modality == "text"):
            raise ValueError(
                f"This head reads the {modality} tower; attach again for the other one."
            )
        if "input_ids" not in tensors:
            return Encoded(tensors)
        row = (encoder or self._text_encoder()).ids(tensors)
        texts.check_ids(row.tensors["input_ids"], self._adapter.core)
        return row

    def _encode_media(self, item: Any, modality: str, per_position: bool) -> Encoded:
        if modality == "audio":
            return self._encode_sound(item)
        item = kinds.column_of(item, COLUMNS.get(modality, ()))
        if modality == "image":
            if (picture := kinds.picture_of(item)) is not None:
                processor, whole = self._processor("image"), self._adapter.reads_whole(per_position)
                if self._adapter.reads_patches:
                    processor = without_centre_crop(processor)
                return media.encode_picture(processor, picture, whole)
            pixels = kinds.as_tensor(item)
            channels = getattr(self._adapter.core.config, "num_channels", 3)
            pixels = pixels if pixels.ndim > 3 else kinds.ready_pixels(pixels, channels)
            return Encoded({"pixel_values": pixels})
        return Encoded({self._main: kinds.as_tensor(item)})

    def _encode_sound(self, item: Any) -> Encoded:
        if _is_function(self._adapter.processor):
            result = self._adapter.processor(_for_own_function(item))
            named = result if isinstance(result, Mapping) else {self._main: result}
            return Encoded({name: kinds.as_tensor(value) for name, value in named.items()})
        column = kinds.column_of(item, COLUMNS["audio"])
        is_array = isinstance(column, np.ndarray | torch.Tensor | list | tuple)
        is_bare = is_array and sounds.sound_of(item)[1] is None
        if is_bare and not sounds.is_waveform(kinds.as_tensor(column).shape):
            return Encoded({self._main: kinds.as_tensor(column)})
        extractor = self._processor("audio", required=not is_bare or self._main != "input_values")
        if extractor is None:
            samples = kinds.as_tensor(sounds.one_channel(column))
            return self._long_enough(Encoded({self._main: samples}))
        return self._long_enough(media.encode_waveform(extractor, item))

    def _long_enough(self, row: Encoded) -> Encoded:
        frames = getattr(self._adapter.core, "_get_feat_extract_output_lengths", None)
        samples = row.tensors.get("input_values")
        if frames and samples is not None and samples.ndim == 1 and frames(len(samples)) < 1:
            raise ValueError(f"This sound has {len(samples)} samples, too few for one frame.")
        return row

    def _processor(self, modality: str, required: bool = True) -> Any:
        given = self._adapter.processor
        if modality not in PARTS:
            return None
        if given is not None:
            is_joint = hasattr(given, "tokenizer") and hasattr(given, "save_pretrained")
            return getattr(given, PARTS[modality], given) if is_joint else given
        if self._own(modality) is None and required:
            if self._unanswered:
                raise OSError(self._unanswered)
            raise ValueError(
                f"No {PARTS[modality].replace('_', ' ')} was found with this model. Attach with "
                "processor=, or pass inputs that are already preprocessed."
            )
        return self._found[modality]

    def _own(self, modality: str) -> Any:
        if modality not in self._found:
            try:
                self._found[modality] = sources.find_processor(self.origin, modality)
            except HubError as error:  # which does not matter to inputs that are ready
                self._found[modality], self._unanswered = None, str(error)
        return self._found[modality]

    def is_one(self, shape: Sequence[int]) -> bool:
        if self.modality == "image" and (self.own_modality or len(shape) > 2):
            return kinds.is_one_image(shape)
        bands = getattr(self._adapter.core.config, "num_mel_bins", None)
        frames = (
            getattr(self._adapter.core.config, "max_length", None),
            2 * getattr(self._adapter.core.config, "max_source_positions", 0),
        )
        if self.modality == "audio" and sounds.is_waveform(shape) and shape[0] > shape[-1]:
            return True
        return len(shape) == 1 or tuple(shape) in ((frames[0], bands), (bands, frames[1]))

    def is_one_object(self, value: Any) -> bool:
        """Whether a value is one sound with its rate. Warns of two rows that may be one sound."""
        if self.modality != "audio":
            return False
        shape = list(value.shape) if isinstance(value, np.ndarray | torch.Tensor) else []
        if len(shape) == 2 and shape[0] == 2 < shape[1]:
            warn(
                f"An array of shape {tuple(shape)} is read as two sounds. For one stereo sound, "
                "pass [array]; for two sounds, list(array)."
            )
        return sounds.is_sound_with_rate(value)

    def count_positions(self, item: Any) -> int | None:
        if self.own_modality != "text":
            return None
        ids = item.get("input_ids") if isinstance(item, Mapping) else item
        positions = ids if _is_numeric(ids) else texts.words_of(item)
        return None if positions is None else len(positions)

    def display(self, item: Any) -> Any:
        if self.modality == "image":
            return kinds.picture_of(kinds.column_of(item, COLUMNS["image"]))
        text = kinds.column_of(item, texts.TEXT_COLUMNS)
        if isinstance(item, Mapping) and item.get("text_pair"):
            return f"{text}\n{item['text_pair']}"
        return text if isinstance(text, str) else " ".join(texts.words_of(item) or []) or None

    def made_up(self) -> list[Any]:
        has_processor = self._processor(self.modality, False) is not None
        if self.modality == "text":
            return MADE_UP_TEXTS if has_processor else [torch.arange(5, 9), torch.arange(5, 14)]
        if self.modality == "image" and has_processor:
            return kinds.noise_pictures()
        noise = 0.1 * np.random.default_rng(0).standard_normal(20_000, dtype=np.float32)
        return [noise[:12_000], noise] if self.modality == "audio" and has_processor else []

    def describe(self) -> dict[str, Any]:
        processor = self._processor(self.modality, required=False)
        plan = self._adapter.plan
        if plan.get("chunks"):
            raise ValueError('A graph reads one window, so long_texts="chunk" cannot be exported.')
        described = {n: plan.get(n) for n in ("max_length", "pad_id", "prompt", "lower_case")}
        if hasattr(processor, "backend_tokenizer"):
            described["tokenizer"] = json.loads(processor.backend_tokenizer.to_str()) | {
                "padding": None,  # both are state, which the last call has left
                "truncation": {
                    "direction": processor.truncation_side.title(),
                    "max_length": plan["max_length"],
                    "strategy": "LongestFirst",
                    "stride": 0,
                },
            }
        elif hasattr(processor, "to_json_string"):
            is_whole = self._adapter.reads_whole(per_position=mode_of(False) not in plan)
            changed = media.uncropping(processor) if is_whole else {}
            described["processor"] = json.loads(processor.to_json_string()) | changed
        return {name: value for name, value in described.items() if value is not None}

    def save(self, folder: Path) -> bool:
        processor = self._processor(self.modality, required=False)
        if type(processor).__name__ == "TimmWrapperImageProcessor":  # it saves nothing by itself
            self._adapter.core.config.to_json_file(folder / "config.json")
        return sources.save_processor(processor, folder)


def _is_function(processor: Any) -> bool:
    is_library = any(hasattr(processor, name) for name in ("save_pretrained", "sampling_rate"))
    return processor is not None and not is_library


def _for_own_function(item: Any) -> Any:
    """A sound as the caller's own function gets it. Warns if that leaves its rate behind."""
    column = kinds.column_of(item, COLUMNS["audio"])
    if isinstance(column, np.ndarray | torch.Tensor | tuple | list):
        column, rate = sounds.sound_of(item)
        if rate is not None:
            warn(
                f"processor= gets this sound's samples without their rate of {rate}. To give it "
                'both, pass {"array": ..., "sampling_rate": ...}.'
            )
    return column


def _is_numeric(item: Any) -> bool:
    if isinstance(item, list | tuple):
        return bool(item) and isinstance(item[0], int | float)
    return isinstance(item, torch.Tensor) or (
        isinstance(item, np.ndarray) and item.dtype.kind in "iuf"
    )


def _guess_modality(item: Any) -> str:
    if isinstance(item, Mapping):
        return "text" if "input_ids" in item or "text" in item else "image"
    if isinstance(item, str):
        return (
            "image" if Path(item[-16:]).suffix.lower() in Image.registered_extensions() else "text"
        )
    is_ids = _is_numeric(item) and np.ndim(item) == 1
    return "text" if is_ids or texts.is_pair(item) else "image"
