"""A backbone that ONNX Runtime runs. Its adapter still prepares the inputs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from natpn_head.backends.harm import MEASURED_ROWS
from natpn_head.backends.runtime import Runtime
from natpn_head.data.rows import Reading
from natpn_head.data.source import Source
from natpn_head.encoding.batches import Pass, Pending
from natpn_head.encoding.encoder import Backbone, PartStep, Step
from natpn_head.encoding.fingerprint import Watch
from natpn_head.encoding.gates import Gated, Gates
from natpn_head.encoding.reading import Reader, read_pending
from natpn_head.encoding.unfreezing import in_eval_mode
from natpn_head.export.tracing import exporting

CANNOT_TRAIN = (
    'Only backend="torch" can train the backbone. Train and save with it, then choose another '
    "with load(path, backend=...)."
)


@dataclass(frozen=True, kw_only=True)
class OnnxBackbone(Backbone):
    runtime: Runtime

    def reader(self, run: Pass) -> AbstractContextManager[Reader]:
        adapter, runtime = self.adapter, self.runtime
        if self.device.type != "cpu" or self.dtype != torch.float32:
            runtime.check(adapter)
        if runtime.watch is None:
            runtime.follow(adapter, thorough=True)

        def gated(pending: Pending, gates: Gates) -> Gated:
            return runtime.read_gated(adapter, pending.rows, run, gates)

        return nullcontext(Reader(partial(self._read, run), gated, runtime.name))

    def for_few_inputs(
        self, watch: Watch, is_unchanged: Callable[[], bool]
    ) -> AbstractContextManager[None]:
        return nullcontext()

    def for_fitting(self, run: Pass, source: Source) -> Pass:
        run = super().for_fitting(run, source)
        self.runtime.follow(self.adapter, thorough=True)
        return run

    def has_changed(self, watch: Watch, thorough: bool) -> bool:
        """Whether the graphs would give other latents than the watched weights did.

        A graph holds a copy of its weights, so a quick check passes while that copy is the watched
        one.
        """
        if not thorough and self.runtime.watch and self.runtime.watch.is_of_same(watch):
            return False
        with exporting:
            self.runtime.follow(self.adapter, thorough)
            return super().has_changed(watch, thorough)

    def precision(self) -> str:
        return "int8" if self.runtime.is_int8 else "float32"

    def quickened(self, part: nn.Module, function: PartStep, version: object = None) -> Step:
        """A graph if the inputs are texts. Beside other backbones that would gain little."""
        if self.shifts_matter():
            return partial(function, part)
        return partial(self.runtime.compute, part, function, version)

    def _read(self, run: Pass, pending: Pending) -> Reading:
        """Runs one batch. While fitting or calibrating in int8, it also measures the rounding's harm."""
        runtime = self.runtime
        reading = runtime.read(self.adapter, pending.rows, run)
        # Only in the verbs that study rows, so that `predict` never pays for it.
        if run.keyed and runtime.is_int8 and not runtime.harm.is_known:
            some = list(range(len(reading)))[-MEASURED_ROWS:]
            with exporting, in_eval_mode(self.adapter.backbone), torch.no_grad():
                exact = read_pending(self.adapter, pending.take(some), run, autocast=False)
                runtime.harm.add(reading.take(some), exact)
        return reading
