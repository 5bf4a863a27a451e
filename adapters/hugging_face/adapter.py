"""The adapter for transformers models, bare or with a classifier, and inside PEFT."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from natpn_adapters.hooked import (
    HookedAdapter,
    Route,
    comes_from,
    mode_of,
    repeated_blocks,
    unwrapped,
)
from natpn_adapters.hub import Location
from natpn_adapters.hugging_face import padding, routes, sentences, sources, towers, windows
from natpn_adapters.hugging_face.preprocessing import Preprocessor
from natpn_adapters.hugging_face.stages import Stages
from natpn_adapters.pooling import at_matching_token
from natpn_adapters.tracing import Trace
from natpn_head.adapter import Encoded
from natpn_head.data.rows import Reading
from natpn_head.encoding.encoder import NAMES_NEED

MAIN_INPUTS = ("input_ids", "inputs_embeds", "pixel_values", "input_values", "input_features")
PROBLEM_TYPES = {
    "regression": "regression",
    "multi_label_classification": "multilabel",
    "single_label_classification": "classification",
}
# Texts are sorted by length within this many.
TEXT_LOOKAHEAD = 2048


class HuggingFaceAdapter(HookedAdapter):
    priority = 4

    def __init__(self, backbone: nn.Module, **options: Any) -> None:
        if _is_sentence_transformer(backbone):
            whole: Any = backbone
            backbone, sentence = whole[0].auto_model, sentences.from_object(whole)
        else:
            sentence = vars(unwrapped(backbone)).get(sentences.ATTRIBUTE)
        if any(weight.is_meta for weight in backbone.parameters()):
            raise ValueError(
                "Some of this model's weights are offloaded, or were never loaded. Load it with a "
                "device_map that keeps them all in memory."
            )
        super().__init__(backbone, **options)
        uses_stages = sentence and self.pooling is None and self.layer is None
        self.stages = Stages(sentence.stages if uses_stages else ())
        self._class_names = [kind.__name__ for kind in type(self.core).__mro__]
        self._classifies = any(map(sources.is_classifier, self._class_names))
        self._inputs = Preprocessor(self, sentence)
        self._set_pad_id = False
        if self.keep_classifier and not self._classifies:
            raise ValueError(
                f"A {type(self.core).__name__} has no classifier to keep. Attach a model that "
                "classifies, or use keep_classifier=False and give labels. To keep its own answers, "
                'use task="answers".'
            )
        if self._inputs.own_modality == "text":
            self.lookahead = TEXT_LOOKAHEAD

    @classmethod
    def accepts(cls, backbone: nn.Module) -> bool:
        is_model = comes_from(backbone, "transformers") and hasattr(backbone, "main_input_name")
        return is_model or _is_sentence_transformer(backbone)

    @classmethod
    def open(cls, name: str, keep_classifier: bool, **options: Any) -> nn.Module | None:
        dtype = options.pop("dtype", torch.float32)
        model: nn.Module | None = sources.open_model(Location.of(name, **options), dtype)
        return model

    def configure(self, **options: Any) -> None:
        self._inputs.configure(options)
        if len(self.stages):
            self.plan["sentence"]["stages"] = self.stages.digest()

    def encode(self, items: Sequence[Any], per_position: bool) -> list[Encoded]:
        return self._inputs.encode(items, per_position)

    def is_one_input(self, shape: Sequence[int]) -> bool:
        return self._inputs.is_one(shape)

    def is_one_object(self, value: Any) -> bool:
        return self._inputs.is_one_object(value)

    def count_positions(self, item: Any) -> int | None:
        return self._inputs.count_positions(item)

    def display(self, item: Any) -> Any:
        return self._inputs.display(item)

    def takes_images(self) -> bool:
        return self._inputs.modality == "image"

    def second_tower(self, texts: list[str]) -> tuple[Tensor, float] | None:
        if self._inputs.modality == "text":
            return None
        if self._inputs.own_modality is not None:
            raise ValueError(f"A {type(self.core).__name__} cannot read names. {NAMES_NEED}")
        if self.layer is not None or self.pooling is not None:
            raise ValueError("Only the towers' own outputs match; leave out layer= and pooling=.")
        found = towers.read_texts(self.core, self._inputs.tower_tokenizer(), texts)
        self.plan["modality"] = "image"
        return found

    def embeds_sentences(self) -> bool:
        return "sentence" in self.plan or self._inputs.own_modality is None

    def made_up_inputs(self) -> list[Any]:
        return self._inputs.made_up()

    def preprocessing(self) -> dict[str, Any]:
        unpadded = any(
            isinstance(r, dict) and r.get("padding") == "none" for r in self.plan.values()
        )
        return {**self._inputs.describe(), "padding": "none" if unpadded else "any"}

    def free_dimensions(self, name: str, tensor: Tensor) -> list[int]:
        is_fixed = "input_features" in self._inputs.argument_names or self.takes_images()
        return [1] if tensor.ndim == 2 and not is_fixed else []

    def name_arguments(self, positional: Sequence[Any]) -> dict[str, Any]:
        return dict(
            zip(routes.parameter_names(type(self.core).forward)[1:], positional, strict=False)
        )

    def main_input(self, batch: Mapping[str, Any]) -> Tensor:
        found = [batch[name] for name in MAIN_INPUTS if name in batch]
        return found[0] if found else super().main_input(batch)

    def batch_key(self, row: Encoded) -> Any:
        sides = [
            self.plan[mode].get("padding") for mode in ("pooled", "positions") if mode in self.plan
        ]
        can_pad = windows.LENGTHS in row.tensors or {*sides} <= {"right", "left"}
        return list(row.tensors) if can_pad else super().batch_key(row)

    def collate(self, rows: Sequence[Encoded]) -> dict[str, Tensor]:
        if "input_ids" not in rows[0].tensors:
            return super().collate(rows)
        return padding.pad_right(rows, self.plan.get("pad_id", 0))

    def prepare(self, example: Encoded, per_position: bool) -> None:
        if mode_of(per_position) not in self.plan:
            if windows.LENGTHS in example.tensors:
                example = windows.unpack(example.tensors)[0]
            self._inputs.settle(example)
            self._give_pad_id()
        super().prepare(example, per_position)

    def find_route(self, batch: Mapping[str, Tensor], per_position: bool) -> tuple[Route, Trace]:
        model = self.core
        unpooled = per_position or self.pooling is not None
        whole = self.keep_classifier or (
            self._classifies
            and (self.layer is not None or not unpooled or self.predicts_per_position())
        )
        route = routes.entry_route(
            model, "model" if whole else routes.body_of(model, self._inputs.modality, per_position)
        )
        try:
            trace = Trace(model, lambda: routes.invoke(model, batch, route))
        except (TypeError, AttributeError, IndexError) as error:
            raise ValueError(
                f"A {type(model).__name__} does not run on {list(batch)} alone ({error}). Pass "
                "inputs as a dict of all the tensors that it needs, made by its own processor."
            ) from error
        if self.layer is not None:
            return route | self.named_layer(trace), trace
        if whole:
            return route | routes.classifier_route(trace, trace.result["logits"]), trace
        if "sentence" in self.plan and not unpooled:
            return route | {"sentence": True, "pooling": self.plan["sentence"]["pooling"]}, trace
        return route | routes.state_route(model, batch, route, trace, unpooled), trace

    def finish_route(self, route: Route, example: Encoded, per_position: bool) -> None:
        route["as_map"] = per_position and "pixel_values" in example.tensors
        super().finish_route(route, example, per_position)
        if "input_ids" in example.tensors:

            def read(batch: Mapping[str, Any]) -> Reading:
                return HookedAdapter.read(self, self.place(batch), per_position, statistics=True)

            eps = torch.finfo(self.placement()[1]).eps
            route["padding"] = padding.harmless_side(example, self.plan["pad_id"], read, eps)

    def unlike_rows(self, example: Encoded, count: int) -> list[Encoded]:
        side = self.plan[mode_of(False)].get("padding")
        if side in ("right", "left"):
            return [padding.of_length(example, count + 1 + i) for i in range(count)]
        return [example] * count if side else super().unlike_rows(example, count)

    def follow_plan(self) -> None:
        super().follow_plan()
        self._give_pad_id()

    def _give_pad_id(self) -> None:
        """A decoder's classifier refuses batches unless its config names a padding token."""
        config = self.core.config.get_text_config()
        if (
            self._classifies
            and "pad_id" in self.plan
            and getattr(config, "pad_token_id", None) is None
        ):
            config.pad_token_id, self._set_pad_id = self.plan["pad_id"], True

    def release(self) -> None:
        super().release()
        if self._set_pad_id:
            self.core.config.get_text_config().pad_token_id, self._set_pad_id = None, False

    def read(self, batch: Mapping[str, Any], per_position: bool, statistics: bool) -> Reading:
        if windows.LENGTHS in batch:
            each = partial(self.read, per_position=per_position, statistics=statistics)
            return windows.read(batch, self.plan["pad_id"], each)
        side = self.plan[mode_of(per_position)].get("padding")
        if side is None or getattr(batch.get("attention_mask"), "ndim", 0) != 2:
            return super().read(batch, per_position, statistics)
        plainly = partial(
            HookedAdapter.read, self, per_position=per_position, statistics=statistics
        )
        return padding.read_on_side(batch, side, plainly)

    def run(self, batch: Mapping[str, Any], route: Route) -> tuple[Tensor | None, Tensor | None]:
        output = routes.invoke(self.core, batch, route)
        if route.get("sentence"):
            return self.stages.embedding(output, batch, self.plan["sentence"]), None
        return output[route["field"]] if "field" in route else None, output.get("logits")

    def arrange(
        self, batch: Mapping[str, Any], route: Route, features: Any, logits: Any, tapped_output: Any
    ) -> tuple[Tensor, Tensor | None]:
        if route.get("at_token") and self.pooling is None:
            features = at_matching_token(features, tapped_output, logits)
        features, logits = super().arrange(batch, route, features, logits, tapped_output)
        if route.get("as_map") and features.ndim == 3:
            features = routes.as_map(features, batch["pixel_values"])
        return features, logits

    def output_names(self) -> list[Any]:
        names = [name for _, name in sorted((self.core.config.id2label or {}).items())]
        # Some label sets repeat a name, as ImageNet does "crane".
        return [f"{name} ({i})" if name in names[:i] else name for i, name in enumerate(names)]

    def own_task(self) -> str | None:
        stated = PROBLEM_TYPES.get(getattr(self.core.config, "problem_type", None) or "")
        is_single = self.core.config.num_labels == 1 and self.task in ("classification", "ordinal")
        return stated or ("regression" if is_single else None)

    def predicts_per_position(self) -> bool:
        marks = ("ForTokenClassification", "ForSemanticSegmentation", "FrameClassification")
        return any(mark in name for name in self._class_names for mark in marks)

    def weights(self) -> dict[str, Tensor]:
        uses_pooler = self._classifies or "pooler" in (self.layer or "")
        return {n: x for n, x in super().weights().items() if uses_pooler or "pooler." not in n}

    def blocks(self) -> list[nn.Module]:
        call = (
            "model" if self._classifies else routes.body_of(self.core, self._inputs.modality, False)
        )
        tower = {"get_text_features": "text_model", "get_image_features": "vision_model"}.get(call)
        root = (
            getattr(self.core, tower, self.core) if tower else routes.entry_of(self.core, call)[0]
        )
        return repeated_blocks(root) or super().blocks()

    def enable_checkpointing(self, *args: Any, **kwargs: Any) -> None:
        enable = getattr(self.core, "activation_checkpointing_enable", None)
        (enable or self.core.gradient_checkpointing_enable)(*args, **kwargs)

    def source(self) -> dict[str, Any] | None:
        return sources.describe(self.backbone, self._inputs.origin)

    @classmethod
    def rebuild(cls, source: Mapping[str, Any], download: bool, **options: Any) -> nn.Module:
        model: nn.Module = sources.rebuild(source, download, options.get("token"))
        return model

    def save_parts(self, folder: Path) -> bool:
        if len(self.stages):
            self.stages.save(folder)
        return bool(len(self.stages))

    def load_parts(self, folder: Path | None) -> None:
        is_given = len(self.stages) and self.stages.digest() == self.plan.get("sentence", {}).get(
            "stages"
        )
        if not is_given:
            self.stages = Stages() if folder is None else Stages.load(folder)

    def save_processor(self, folder: Path) -> bool:
        return self._inputs.save(folder)

    @classmethod
    def load_processor(cls, folder: Path) -> Any:
        return sources.load_processor(folder)


def _is_sentence_transformer(backbone: nn.Module) -> bool:
    return sentences.is_model(backbone) and sentences.has_plain_transformer(backbone)
