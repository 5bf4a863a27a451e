"""A scorer gives the scores of inputs' items: from one fitted head, or from several joined."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from natpn_head.basics.notices import warn
from natpn_head.basics.precision import full_products
from natpn_head.calibration import Calibration, sharpened
from natpn_head.calibration.drift import signal_columns
from natpn_head.config import HeadConfig
from natpn_head.data.rows import STATISTICS, Batch, Inputs, Outputs, Reading, Scored, Scores
from natpn_head.data.source import Source
from natpn_head.encoding.batches import Pass
from natpn_head.encoding.encoder import Backbone, Encoder
from natpn_head.encoding.fingerprint import OTHER_WEIGHTS
from natpn_head.evaluation.comparison import Comparison, compare, of_own_score
from natpn_head.fitting.context import Context
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.network import NamedNetwork, PosteriorNetwork
from natpn_head.prediction import Prediction
from natpn_head.review.traffic import Traffic
from natpn_head.state import FitState, Staleness
from natpn_head.verbs.leaving import Head, ask_every_head, scored_leaving_early

STALE = (
    "The weights were trained since the density was fitted, so it is stale. Call refresh(inputs)."
)

UNREAD = {"owners", "locations", *STATISTICS.values()}

# From a batch to further fields of its items' `Scores`.
Columns = Callable[[Batch], dict[str, Any]]


def latents(batch: Batch) -> dict[str, Any]:
    """The `Columns` by which items are compared with training rows."""
    return {"latent": batch.items.latent, "logits": batch.items.logits}


def layers(batch: Batch) -> dict[str, Any]:
    """The `Columns` with the earlier layers."""
    return {"layers": batch.items.layers}


class Scorer(ABC):
    """Scores inputs, and says whether the guarantees still hold.

    Labels, layout, family and preprocessing are those of the first of its `members`.
    """

    def __init__(self, members: list["OneScorer"], calibration: Calibration) -> None:
        self.members, self.calibration, first = members, calibration, members[0].state
        self.labels, self.layout, self.family = first.labels, first.layout, first.network.family

    @abstractmethod
    def score(self, source: Source, run: Pass, *columns: Columns) -> Scored:
        """Scores the items of all inputs, in order and on the CPU. Call `check_weights` first."""

    def study(self, source: Source, run: Pass, *columns: Columns) -> Scored:
        """`score`, with the hashes and the signals that every verb but `predict` needs."""

        def signals(batch: Batch) -> dict[str, Any]:
            own = signal_columns(batch.items, self.members[0].state.sketching)
            return own | {"keys": batch.item_keys()}

        return self.score(source, replace(run, keyed=True), signals, *columns)

    def targets(self, source: Source) -> Columns:
        """The `Columns` with the items' targets, for a source whose labels were found."""
        of, names = (
            self.layout.targets(self.labels, source),
            ("targets", "labelled", "part_targets"),
        )
        return lambda batch: dict(zip(names, of(batch), strict=False))

    def compare(self, familiar: Scores, unfamiliar: Scores | None) -> Comparison | None:
        """How well the evidence, and any baselines, tell the two apart."""
        return None if unfamiliar is None else of_own_score(familiar, unfamiliar)

    def source(self, inputs: Any) -> Source:
        return self.members[0].encoder.source(inputs, self.members[0].state.columns)

    def traffic(self, scored: Scored) -> Traffic:
        """The scored items at the calibrated temperature, with all that it takes to read them."""
        inputs, items = scored
        items = replace(items, estimate=sharpened(items.estimate, self.calibration.sharpening))
        return Traffic(items, inputs, self.labels, self.family.on_cpu(), self.calibration.on_cpu())

    def prediction(self, scored: Scored, index: Any = None) -> Prediction:
        """The scored items, put back into their inputs. `index` is that of the user's frame."""
        own = self.traffic(scored)
        arranged = self.layout.arrange(Scored(own.inputs, own.scores))
        return Prediction(arranged, own.labels, own.family, own.calibration, index)

    def remembered(self) -> Sample | None:
        """The first member's training rows; None if they are gone or too few, or have moved."""
        first = self.members[0]
        return None if first.staleness.latents_moved else first.state.memory.comparable

    def overlap(self, keys: Tensor | None) -> int:
        """How many of the inputs with these hashes were also in `fit`, or were trained on."""
        assert keys is not None
        memories = [member.state.memory for member in self.members]
        seen = torch.cat([own for m in memories for own in (m.seen(), m.trained)])
        return int(torch.isin(keys, seen).sum())

    def has_only_names(self) -> bool:
        """Whether the classes come from names, with too few rows for a decoder."""
        networks = [member.state.network for member in self.members]
        return all(isinstance(x, NamedNetwork) and x.evidence.bank is None for x in networks)

    def is_stale(self) -> bool:
        return any(m.state.staleness(m.encoder) for m in self.members)

    def precision(self) -> str | None:
        return ", ".join(filter(None, (m.encoder.precision() for m in self.members))) or None

    def has_other_precision(self) -> bool:
        """Whether the backbone now runs in another precision than the thresholds were set in."""
        return self.calibration.precision not in (None, self.precision())

    def guarantees(self) -> dict[str, float | None] | None:
        """The rates that `calibrate` set, or None if it was not called or no longer holds."""
        own = self.calibration
        if not own.guaranteed or self.is_stale() or self.has_other_precision():
            return None
        return {"false_alarm": own.false_alarm, "max_error": own.max_error}

    def for_few_inputs(self) -> AbstractContextManager[None]:
        """The context in which a few inputs are read fastest. Call `check_weights` first."""
        first = self.members[0]
        if first.staleness:
            return nullcontext()

        def is_unchanged() -> bool:
            self.check_weights(tolerates_stale=True)
            return not first.staleness

        return first.encoder.for_few_inputs(first.state.watches[1], is_unchanged)

    def check_weights(self, tolerates_stale: bool = False, thorough: bool = True) -> None:
        """Raises, or warns, where the weights are no longer those that the head was fitted on."""
        for member in self.members:
            member.staleness = member.state.staleness(member.encoder, thorough)
            if member.staleness is Staleness.OTHER_BACKBONE:
                raise RuntimeError(OTHER_WEIGHTS)
            if member.staleness and not tolerates_stale:
                raise RuntimeError(STALE)
            if member.staleness:
                warn(STALE)


class OneScorer(Scorer):
    """An encoder and a state. `staleness` is what the last `check_weights` found."""

    def __init__(self, encoder: Encoder, state: FitState, task: str, config: HeadConfig) -> None:
        self.encoder, self.state, self.task, self.config = encoder, state, task, config
        self.staleness = Staleness.FRESH
        super().__init__([self], state.calibration)

    def context(self, progress: bool = False) -> Context:
        return Context(self.task, self.config, self.encoder.device, self.encoder.dtype, progress)

    def with_state(self, state: FitState) -> "OneScorer":
        return OneScorer(self.encoder, state, self.task, self.config)

    @torch.no_grad()
    def score(self, source: Source, run: Pass, *columns: Columns) -> Scored:
        statistics = self.state.shift is not None or (run.keyed and self.config.shift_signal)
        run = replace(run, layout=self.layout, statistics=statistics)
        encoder, state = self.encoder, self.state
        if self.staleness:  # votes rest on remembered latents, so they go when those move
            head: Head = partial(state.score, with_votes=not self.staleness.latents_moved)
        else:
            head = self.whole_head() if state.cascade is None else self._answer
        if state.cascade is None or self.staleness or run.keyed or columns:
            parts = [scored_batch(batch, head, columns) for batch in encoder.batches(source, run)]
        else:
            assert isinstance(encoder, Backbone)
            parts = list(scored_leaving_early(encoder, state, self.whole_head(), source, run))
        if not parts:
            network = self.state.network
            return scored_batch(self.layout.no_items(network.blank(0)), network.score)
        inputs = Inputs.join([x.inputs for x in parts])
        items = Scores.join([x.items for x in parts])
        return Scored(inputs.sorted_by(inputs.indices), items.sorted_by(items.owners))

    def compare(self, familiar: Scores, unfamiliar: Scores | None) -> Comparison | None:
        if self.state.memory.sample("evaluate").rests_on_names:  # no baseline could be fitted
            return super().compare(familiar, unfamiliar)
        return compare(self.state, self.context(), familiar, unfamiliar)

    @torch.no_grad()
    def warm_up(self, inputs: list[Any]) -> None:
        """Opens each graph that `predict` may need for inputs like these, however deep they go."""
        self.check_weights(tolerates_stale=True, thorough=False)
        source, run = (
            self.source(inputs),
            Pass(32, False, self.layout, statistics=self.state.shift is not None),
        )
        self.score(source, run)
        if self.state.cascade is not None and isinstance(self.encoder, Backbone):
            ask_every_head(self.encoder, self.state.cascade, self.whole_head(), source, run)

    def whole_head(self) -> Head:
        """The fastest way to compute the `score` of a state that is not stale."""
        if (state := self.state).shift is not None:
            return state.score
        step = self.encoder.quickened(state.network, _outputs, state.watches[0].last_spot_check)
        return lambda reading: Outputs.of(
            step({name: x for name, x in reading.tensors().items() if name not in UNREAD})
        )

    def _answer(self, reading: Reading) -> Outputs:
        return self.state.with_early_answers(self.whole_head()(reading), reading)


def _outputs(network: PosteriorNetwork, given: dict[str, Tensor]) -> dict[str, Tensor]:
    """The network's `score`, from the tensors of a reading to those of its outputs."""
    with full_products(given["latent"].device):
        return network.score(Reading.of(given)).tensors()


def scored_batch(batch: Batch, head: Head, columns: Sequence[Columns] = ()) -> Scored:
    """One batch's scores on the CPU, with each item's owner as its place among all inputs."""
    fields: dict[str, Any] = head(batch.items).tensors()
    for of in columns:
        fields |= of(batch)
    owners = batch.inputs.indices[batch.items.owners]
    scores = Scores(**fields, owners=owners, locations=batch.items.locations)
    return Scored(batch.inputs, scores.map(Tensor.cpu))


class JoinedScorer(Scorer):
    """NatPE: the members' updates, joined by Bayes' rule."""

    def source(self, inputs: Any) -> Source:
        source = super().source(inputs)
        if not source.shuffled:
            source.make_indexable()
        return source

    def score(self, source: Source, run: Pass, *columns: Columns) -> Scored:
        source.make_indexable()  # every member must see the same order
        first = self.members[0].score(source, run, *columns)
        each = [first, *(member.score(source, run) for member in self.members[1:])]
        if not all(torch.equal(own.items.owners, first.items.owners) for own in each):
            raise ValueError("The members give different numbers of positions; use equal grids.")
        family = self.family.on_cpu()
        estimate, log_evidence = family.combine(
            torch.stack([own.items.estimate for own in each]),
            torch.stack([own.items.log_evidence for own in each]),
        )
        value = family.value(estimate, log_evidence)
        truncated = torch.stack([own.inputs.truncated for own in each]).any(0)
        items = replace(first.items, estimate=estimate, log_evidence=log_evidence, value=value)
        return Scored(replace(first.inputs, truncated=truncated), items)
