"""`compare`: several backbones on the same rows."""

import os
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from torch import nn

from natpn_head.attaching import attach
from natpn_head.basics.notices import warn
from natpn_head.basics.text_table import format_table
from natpn_head.data.frames import feature_columns
from natpn_head.data.kinds import kind_of_input
from natpn_head.data.rows import Batch
from natpn_head.data.source import Source
from natpn_head.encoding.batches import Pass
from natpn_head.evaluation.backbones import Mean, Trial, trial_of
from natpn_head.fitting.context import Context
from natpn_head.fitting.recipes import recipe_for
from natpn_head.head import NatPNHead
from natpn_head.model import NatPNModel
from natpn_head.review.results import Listing
from natpn_head.verbs.fit import Request, fit

# A fast one, an accurate one, and one that was trained in another way.
USUAL_BACKBONES = {
    "texts": [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "intfloat/e5-small-v2",
    ],
    "pictures": ["timm/resnet18.a1_in1k", "facebook/dinov2-small", "timm/resnet50.a1_in1k"],
    "sounds": ["openai/whisper-tiny", "openai/whisper-base", "facebook/wav2vec2-base-960h"],
}


@dataclass(frozen=True)
class Contender:
    """One backbone's results, or the `failure` that it has in their place."""

    backbone: str
    trial: Trial | None = None
    milliseconds: Mean | None = None
    megabytes: float | None = None
    failure: str | None = None


class Ranking(Listing[dict[str, Any]]):
    """What `compare` returns: a record per backbone, the best first. It prints as a table.

    A record has `backbone`, `accuracy` (for numbers, `mae`), `auroc`, `milliseconds`, `megabytes`,
    `verdict` and `error`. Each `..._margin` is half of a 90% interval.

    Attributes:
        best: The first backbone's model, fitted on all the rows.

    >>> natpn.compare([backbone], features, labels)[0]["accuracy"]
    1.0
    """

    def __init__(self, ranked: list[Contender], best: NatPNModel) -> None:
        self.best, self._quality = best, "mae" if best.classes is None else "accuracy"
        super().__init__(self._record_of(own, ranked[0]) for own in ranked)

    def _record(self, entry: dict[str, Any]) -> dict[str, Any]:
        return dict(entry)

    def _record_of(self, own: Contender, first: Contender) -> dict[str, Any]:
        trial, record = own.trial, dict[str, Any](backbone=own.backbone)
        means = (trial.quality, trial.detection, own.milliseconds) if trial else (None,) * 3
        for name, mean in zip((self._quality, "auroc", "milliseconds"), means, strict=True):
            record |= {name: mean and mean.value, f"{name}_margin": mean and mean.margin}
        verdict = "first" if own is first else _verdict(trial, first.trial, self._quality)
        return record | {"megabytes": own.megabytes, "verdict": verdict, "error": own.failure}

    def __repr__(self) -> str:
        def cell(own: dict[str, Any], name: str, form: str) -> str:
            return (
                "" if own[name] is None else f"{own[name]:{form}} ± {own[name + '_margin']:{form}}"
            )

        forms = {self._quality: ".3g" if self._quality == "mae" else ".3f"}
        forms |= {"auroc": ".3f", "milliseconds": ".1f"}
        rows = [
            [
                own["backbone"],
                *(cell(own, *pair) for pair in forms.items()),
                "" if own["error"] else f"{own['megabytes']:.0f}",
                own["verdict"],
            ]
            for own in self
        ]
        header = ["backbone", self._quality, "auroc", "ms per input", "MB", "against the first"]
        failures = [f"{own['backbone']}: {own['error']}" for own in self if own["error"]]
        return "\n".join([format_table(header, rows, most=None), *failures])


def compare(
    backbones: Any = None,
    inputs: Any = None,
    labels: Any = None,
    *,
    task: str = "classification",
    groups: Any = None,
    device: Any = None,
    batch_size: int = 32,
    progress: bool = True,
    **options: Any,
) -> Ranking:
    """Fits a head on each backbone, and ranks them on held-out rows. Each reads the inputs once.

    Args:
        backbones: Hub names, folders or modules. None takes a short list for the kind of input.
        inputs, labels, groups: As in `fit`. A few hundred rows are enough.
        task, options: As in `attach`; `order`, `config` and `backend` are some of the options.
        device: Where the backbones run, such as "cuda".
        batch_size, progress: As in `predict`.

    >>> natpn.compare([backbone], features, labels).best.predict([3, 3, 3, 3]).value
    ['high']
    """
    if inputs is None:
        raise ValueError(
            "compare needs inputs and labels. For the usual backbones, pass None first."
        )
    checked = NatPNHead(task, options.get("config"), order=options.get("order"))
    encoder = checked._encoder()
    context = Context(task, checked.head_config, encoder.device, encoder.dtype)
    if not recipe_for(context).has_decoder or options.get("keep_classifier"):
        raise ValueError(
            "compare ranks backbones by the labels that a head learns on them. For anomalies, "
            "answers and kept classifiers, fit each and call evaluate."
        )
    inputs, labels, groups = (
        list(x) if isinstance(x, Iterator) else x for x in (inputs, labels, groups)
    )
    if backbones is None:
        backbones = USUAL_BACKBONES[kind_of_input(inputs)]
    is_one = isinstance(backbones, str | os.PathLike | nn.Module)
    found, best, errors = list[Contender](), None, []
    for place, backbone in enumerate([backbones] if is_one else backbones):
        is_module = isinstance(backbone, nn.Module)
        name = f"{type(backbone).__name__} ({place})" if is_module else str(backbone)
        if progress:
            print(f"Trying {name}", file=sys.stderr)
        try:
            model = attach(backbone, task, **options).to(device)
            own = _tried(name, model, inputs, labels, groups, Pass(batch_size, progress))
        except Exception as error:  # whatever a backbone raises, the others are still worth trying
            errors.append(error)
            own = Contender(name, failure=" ".join(str(error).split()) or type(error).__name__)
        else:
            best = model if _loss(own) < min(map(_loss, found), default=np.inf) else best
        found.append(own)
    if best is None:
        raise errors[0] if errors else ValueError("There are no backbones to compare. Name some.")
    for own in (own for own in found if own.failure):
        warn(f"{own.backbone} is left out: {own.failure}")
    return Ranking(sorted(found, key=_loss), best)


def _tried(
    name: str, model: NatPNModel, inputs: Any, labels: Any, groups: Any, run: Pass
) -> Contender:
    """Fits the model, timing its one pass over the inputs, and measures it."""
    encoder, columns = model._encoder(), feature_columns(inputs, labels)
    times: list[np.ndarray] = []

    def timed(source: Source, run: Pass) -> Iterator[Batch]:
        start = time.perf_counter()
        for batch in encoder.batches(source, run):
            batch.items.latent[:1].cpu()  # waits for a GPU
            count = len(batch.inputs)
            times.append(np.full(count, 1000 * (time.perf_counter() - start) / count))
            yield batch
            start = time.perf_counter()

    def context() -> Context:
        return Context(model.task, model.head_config, encoder.device, encoder.dtype)

    own: dict[str, Any] = {"columns": columns, "read": timed, "order": model._order}
    request = Request(encoder.source(inputs, columns), run, labels, groups, **own)
    model._head = state = fit(encoder, None, context(), request)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the fit has given them
        trial = trial_of(state.memory.sample("compare"), state.labels, context())
    times = times[1:] or times  # the first batch also pays for probing the backbone
    batches = np.repeat(np.arange(len(times)), list(map(len, times)))
    weights = chain(model.backbone.parameters(), model.backbone.buffers())
    megabytes = sum(x.numel() * x.element_size() for x in weights) / 1e6
    return Contender(name, trial, Mean.of(np.concatenate(times), batches), megabytes)


def _loss(own: Contender) -> float:
    return np.inf if own.trial is None else own.trial.loss.value


def _verdict(own: Trial | None, first: Trial | None, quality: str) -> str:
    """How a backbone differs from the first, beyond what the draw of the rows could explain."""
    if own is None or first is None:
        return "failed"
    pairs = {quality: (own.quality, first.quality), "auroc": (own.detection, first.detection)}
    said = [
        f"{'higher' if ours.value > theirs.value else 'lower'} {name}"
        for name, (ours, theirs) in pairs.items()
        if ours and theirs and ours.differs_from(theirs)
    ]
    return ", ".join(said) or "within noise"
