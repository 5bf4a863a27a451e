"""The boxes that a detector draws on a picture."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from natpn_adapters.answers.kind import Answered, Kind, is_a, with_extras
from natpn_adapters.answers.pictures import picture_in
from natpn_adapters.answers.summaries import Tokens, at_depths, distributions, stacked, summarised
from natpn_adapters.hugging_face import media
from natpn_head.adapter import Encoded
from natpn_head.basics.notices import listed, warn
from natpn_head.data.answers import Answer
from natpn_head.labels.base import is_sequence, plain

CORNERS = ("xmin", "ymin", "xmax", "ymax")
LEAST_OVERLAP = 0.5

Box = tuple[str, list[float]]


class Boxes(Kind):
    """A box is right if it is the surest to match a true one's label, with an IoU of a half or more.

    A picture is right if all its boxes are, and none is missed.
    """

    name = "boxes"
    defaults: ClassVar = {"threshold": 0.5}

    @classmethod
    def answers_with(cls, model: Any) -> bool:
        # A detector that is prompted with texts has a tower for them.
        return is_a(model, "ForObjectDetection") and not hasattr(model.config, "text_config")

    @classmethod
    def needs(cls, model: Any) -> str:
        return "image"

    def display(self, item: Any) -> Any:
        return picture_in(item)

    def encode(self, item: Any) -> Encoded:
        picture = picture_in(item)
        tensors = media.encode_picture(self.processor, picture, False).tensors
        return Encoded(tensors | {"size": torch.tensor([picture.height, picture.width])})

    def answer(self, rows: Sequence[Encoded]) -> list[Answered]:
        batch = self.arguments([row.tensors for row in rows])
        output = self.model(**batch, output_hidden_states=True)
        sizes = torch.stack([row.tensors["size"] for row in rows])
        found = self.processor.post_process_object_detection(
            output, self.setting("threshold"), sizes
        )
        # YOLOS has one stack of blocks, with its queries after the patches.
        encoded, decoded = (
            at_depths(output.get(f"{part}_hidden_states") or output.hidden_states)
            for part in ("encoder", "decoder")
        )
        inputs = stacked([x.mean(1) if x.ndim == 3 else x.mean((2, 3)) for x in encoded])
        states = stacked([x[:, -output.logits.shape[1] :] for x in decoded])
        each = (found, sizes, output.logits, output.pred_boxes.float(), states, inputs)
        return list(map(self._answered, *each))

    def expected(self, item: Any, reference: Any) -> list[Box]:
        given = plain(reference)
        found = [self._box(x, reference) for x in (given if is_sequence(given) else [None])]
        own = {name.casefold() for name in self.model.config.id2label.values()}
        if unknown := sorted({label for label, _ in found} - own):
            warn(f"The model has no label {listed(unknown[:1])}, so it can only miss those boxes.")
        return found

    def judge(self, answer: Answer, expected: list[Box]) -> tuple[bool, list[bool]]:
        boxes, left, right = answer.value, list(expected), [False] * len(answer.value)
        for place in sorted(range(len(boxes)), key=lambda place: -boxes[place]["score"]):
            label, own = boxes[place]["label"].casefold(), [*boxes[place]["box"].values()]
            if alike := [box for box in left if box[0] == label]:
                overlaps = _overlaps(torch.tensor([own]), torch.tensor([x[1] for x in alike]))[0]
                if overlaps.max() >= LEAST_OVERLAP:
                    right[place] = True
                    left.remove(alike[int(overlaps.argmax())])
        return all(right) and not left, right

    def _answered(
        self,
        found: Mapping[str, Tensor],
        size: Tensor,
        logits: Tensor,
        centred: Tensor,
        states: Tensor,
        inputs: Tensor,
    ) -> Answered:
        """One picture's boxes, each read at the query that drew it."""
        boxes, labels, chances = found["boxes"].float(), found["labels"], found["scores"].float()
        drawn = torch.cat([centred[:, :2] + side * centred[:, 2:] for side in (-0.5, 0.5)], 1)
        relative = boxes / size.flip(0).repeat(2).to(boxes)
        queries = (relative[:, None] - drawn).abs().sum(-1).argmin(1)
        members = queries[:, None] == torch.arange(len(drawn), device=queries.device)
        members = torch.cat([members.new_ones(1, len(drawn)), members])
        log_probs, numbers = distributions(logits)
        own = torch.cat([chances.log().sum()[None], chances.log()])
        around = inputs.expand(len(members), -1, -1)
        layers, scores = summarised(Tokens(states, numbers), members, around, own)
        # Rivals are the other queries, by how much they overlap and how sure they are of this label.
        overlaps, theirs = _overlaps(relative, drawn) * ~members[1:], log_probs.exp().T[labels]
        is_alike, sides = labels[:, None] == labels, relative[:, 2:] - relative[:, :2]
        surer = _overlaps(relative, relative) * (chances > chances[:, None])
        extras = [(overlaps * theirs).amax(1), (overlaps * theirs).sum(1), overlaps.amax(1)]
        extras += [*sides.clamp(min=1e-3).log().T, is_alike.sum(1).log()]
        extras += [torch.cat([x, sides[:, :1] * 0], 1).amax(1) for x in (surer, surer * is_alike)]
        extras = [torch.cat([x.sum()[None] / max(len(x), 1), x]) for x in extras]
        corners, names = boxes.int().tolist(), self.model.config.id2label
        value = [
            {"score": score, "label": names[label], "box": dict(zip(CORNERS, box, strict=True))}
            for score, label, box in zip(chances.tolist(), labels.tolist(), corners, strict=True)
        ]
        answer = Answer(value, parts=list(map(Answer, value, map(tuple, corners))))
        scores = with_extras(scores, *extras, math.log1p(len(value)))
        return Answered(answer, inputs, layers, scores)

    def _box(self, entry: Any, reference: Any) -> Box:
        """One box of a reference. Its label may be the model's number for it."""
        try:
            label, box = plain(entry["label"]), entry["box"]
            label = self.model.config.id2label.get(label, label).strip().casefold()
            corners = [box[name] for name in CORNERS] if isinstance(box, Mapping) else box
            left, top, right, bottom = map(float, corners)
        except (TypeError, LookupError, ValueError, AttributeError) as error:
            raise ValueError(
                f'This reference is {reference!r:.60}. Give a list of {{"label": ..., "box": '
                "[left, top, right, bottom]}, which is empty if there is nothing to find."
            ) from error
        if not (left <= right and top <= bottom):
            raise ValueError(
                f"The box {box} ends before it starts. Give [left, top, right, bottom] in pixels, "
                "and not a width and a height."
            )
        return label, [left, top, right, bottom]


def _overlaps(first: Tensor, second: Tensor) -> Tensor:
    """The (N, M) intersections over unions of boxes that are given by their corners."""
    low = torch.maximum(first[:, None, :2], second[:, :2])
    shared = (torch.minimum(first[:, None, 2:], second[:, 2:]) - low).clamp(min=0).prod(-1)
    ours, theirs = ((x[:, 2:] - x[:, :2]).prod(-1) for x in (first, second))
    return shared / (ours[:, None] + theirs - shared).clamp(min=1e-9)
