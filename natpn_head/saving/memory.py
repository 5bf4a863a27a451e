"""What `update` and `evaluate` remember of old rows. Its file may be deleted before sharing."""

from typing import Any, Self

import torch
from torch import Tensor

from natpn_head.density.moments import Moments
from natpn_head.rows import Table
from natpn_head.saving.folder import Reader, Writer
from natpn_head.training.sample import Sample


class Memory:
    def __init__(self, sample: Sample | None = None, file: str = "") -> None:
        self._sample, self._file = sample, file

    def sample(self, verb: str) -> Sample:
        if self._sample is None:
            raise FileNotFoundError(
                f"{verb} needs the sample of old rows in {self._file}, which was not in the saved "
                "folder. Restore that file and load again, or fit from scratch."
            )
        return self._sample

    def seen(self) -> Tensor:
        """The keys of the inputs that were fitted on, as far as they are known."""
        return torch.zeros(0, dtype=torch.long) if self._sample is None else self._sample.seen

    def describe(self, writer: Writer) -> dict[str, Any]:
        sample = self._sample
        if sample is None:
            return {"file": self._file}
        tensors = {f"table.{name}": column for name, column in sample.table.tensors().items()}
        if sample.spill is not None:
            tensors |= {f"spill.{name}": value for name, value in vars(sample.spill).items()}
        file = writer.add_tensors("memory", {**tensors, "seen": sample.seen})
        return {"file": file, "classes": sample.classes, "unit": sample.unit}

    @classmethod
    def open(cls, description: dict[str, Any], reader: Reader) -> Self:
        file = description["file"]
        if "classes" not in description or not reader.has(file):
            return cls(None, file)
        tensors = reader.tensors(file)
        table, spill = (
            {n.removeprefix(prefix): x for n, x in tensors.items() if n.startswith(prefix)}
            for prefix in ("table.", "spill.")
        )
        moments = Moments(**spill) if spill else None
        classes, unit = description["classes"], description["unit"]
        return cls(Sample(Table.of(table), classes, tensors["seen"], moments, unit), file)
