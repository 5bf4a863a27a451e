"""Scores inputs with a model that has exits, and runs each only as deep as it must go."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import compress

import torch
from torch import Tensor

from natpn_head.basics.precision import full_products
from natpn_head.calibration.cascade import ANSWERED, Cascade, Exit, is_accepted
from natpn_head.data.rows import STATISTICS, Outputs, Reading, Scored, Scores
from natpn_head.data.source import Source
from natpn_head.encoding.batches import Pass, Pending
from natpn_head.encoding.encoder import Backbone, Step
from natpn_head.encoding.reading import Reader, pending_batches
from natpn_head.state import FitState

Head = Callable[[Reading], Outputs]


def scored_leaving_early(
    encoder: Backbone, state: FitState, head: Head, source: Source, run: Pass
) -> Iterator[Scored]:
    """Each batch's scores on the CPU. `head` answers the rows that need the whole backbone."""
    source.warn_of_unused_columns()
    with encoder.reader(run) as reader:
        score = partial(_scored, encoder, state, head, reader)
        yield from run.watched(map(score, pending_batches(encoder.adapter, source, run)), source)


def ask_every_head(
    encoder: Backbone, cascade: Cascade, head: Head, source: Source, run: Pass
) -> None:
    """Runs the inputs through every exit, and then through the whole head."""
    with encoder.reader(run) as reader:
        for pending in pending_batches(encoder.adapter, source, run):
            gates = {own.layer: _lets_all_through for own in cascade.exits}
            statistics, reading = reader.gated(pending, gates)
            assert reading is not None
            assert reading.layers is not None
            head(replace(reading, **statistics))
            for own in cascade.exits:
                encoder.quickened(own, _exit_answers)({"pooled": reading.layers[:, own.layer]})


def _exit_answers(own: Exit, given: dict[str, Tensor]) -> dict[str, Tensor]:
    """From a "pooled" layer to the exit's answers, and the mask of the rows that "meet" its bars."""
    with full_products(given["pooled"].device):
        answers, meet = own.forward(given["pooled"])
    return answers.tensors() | {"meet": meet}


def _lets_all_through(pooled: Tensor) -> list[bool]:
    """An open gate. A back end that has cut its graph then needs no second, whole one."""
    return [True] * len(pooled)


class _Answers:
    """Gathers a batch's answers as its rows leave. `rows` are the places of those that have not."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.rows, self._device = list(range(size)), device
        self._given: list[dict[str, Tensor]] = []
        # For each row, the place of its latest answer among all that were given.
        self._latest, self._count = list(range(size)), 0

    def gate(self, step: Step, pooled: Tensor) -> list[bool]:
        found = step({"pooled": pooled.to(self._device)})
        goes_on = [not meets for meets in found["meet"].tolist()]
        if not all(goes_on):
            self.put(found)
            self.rows = list(compress(self.rows, goes_on))
        return goes_on

    def put(self, found: dict[str, Tensor]) -> None:
        """Takes answers for all the remaining rows. Later ones replace those of rows that go on."""
        self._given.append(found)
        for place, row in enumerate(self.rows, self._count):
            self._latest[row] = place
        self._count += len(self.rows)

    def tensors(self) -> dict[str, Tensor]:
        """Each row's latest answer."""
        if self._count == len(self._latest):
            return {name: self._given[0][name] for name in ANSWERED}
        places = torch.tensor(self._latest, device=self._device)
        return {
            name: torch.cat([x[name] for x in self._given]).index_select(0, places)
            for name in ANSWERED
        }


def _scored(
    encoder: Backbone, state: FitState, head: Head, reader: Reader, pending: Pending
) -> Scored:
    """One batch's scores. Rows that left, and that the thresholds would refuse, are read again in full."""
    assert state.cascade is not None
    answers, inputs = _Answers(len(pending.rows), encoder.device), pending.inputs()
    steps = {own.layer: encoder.quickened(own, _exit_answers) for own in state.cascade.exits}
    gates = {layer: partial(answers.gate, step) for layer, step in steps.items()}
    statistics, rest = reader.gated(pending, gates)

    def with_statistics(reading: Reading) -> Reading:
        return replace(reading, **{name: x[answers.rows] for name, x in statistics.items()})

    if rest is not None:
        answers.put(head(with_statistics(rest)).tensors())
    shift = None
    if state.shift is not None:
        named = {name: statistics[x] for name, x in STATISTICS.items() if x in statistics}
        with full_products(encoder.device):
            shift = state.shift(named)
    scores = Scores(**answers.tensors(), shift=shift, owners=inputs.indices)
    if refused := sorted(_refused(state, scores) - set(answers.rows)):
        answers.rows = refused
        reading = reader.gated(pending.take(refused), dict.fromkeys(gates, _lets_all_through)).rest
        assert reading is not None
        answers.put(state.with_early_answers(head(with_statistics(reading)), reading).tensors())
        scores = replace(scores, **answers.tensors())
    return Scored(inputs, scores.map(Tensor.cpu))


def _refused(state: FitState, answers: Outputs) -> set[int]:
    """The places of the rows that the thresholds refuse; or none, if no row that left can be among them."""
    assert state.cascade is not None
    least = min(own.bars.tolist()[1] for own in state.cascade.exits)
    if state.shift is None and state.calibration.accepts_all_from(least):
        return set()
    stands = is_accepted(answers, state.network.family, state.calibration)
    return {row for row, is_safe in enumerate(stands.tolist()) if not is_safe}
