"""The adapter of task="answers": the model answers as it always did, and is read as it does so."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from natpn_adapters.answers.boxes import Boxes
from natpn_adapters.answers.entities import Entities
from natpn_adapters.answers.generated import GeneratedText
from natpn_adapters.answers.kind import Kind
from natpn_adapters.answers.spans import Span
from natpn_adapters.answers.transcripts import CtcTranscript, GeneratedTranscript
from natpn_adapters.hooked import comes_from, unwrapped
from natpn_adapters.hub import Location
from natpn_adapters.hugging_face import origins, sounds, sources
from natpn_adapters.hugging_face.adapter import TEXT_LOOKAHEAD
from natpn_adapters.hugging_face.preprocessing import HUB_OPTIONS
from natpn_adapters.items import is_one_image
from natpn_head.adapter import Adapter, Encoded
from natpn_head.data.answers import Answer, packed_answers
from natpn_head.data.rows import Reading, join_padded
from natpn_head.encoding.batches import digest
from natpn_head.labels.base import plain

# The first that fits a model gets it. A new kind is a file and an entry here.
KINDS: list[type[Kind]] = [Span, Entities, Boxes, CtcTranscript, GeneratedText, GeneratedTranscript]
MODALITIES = {"picture and text": "image", "sound and text": "audio"}


class AnswerAdapter(Adapter):
    """Its `plan` holds the user's decoding settings, and whether they have a judge of their own."""

    priority = 4
    _only_task = "answers"

    def __init__(self, backbone: nn.Module, **options: Any) -> None:
        super().__init__(backbone, **options)
        if unused := [name for name in ("layer", "pooling") if getattr(self, name) is not None]:
            raise ValueError(f'{unused[0]}= does not apply to task="answers"; leave it out.')
        model = unwrapped(backbone)
        fitting = [kind for kind in KINDS if kind.answers_with(model)]
        adaptation = getattr(backbone, "active_peft_config", None)
        if not fitting or getattr(adaptation, "is_prompt_learning", False):
            raise ValueError(
                f"A {type(backbone).__name__} gives no text, span, entities, transcript or boxes "
                "that we can follow. Load it with its task's class, such as AutoModelForCausalLM; "
                "for a classifier, attach with keep_classifier=True and its own task."
            )
        self._kind_class, self._needs = fitting[0], fitting[0].needs(model)
        self._origin: origins.Origin | None = None
        self._judge: Callable[[Any, Any], Any] | None = None
        self.plan = {
            "answers": fitting[0].name,
            "modality": MODALITIES.get(self._needs, self._needs),
        }
        if self._needs == "text":
            self.lookahead = TEXT_LOOKAHEAD
        if fitting[0] is GeneratedText:  # each step costs nearly the same for few rows as for many
            self._cpu_padding = math.inf

    @classmethod
    def accepts(cls, backbone: nn.Module) -> bool:
        return comes_from(backbone, "transformers") and hasattr(backbone, "main_input_name")

    @classmethod
    def open(cls, name: str, keep_classifier: bool, **options: Any) -> nn.Module | None:
        dtype, root = options.pop("dtype", torch.float32), Location.of(name, **options)
        root.find("config.json")
        root = root.pinned("config.json")
        model: nn.Module | None = sources.open_checkpoint(root, root, dtype, whole=True)
        return model

    def configure(self, **options: Any) -> None:
        hub = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
        judge, generation = options.pop("judge", None), options.pop("generation", None)
        max_length = options.pop("max_length", None) if self._needs == "text" else None
        super().configure(**options)
        if judge is not None:
            if not callable(judge):
                raise ValueError(f"judge is {judge!r:.60}. Pass a function of (answer, reference).")
            vars(self)["_judge"], self.plan["has_judge"] = judge, True
        if generation is not None:
            self.plan["generation"] = _as_json(generation)
        if max_length is not None:
            if not isinstance(max_length, Integral) or int(max_length) < 8:
                raise ValueError(f"max_length={max_length!r} is not valid; use 8 or more.")
            self.plan["max_length"] = int(max_length)
        self._origin = origins.origin_of(unwrapped(self.backbone), **hub)
        self.follow_plan()

    def follow_plan(self) -> None:
        model = unwrapped(self.backbone)
        self._origin = self._origin or origins.origin_of(model)
        processor = self.processor
        if processor is None:
            processor = sources.find_processor(self._origin, self._needs)
        if self._needs == "text":
            processor = getattr(processor, "tokenizer", processor)
        has_parts = self._needs not in MODALITIES or hasattr(processor, "tokenizer")
        if not hasattr(processor, "save_pretrained") or not has_parts:
            raise ValueError(
                f"This model needs its {sources.PROCESSORS[self._needs]}, and none was found with "
                "it. Load one, and pass it as processor=."
            )
        vars(self)["processor"], settings = processor, self.plan.get("generation", {})
        self.kind = self._kind_class(model, processor, settings, self.plan.get("max_length"))
        self.kind.check_settings()

    def encode(self, items: Sequence[Any], per_position: bool) -> list[Encoded]:
        return list(map(self.kind.encode, items))

    def batch_key(self, row: Encoded) -> Any:
        return self.kind.batch_key(row)

    def collate(self, rows: Sequence[Encoded]) -> dict[str, Any]:
        """Each kind pads and places its rows itself."""
        return {"rows": rows}

    def place(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        return dict(batch)

    def read(self, batch: Mapping[str, Any], per_position: bool, statistics: bool) -> Reading:
        found, device = self.kind.answer(batch["rows"]), self.placement()[0]
        inputs = torch.stack([own.inputs for own in found]).to(device)
        return Reading(
            latent=inputs[:, -1],
            layers=inputs[:, :-1],
            answers=packed_answers([own.answer for own in found]),
            answer_layers=join_padded([own.layers[None].to(device) for own in found]),
            own_scores=join_padded([own.scores[None].to(device) for own in found]),
        )

    def carries_answer(self, item: Any) -> bool:
        return self.kind.carries_answer(item)

    def check_reference(self, item: Any, reference: Any) -> None:
        if self._verdict_in(item, reference) is not None:
            return
        if self.plan.get("has_judge") and self._judge is None:
            raise ValueError(
                "This head was fitted with your own judge, which cannot be saved. Pass it again: "
                "load(path, judge=...)."
            )
        if self._judge is None:
            self.kind.expected(item, reference)

    def verdicts(self, item: Any, answer: Answer, reference: Any) -> tuple[bool, list[bool]]:
        if (verdict := self._verdict_in(item, reference)) is not None:
            return verdict, []
        if self._judge is None:
            return self.kind.judge(answer, self.kind.expected(item, reference))
        try:
            said = plain(self._judge(answer.value, reference))
        except Exception as error:
            raise ValueError(f"The judge raised {error!r} on {answer.value!r:.60}.") from error
        if answer.parts is not None and np.shape(said) == (len(answer.parts),):
            if all(x in (0, 1) for x in said):
                return all(said), list(map(bool, said))
        elif not np.ndim(said) and said in (0, 1):
            try:
                return bool(said), self.kind.judge(answer, self.kind.expected(item, reference))[1]
            except ValueError:  # a reference that only the user's judge can read
                return bool(said), []
        each = ", or a list with one of those per item" * (answer.parts is not None)
        raise ValueError(f"The judge gave {said!r:.60}. It must give True or False{each}.")

    def _verdict_in(self, item: Any, reference: Any) -> bool | None:
        """A reference that is itself a verdict, such as a thumb up; None for any other."""
        given, is_for_judge = plain(reference), self.plan.get("has_judge")
        is_verdict = isinstance(given, bool) and (self.carries_answer(item) or not is_for_judge)
        return given if is_verdict else None

    def decoding(self) -> str:
        settings = dict(sorted(self.plan.get("generation", {}).items()))
        own = _generation_config(self.backbone) or {}
        effective = json.dumps({**own, **self.kind.defaults, **settings}, sort_keys=True)
        return f"decoding {settings or 'as usual'} (#{digest(effective.encode()) % 16**8:08x})"

    def is_one_input(self, shape: Sequence[int]) -> bool:
        if self.takes_images():
            return is_one_image(shape)
        return self.plan["modality"] == "audio" and sounds.is_waveform(shape)

    def is_one_object(self, value: Any) -> bool:
        return self.kind.is_one_object(value)

    def display(self, item: Any) -> Any:
        return self.kind.display(item)

    def takes_images(self) -> bool:
        return bool(self.plan["modality"] == "image")

    def weights(self) -> dict[str, Tensor]:
        return {name: x for name, x in super().weights().items() if "pooler." not in name}

    def source(self) -> dict[str, Any] | None:
        source = sources.describe(self.backbone, self._origin)
        return source and source | {"generation_config": _generation_config(self.backbone)}

    @classmethod
    def rebuild(cls, source: Mapping[str, Any], download: bool, **options: Any) -> nn.Module:
        model: nn.Module = sources.rebuild(source, download, options.get("token"))
        if (saved := source["generation_config"]) is not None:
            with sources.quietly():
                unwrapped(model).generation_config = sources.library().GenerationConfig(**saved)
        return model

    def save_processor(self, folder: Path) -> bool:
        return sources.save_processor(self.processor, folder)

    @classmethod
    def load_processor(cls, folder: Path) -> Any:
        return sources.load_processor(folder)


def _generation_config(backbone: nn.Module) -> dict[str, Any] | None:
    """The decoding settings that the model itself holds, as JSON; None if it does not generate."""
    model = unwrapped(backbone)
    if not model.can_generate():
        return None
    own = json.loads(model.generation_config.to_json_string(use_diff=False))
    is_setting = {name for name in own if name[0] != "_"} - {"transformers_version"}
    return {name: x for name, x in own.items() if name in is_setting and x is not None}


def _as_json(generation: Any) -> dict[str, Any]:
    """The user's settings, which are saved with the head, from a dict or a `GenerationConfig`."""
    given = generation.to_diff_dict() if hasattr(generation, "to_diff_dict") else generation
    try:
        settings = json.loads(json.dumps({name: plain(x) for name, x in given.items()}))
    except (TypeError, AttributeError) as error:
        raise ValueError(
            f"generation is {generation!r:.60}. Pass a dict of plain values, which can be saved "
            'with the head, such as {"max_new_tokens": 20}.'
        ) from error
    return {name: x for name, x in settings.items() if name != "transformers_version"}
