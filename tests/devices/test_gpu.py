"""The cases of the pretend device, on a real GPU where there is one."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = """
import os, sys
os.environ["SWEEP_ON_GPU"] = "1"
import sweep
for name in list(sweep.CASES)[int(sys.argv[1]) :: int(sys.argv[2])]:
    for verb, why in sweep.faults_of(sweep.CASES[name]):
        print(f"{name}, {verb}: {why}")
"""
PARTS = 6


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("part", range(PARTS))
def test_the_verbs(part):
    here = Path(__file__).parent
    script = f"import sys; sys.path += {[str(here), str(here.parent)]!r}\n{SCRIPT}"
    command = [sys.executable, "-W", "ignore", "-c", script, str(part), str(PARTS)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == 0, done.stderr
    assert not done.stdout, done.stdout
