"""An encoder turns inputs into readings: a backbone for a model, the identity for a head."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn

from natpn_head.adapter import Adapter
from natpn_head.data.answers import Judge
from natpn_head.data.frames import FeatureNames, holds_raw_inputs, named_columns
from natpn_head.data.placements import Placement
from natpn_head.data.rows import Batch
from natpn_head.data.source import Source
from natpn_head.encoding.batches import Pass
from natpn_head.encoding.features import feature_batches
from natpn_head.encoding.fingerprint import Watch
from natpn_head.encoding.gates import EARLY_EXIT, Depth, StopsEarly
from natpn_head.encoding.packing import packed
from natpn_head.encoding.processes import ALONE, Team, assemble
from natpn_head.encoding.reading import Reader, precision_name, read_batches, torch_reader
from natpn_head.encoding.unfreezing import Unfreezer
from natpn_head.labels import Labels
from natpn_head.layouts import WHOLE, Layout, layout_of_backbone, layout_of_features

Step = Callable[[dict[str, Tensor]], dict[str, Tensor]]
PartStep = Callable[[Any, dict[str, Tensor]], dict[str, Tensor]]
NAMES_NEED = "names= needs a text encoder, or for pictures a two-tower model such as CLIP."


@runtime_checkable
class ChoosesColumns(Protocol):
    """An adapter that can tell which columns of a frame of texts or pictures it reads."""

    def columns_read(self, names: list[str]) -> list[str] | None:
        """Some of these names, or None if it may read any."""


@runtime_checkable
class KnowsWholeInputs(Protocol):
    """An adapter whose inputs may have parts, as (samples, rate) has."""

    def is_one_object(self, value: Any) -> bool:
        """Whether a value is one input, and neither a collection nor an input with its label."""


@runtime_checkable
class KnowsNames(Protocol):
    """An adapter that can tell how its backbone matches names with inputs."""

    def second_tower(self, texts: list[str]) -> tuple[Tensor, float] | None:
        """A two-tower model's latents of these texts, with the factor from cosines to its logits.

        None if names go the way of any input. Raises if the backbone can read none.
        """

    def embeds_sentences(self) -> bool:
        """Whether the backbone is known to have been trained for texts of one meaning to lie close."""


# `isinstance` takes as long for a protocol as a small layer does for a text.
_follows: Callable[[type, type], bool] = cache(issubclass)


@dataclass(frozen=True)
class Encoder(ABC):
    """Turns inputs into batches of items.

    `device` and `dtype` are where the head belongs, and `module` holds the encoder's weights.
    """

    device: torch.device
    dtype: torch.dtype
    module: nn.Module
    keeps_classifier: bool = False
    # Set once the user has unfrozen the backbone, whose weights may then change.
    unfreezer: Unfreezer | None = None

    @abstractmethod
    def source(self, inputs: Any, columns: list[str] | None) -> Source:
        """Wraps a user's inputs. `columns` names the features, if the head was fitted on a frame."""

    @abstractmethod
    def batches(self, source: Source, run: Pass) -> Iterator[Batch]: ...

    @abstractmethod
    def find_layout(self, first: Any, known: Labels, rows: list[Any]) -> Layout:
        """The layout that suits the `first` input, and the inputs' labels in `rows`."""

    def quickened(self, part: nn.Module, function: PartStep, version: object = None) -> Step:
        """The fastest way to compute a function of a part of the head, and of named tensors.

        `version` must change when the part's weights do.
        """
        return partial(function, part)

    def for_few_inputs(
        self, watch: Watch, is_unchanged: Callable[[], bool]
    ) -> AbstractContextManager[None]:
        """The context in which a few inputs are read fastest, once the watch has found no change.

        `is_unchanged` reads every weight, and is asked only before they are copied.
        """
        return nullcontext()

    def depths(self) -> list[Depth] | None:
        """Where the earlier layers lie, if inputs may leave there; known once some were read."""
        return None

    def read_names(self, texts: list[str], run: Pass) -> tuple[Tensor, float | None]:
        """The latents of classes' names on the CPU, and for a two-tower model its logits' factor."""
        raise ValueError(f"A head on features cannot read names. {NAMES_NEED}")

    def matches_names(self) -> bool:
        """False where there is reason to doubt that names lie near their inputs."""
        return True

    def output_names(self) -> list[Any] | None:
        """The names of a kept classifier's outputs: empty if it has none, None if none is kept."""
        return None

    def team(self, verb: str) -> Team:
        """The processes that share the reading for this call."""
        return ALONE

    def for_fitting(self, run: Pass, source: Source) -> Pass:
        """Checks the inputs of a fit before the backbone runs, and gives the pass to read them with."""
        return run

    def display(self, source: Source, indices: list[int]) -> list[Any]:
        """A text, a picture or None for each of these inputs."""
        return [None] * len(indices)

    def shifts_matter(self) -> bool:
        """Whether unusual input statistics are a reason to refuse an input."""
        return False

    def weights(self) -> dict[str, Tensor]:
        """The tensors that the readings depend on."""
        return {}

    def has_changed(self, watch: Watch, thorough: bool) -> bool:
        """Whether the readings come from other weights than the watched ones."""
        return watch.has_changed(self.module, self.weights, thorough)

    def precision(self) -> str | None:
        """What the readings are computed in, and under which decoding; None for features."""
        return None


class Identity(Encoder):
    """Takes features as they are."""

    def source(self, inputs: Any, columns: list[str] | None) -> Source:
        unused = columns.unused if isinstance(columns, FeatureNames) else None
        return Source(inputs, lambda shape: len(shape) == 1, columns, known_unused=unused)

    def batches(self, source: Source, run: Pass) -> Iterator[Batch]:
        source.warn_of_unused_columns()
        return run.watched(feature_batches(source, run, self.device), source)

    def find_layout(self, first: Any, known: Labels, rows: list[Any]) -> Layout:
        return layout_of_features((first.ndim if isinstance(first, Tensor) else np.ndim(first)) > 1)


@dataclass(frozen=True, kw_only=True)
class Backbone(Encoder):
    """Runs a model through its adapter."""

    adapter: Adapter
    autocast: bool

    @classmethod
    def of(
        cls, adapter: Adapter, autocast: bool, unfreezer: Unfreezer | None = None, **own: Any
    ) -> Self:
        """The encoder of an adapter, on the backbone's device and in at least float32."""
        device, dtype = adapter.placement()
        dtype, kept = torch.promote_types(dtype, torch.float32), adapter.keep_classifier
        own |= {"adapter": adapter, "autocast": autocast}
        return cls(device, dtype, adapter.backbone, kept, unfreezer, **own)

    def source(self, inputs: Any, columns: list[str] | None) -> Source:
        adapter: Any = self.adapter
        if holds_raw_inputs(inputs):
            names = list(named_columns(inputs))
            columns = adapter.columns_read(names) if isinstance(adapter, ChoosesColumns) else None

        def place(item: Any) -> Placement | None:
            return (
                self.adapter.placement_of(item, True) if adapter.pooling in (None, "none") else None
            )

        is_whole = adapter.is_one_object if _follows(type(adapter), KnowsWholeInputs) else None
        judge, unused = adapter if _follows(type(adapter), Judge) else None, self._known_unused()
        return Source(inputs, adapter.is_one_input, columns, place, unused, is_whole, judge)

    def _known_unused(self) -> set[str]:
        """The columns already known to be unused. They stay on the adapter, which outlives a call."""
        known: set[str] = vars(self.adapter).setdefault("_unused_columns", set())
        return known

    def batches(self, source: Source, run: Pass) -> Iterator[Batch]:
        source.warn_of_unused_columns()
        with self.reader(run) as reader:
            yield from run.watched(read_batches(self.adapter, source, run, reader), source)

    def reader(self, run: Pass) -> AbstractContextManager[Reader]:
        return torch_reader(self.adapter, run, self.autocast)

    def for_few_inputs(
        self, watch: Watch, is_unchanged: Callable[[], bool]
    ) -> AbstractContextManager[None]:
        """Packed weights for texts. A model's own answers must not change even by rounding."""
        if self.shifts_matter() or _follows(type(self.adapter), Judge):
            return nullcontext()
        if self.autocast and self.precision() == "bfloat16":  # which would read none of them
            return nullcontext()
        version = (watch.digest, watch.last_spot_check)
        return packed(self.module, version, is_unchanged)

    def depths(self) -> list[Depth] | None:
        adapter = self.adapter
        return (
            adapter.depths()
            if adapter.plan.get(EARLY_EXIT) and isinstance(adapter, StopsEarly)
            else None
        )

    def read_names(self, texts: list[str], run: Pass) -> tuple[Tensor, float | None]:
        adapter = self.adapter
        if isinstance(adapter, KnowsNames) and (found := adapter.second_tower(texts)):
            return found
        refusal = f"A {type(self.module).__name__} cannot read names. {NAMES_NEED}"
        if adapter.takes_images():
            raise ValueError(refusal)
        try:
            batches = list(
                self.batches(self.source(texts, None), Pass(run.batch_size, False, WHOLE))
            )
        except (ValueError, TypeError, OSError) as error:
            raise ValueError(f"{refusal} ({error})") from error
        latent = torch.cat([batch.items.latent.float().cpu() for batch in batches])
        return latent[torch.cat([batch.inputs.indices for batch in batches]).argsort()], None

    def matches_names(self) -> bool:
        return not isinstance(self.adapter, KnowsNames) or self.adapter.embeds_sentences()

    def output_names(self) -> list[Any] | None:
        return self.adapter.output_names() if self.keeps_classifier else None

    def find_layout(self, first: Any, known: Labels, rows: list[Any]) -> Layout:
        return layout_of_backbone(self.adapter, first, known, rows)

    def team(self, verb: str) -> Team:
        return assemble(verb, self.device)

    def for_fitting(self, run: Pass, source: Source) -> Pass:
        run.layout.check_inputs(self.adapter, source)
        if run.team.size > 1:
            run.team.require_agreement((source.count(), repr(source.labels)))
            if source.shuffled:
                raise ValueError(
                    "Processes cannot share a shuffling DataLoader; pass its data set."
                )
        return run

    def display(self, source: Source, indices: list[int]) -> list[Any]:
        rows: Any = source
        if source.rows is None:
            rows = {index: pair for index, pair in enumerate(source) if index in indices}
        return [self.adapter.display(rows[index][0]) for index in indices]

    def shifts_matter(self) -> bool:
        return self.adapter.shifts_matter()

    def weights(self) -> dict[str, Tensor]:
        return self.adapter.weights()

    def precision(self) -> str:
        name = precision_name(self.adapter, self.autocast)
        return f"{name} with {self.adapter.decoding()}" if isinstance(self.adapter, Judge) else name
