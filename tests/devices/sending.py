"""Checks what Ray's workers receive of a model on the pretend device. test_ray.py runs it."""

import io
import pickle
import sys
from pathlib import Path
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from pretend import DEVICE
from samples import QUIET, assert_same, blobs, mlp

import natpn_head as natpn
from natpn_head.ray.pool import Parcel


class ToMachineWithoutDevice(pickle.Pickler):
    def persistent_id(self, thing):
        assert not isinstance(thing, torch.Tensor) or thing.device.type == "cpu"


def put(model):
    ToMachineWithoutDevice(file := io.BytesIO()).dump(model)
    return file.getvalue()


x, y = blobs(90)
models = [natpn.attach(mlp(8)).to(DEVICE).fit(x, y, **QUIET) for _ in range(2)]
alone = models[0].head
for model, inputs in ((natpn.ensemble(models), x), (alone, models[0].embed(x, **QUIET))):
    with mock.patch.dict(sys.modules, ray=mock.Mock(put=put, get=pickle.loads)):
        received = Parcel(model, "cpu").open()
    assert_same(received.predict(inputs), model.predict(inputs))
    assert {tensor.device for tensor in model.buffers()} == {DEVICE}
