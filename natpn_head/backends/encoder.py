"""A backbone that ONNX Runtime runs. Its adapter still prepares the inputs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from natpn_head.backends.harm import MEASURED_ROWS
from natpn_head.backends.runtime import Runtime
from natpn_head.data.rows import Reading, Scores
from natpn_head.data.source import Source
from natpn_head.encoding.batches import Batch, Pass, Pending
from natpn_head.encoding.encoder import Backbone
from natpn_head.encoding.fingerprint import Watch
from natpn_head.encoding.reading import read_batches, read_pending
from natpn_head.encoding.unfreezing import in_eval_mode
from natpn_head.export.tracing import exporting
from natpn_head.state import FitState

CANNOT_TRAIN = (
    'Only backend="torch" can train the backbone. Train and save with it, then choose another '
    "with load(path, backend=...)."
)


@dataclass(frozen=True, kw_only=True)
class OnnxBackbone(Backbone):
    runtime: Runtime

    def batches(self, source: Source, run: Pass) -> Iterator[Batch]:
        if self.device.type != "cpu" or self.dtype != torch.float32:
            self.runtime.check(self.adapter)
        if self.runtime.watch is None:
            self.runtime.follow(self.adapter, thorough=True)
        read = partial(self._read, run)
        return run.watched(read_batches(self.adapter, source, run, read, self.runtime.name), source)

    def for_fitting(self, run: Pass, source: Source) -> Pass:
        run = super().for_fitting(run, source)
        self.runtime.follow(self.adapter, thorough=True)
        return run

    def has_changed(self, watch: Watch, thorough: bool) -> bool:
        """Answers from a snapshot of the watched weights are right whatever became of them."""
        if not thorough and self.runtime.watch and self.runtime.watch.is_of_same(watch):
            return False
        with exporting:
            self.runtime.follow(self.adapter, thorough)
            return super().has_changed(watch, thorough)

    def precision(self) -> str:
        return "int8" if self.runtime.is_int8 else "float32"

    def scoring(self, state: FitState) -> Callable[[Reading], Scores]:
        """Only beside a backbone of whole texts is the head slow enough to be worth a graph."""
        if state.labels.per_position or self.shifts_matter() or state.watches[0].saw_change:
            return state.score
        return partial(self.runtime.score, state)

    def _read(self, run: Pass, pending: Pending) -> Reading:
        runtime = self.runtime
        reading = runtime.read(self.adapter, pending.rows, run.per_position, run.statistics)
        # Only in the verbs that study rows, so that `predict` never pays for it.
        if run.keyed and runtime.is_int8 and not runtime.harm.is_known:
            some = list(range(len(reading)))[-MEASURED_ROWS:]
            with exporting, in_eval_mode(self.adapter.backbone), torch.no_grad():
                exact = read_pending(self.adapter, pending.take(some), run, autocast=False)
                runtime.harm.add(reading.take(some), exact)
        return reading
