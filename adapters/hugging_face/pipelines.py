"""A `transformers` pipeline that reports uncertainty, which the stock ones would drop."""

from typing import Any

from transformers import Pipeline

from natpn_head.model import NatPNModel

FIELDS = {
    "value": "label",
    "confidence": "score",
    "familiarity": "familiarity",
    "decision": "decision",
}


class NatPNPipeline(Pipeline):  # type: ignore[misc]
    """Returns a list with one dict per input. The model batches and preprocesses by itself."""

    def __init__(self, model: NatPNModel) -> None:
        # Not the base class's constructor: it expects a `PreTrainedModel`, and moves it.
        self.model, self.task = model, model.task

    def __call__(self, inputs: Any, **options: Any) -> list[dict[str, Any]]:
        return self.run_single(inputs, *self._sanitize_parameters(**options))

    def run_single(
        self, inputs: Any, _: Any, options: dict[str, Any], __: Any
    ) -> list[dict[str, Any]]:
        return self.postprocess(self._forward(self.preprocess(inputs), **options))

    def _sanitize_parameters(self, batch_size: int = 32) -> tuple[dict[str, Any], ...]:
        return {}, {"batch_size": batch_size}, {}

    def preprocess(self, inputs: Any) -> Any:
        return inputs

    def _forward(self, inputs: Any, batch_size: int) -> Any:
        return self.model.predict(inputs, batch_size=batch_size, progress=False)

    def postprocess(self, prediction: Any) -> list[dict[str, Any]]:
        records = prediction.to_records()
        return [{name: record.get(field) for field, name in FIELDS.items()} for record in records]

    def save_pretrained(self, path: Any) -> None:
        self.model.save_pretrained(path)

    def __repr__(self) -> str:
        return f"NatPNPipeline({type(self.model.backbone).__name__}, task={self.task!r})"


def build_pipeline(model: NatPNModel) -> NatPNPipeline:
    if not isinstance(model, NatPNModel):
        raise ValueError("pipeline needs a model from attach or load.")
    return NatPNPipeline(model)
