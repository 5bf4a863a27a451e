import gc
import os

# Some tests import ONNX Runtime before the package, which would set this.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# Tests run side by side, and their tensors are small.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# The libraries leave millions of objects, which every full collection would visit.
gc.set_threshold(50_000)


def pytest_collection_modifyitems(items):
    """The longest files go first, lest one worker is left with them at the end."""
    longest = ("test_placement.py", "test_ray.py", "test_docs.py", "test_examples.py")
    items.sort(key=lambda item: item.path.name not in longest)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    os.environ["NATPN_CACHE"] = str(tmp_path_factory.mktemp("graphs"))
