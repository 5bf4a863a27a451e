"""Scores inputs with a model that has exits, and runs each only as deep as it must go."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from natpn_head.basics.precision import full_products
from natpn_head.calibration.cascade import ANSWERED, Exit, is_accepted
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


def exit_answers(own: Exit, given: dict[str, Tensor]) -> dict[str, Tensor]:
    """From a "pooled" layer to the exit's answers, and the mask of the rows that "meet" its bars."""
    with full_products(given["pooled"].device):
        answers, meet = own.forward(given["pooled"])
    return answers.tensors() | {"meet": meet}


class _Answers:
    """Gathers a batch's answers as its rows leave. `rows` are the places of those that have not."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.rows, self.device = torch.arange(size, device=device), device
        self.fields: dict[str, Tensor] = {}

    def gate(self, step: Step, pooled: Tensor) -> Tensor:
        found = step({"pooled": pooled.to(self.device)})
        self.put(found)
        goes_on = ~found["meet"]
        self.rows = self.rows[goes_on]
        return goes_on

    def put(self, found: dict[str, Tensor]) -> None:
        """Takes answers for all the remaining rows, which a later one may overwrite."""
        for name in ANSWERED:
            if name in self.fields:
                self.fields[name][self.rows] = found[name]
            else:
                self.fields[name] = found[name]


def _scored(
    encoder: Backbone, state: FitState, head: Head, reader: Reader, pending: Pending
) -> Scored:
    """One batch's scores. Rows that left, and that the thresholds would refuse, are read again in full."""
    assert state.cascade is not None
    answers, inputs = _Answers(len(pending.rows), encoder.device), pending.inputs()
    steps = {own.layer: encoder.quickened(own, exit_answers) for own in state.cascade.exits}
    gates = {layer: partial(answers.gate, step) for layer, step in steps.items()}
    statistics, rest = reader.gated(pending, gates)
    if rest is not None:
        theirs = {name: x[answers.rows] for name, x in statistics.items()}
        answers.put(head(replace(rest, **theirs)).tensors())
    outputs = Outputs(**answers.fields)
    if state.shift is not None:
        named = {name: statistics[x] for name, x in STATISTICS.items() if x in statistics}
        with full_products(encoder.device):
            outputs = replace(outputs, shift=state.shift(named))
    if len(answers.rows) < len(pending.rows):
        stands = is_accepted(outputs, state.network.family, state.calibration)
        if not stands.index_fill_(0, answers.rows, True).all():
            answers.rows = (~stands).nonzero()[:, 0]
            reading = reader.whole(pending.take(answers.rows.tolist()))
            answers.put(state.with_early_answers(head(reading), reading).tensors())
    return Scored(inputs, Scores(**outputs.tensors(), owners=inputs.indices).map(Tensor.cpu))
