"""Run by test_processes.py under torchrun: two processes that do not start or call alike."""

import json
import os
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch import distributed, nn

import natpn_head as natpn
from natpn_head.encoding import processes
from natpn_head.fitting.estimating import banks

RANK, FOLDER, QUIET = int(os.environ["RANK"]), Path(sys.argv[1]), {"progress": False}
X = torch.randn(120, 6, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)
results = {}


def attached(seed, width=16, first=None, **settings):
    torch.manual_seed(seed)
    layers = [first or nn.Linear(6, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, 3)]
    layers[1].running_mean.normal_()
    return natpn.attach(nn.Sequential(*layers), config=natpn.HeadConfig(epochs=1, **settings))


def record(name, action):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            found = action().predict(X[:20])
            results[name] = {"answers": [found.probs.tolist(), found.log_evidence.tolist()]}
        except (ValueError, RuntimeError) as error:
            results[name] = {"error": str(error)}
    results[name]["warnings"] = " ".join(str(warning.message) for warning in warned)


def in_rank_0_alone(name, action):
    """The other waits at a file, as there may be no group yet."""
    if RANK == 0:
        with mock.patch.object(processes, "WAIT_SECONDS", 0.1):
            record(name, action)
        (FOLDER / name).touch()
    while not (FOLDER / name).exists():
        time.sleep(0.02)


in_rank_0_alone("fit alone", lambda: attached(0).fit(X, Y, **QUIET))
record("joint", lambda: attached(RANK).fit(X, Y, train_backbone=True, **QUIET))
record("joint from rank 0's weights", lambda: attached(0).fit(X, Y, train_backbone=True, **QUIET))
model = attached(RANK)
record("frozen", lambda: model.fit(X, Y, **QUIET))

in_rank_0_alone("relabel alone", lambda: model.relabel({0: 3, 1: 3, 2: 3}).forget([5]))
in_rank_0_alone("update alone", lambda: model.update(X[:9] + 0.1, Y[:9], **QUIET))
in_rank_0_alone("refresh alone", lambda: model.refresh(X + 0.1, Y, **QUIET))
record("update", lambda: model.update(X[:9] + 0.2, Y[:9], **QUIET))

# As after a loop under DistributedDataParallel, where each process keeps its own statistics.
model.unfreeze().backbone[1].running_mean += 0.1 * (1 + RANK)
parameters = list(model.parameters())
with mock.patch.object(banks, "RIDGE", 0.05 + 0.01 * RANK):  # as if its device rounded otherwise
    record("refresh", lambda: model.refresh(X + 0.3, Y, **QUIET))
results["keeps parameters"] = list(map(id, parameters)) == list(map(id, model.parameters()))

record("other shapes", lambda: attached(0, width=16 + RANK).fit(X, Y, **QUIET))
record(
    "other settings",
    lambda: natpn.attach(model.backbone, config=natpn.HeadConfig(seed=RANK)).fit(X, Y),
)
record("other verbs", lambda: (model.update if RANK else model.refresh)(X, Y, **QUIET))
record("lazy", lambda: attached(RANK, first=nn.LazyLinear(16)).fit(X, Y, **QUIET))

(FOLDER / f"{RANK}.json").write_text(json.dumps(results))
distributed.barrier()
distributed.destroy_process_group()
