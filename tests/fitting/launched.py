"""Run by test_joint.py, alone and under torchrun."""

import os
import sys

import torch
from safetensors.torch import save_file
from torch import nn

import natpn_head as natpn

torch.manual_seed(0)
x = torch.randn(501, 6)
backbone = nn.Sequential(nn.Linear(6, 40), nn.Tanh(), nn.Linear(40, 3))
read, results = [], {}
backbone.register_forward_hook(lambda _, __, output: read.append(len(output)))
for joint in (False, True):
    model = natpn.attach(backbone, config=natpn.HeadConfig(epochs=3))
    model.fit(x, x[:, :3].argmax(1), train_backbone=joint, progress=False)
    results["rows read"] = torch.tensor(sum(read))
    p = model.predict(x[:40])
    results |= {f"probs {joint}": p.probs, f"evidence {joint}": p.log_evidence}
if os.environ.get("RANK", "0") == "0":
    save_file({**results, "weights": 100 * backbone[0].weight.detach()}, sys.argv[1])
