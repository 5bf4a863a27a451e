"""A `transformers` pipeline that reports uncertainty, which the stock ones would drop."""

from typing import Any

import torch
from transformers import Pipeline

from natpn_head.model import NatPNModel

FIELDS = {
    "value": "label",
    "confidence": "score",
    "familiarity": "familiarity",
    "decision": "decision",
}


class NatPNPipeline(Pipeline):  # type: ignore[misc]
    """Returns one dict per input, or with `top_k` a list of them. The model batches by itself."""

    def __init__(self, model: NatPNModel, **options: Any) -> None:
        # Not the base class's constructor: it expects a `PreTrainedModel`, and moves it.
        self.model, self.task = model, model.task
        self._options = options
        self._sanitize_parameters(**options)

    def __call__(self, inputs: Any, **options: Any) -> list[Any]:
        return self.run_single(inputs, *self._sanitize_parameters(**self._options | options))

    def run_single(
        self, inputs: Any, _: Any, options: dict[str, Any], shown: dict[str, Any]
    ) -> list[Any]:
        return self.postprocess(self._forward(self.preprocess(inputs), **options), **shown)

    def _sanitize_parameters(
        self, batch_size: int = 32, truncation: bool | str = True, **shown: Any
    ) -> tuple[dict[str, Any], ...]:
        if unknown := sorted(shown.keys() - {"top_k"}):
            raise ValueError(
                f"This pipeline takes batch_size, top_k and truncation, not {unknown[0]}. Settings "
                "such as max_length go to attach, since the head is fitted with them."
            )
        top_k = shown.get("top_k")
        if top_k is not None and (not isinstance(top_k, int) or top_k < 1):
            raise ValueError(f"top_k={top_k!r} is not valid; use 1 or more, or None for all.")
        may_cut = truncation not in (False, "do_not_truncate")
        return {}, {"batch_size": batch_size, "may_cut": may_cut}, shown

    def preprocess(self, inputs: Any) -> Any:
        return inputs

    def _forward(self, inputs: Any, batch_size: int, may_cut: bool) -> Any:
        prediction = self.model.predict(inputs, batch_size=batch_size, progress=False)
        if not may_cut and prediction.truncated.any():
            raise ValueError(
                f"Row {int(prediction.truncated.nonzero()[0, 0])} is longer than the model takes. "
                'Pass truncation=True, or attach with long_texts="chunk".'
            )
        return prediction

    def postprocess(self, prediction: Any, **shown: Any) -> list[Any]:
        records = prediction.to_records()
        best = [{name: record.get(field) for field, name in FIELDS.items()} for record in records]
        if "top_k" not in shown:
            return best
        if prediction.probs is None or prediction.mask is not None:
            raise ValueError("top_k needs classes, and one answer per input; leave it out.")
        # A kept classifier's own label stays first, even where the head doubts it.
        is_value = [[name == own for name in prediction.classes] for own in prediction.value]
        order = (prediction.probs + torch.tensor(is_value).view_as(prediction.probs)).argsort(
            -1, True
        )
        order = order[:, : shown["top_k"]]
        scores, ranked = prediction.probs.gather(1, order).tolist(), order.tolist()
        return [
            [row | {"label": prediction.classes[i], "score": p} for i, p in zip(*each, strict=True)]
            for row, *each in zip(best, ranked, scores, strict=True)
        ]

    def save_pretrained(self, path: Any) -> None:
        self.model.save_pretrained(path)

    def __repr__(self) -> str:
        return f"NatPNPipeline({type(self.model.backbone).__name__}, task={self.task!r})"


def build_pipeline(model: NatPNModel, **options: Any) -> NatPNPipeline:
    if not isinstance(model, NatPNModel):
        raise ValueError("pipeline needs a model from attach or load.")
    return NatPNPipeline(model, **options)
