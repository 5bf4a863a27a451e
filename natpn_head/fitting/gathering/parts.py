"""A bounded sample of the judged parts of answers: entities, words or boxes."""

import torch
from torch import Tensor

from natpn_head.data.rows import Items, Parts, at_most_per_owner

# More parts of one input would only crowd the sample.
MOST_PER_INPUT, MOST_PARTS = 64, 6000


class PartPool:
    """Takes parts as they stream in, and never holds more than twice `MOST_PARTS`."""

    def __init__(self) -> None:
        self._waiting: list[Parts] = []

    def add(self, items: Items, verdicts: Tensor, keys: Tensor) -> None:
        """Takes the parts that were judged. `verdicts` are as `Scores.part_targets`."""
        assert items.answer_layers is not None
        assert items.own_scores is not None
        places = verdicts.nonzero()
        rows, columns = places[at_most_per_owner(places[:, 0], MOST_PER_INPUT)].T
        own = Parts(
            answer_layers=items.answer_layers[rows, columns + 1].to("cpu", torch.bfloat16),
            own_scores=items.own_scores[rows, columns + 1].to("cpu", torch.float32),
            targets=verdicts[rows, columns] > 0,
            keys=keys[rows],
        )
        self._waiting += [own] * bool(len(own))
        if sum(map(len, self._waiting)) > 2 * MOST_PARTS:
            self._waiting = [thinned(Parts.join(self._waiting))]

    def finish(self) -> Parts | None:
        return thinned(Parts.join(self._waiting)) if self._waiting else None


def thinned(parts: Parts) -> Parts:
    """The parts of the inputs with the lowest hashes, which is a fair draw however they streamed in."""
    return parts.take(parts.keys.argsort(stable=True)[:MOST_PARTS])


def of_these_inputs(parts: Parts | None, keys: Tensor) -> Parts | None:
    """Drops the parts of inputs that are gone, and any that are too many."""
    return parts and (thinned(parts.take(torch.isin(parts.keys, keys))) or None)
