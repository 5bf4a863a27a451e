"""Which class reads a data file for a model."""

from typing import Any

from natpn_head.cli.answers import Asked, AskedSheet
from natpn_head.cli.data import Data
from natpn_head.cli.good_examples import GoodExamples, GoodSheet
from natpn_head.cli.sheets import Sheet

# For the tasks that bring readers of their own, what stands in for each usual reader.
TASK_READERS: dict[str, dict[type[Data], type[Data]]] = {
    "anomaly": {Data: GoodExamples, Sheet: GoodSheet},
    "answers": {Data: Asked, Sheet: AskedSheet},
}


def reader_for(model: Any, usual: type[Data] = Data) -> type[Data]:
    return TASK_READERS.get(model.task, {}).get(usual, usual)
