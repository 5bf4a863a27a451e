"""Processes never end, silently, with different heads; nor does one wait for ever."""

import json
import subprocess
import sys
from pathlib import Path

import torch


def test_processes_that_do_not_start_or_call_alike(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = Path(__file__).with_name("launched_apart.py")
    subprocess.run([*launcher, script, tmp_path], check=True, timeout=280)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))

    for name in ("frozen", "joint", "update", "refresh"):
        assert first[name]["answers"] == second[name]["answers"], name
    assert first["joint"]["answers"] == first["joint from rank 0's weights"]["answers"]
    torch.testing.assert_close(
        first["frozen"]["answers"], first["fit alone"]["answers"], atol=0.02, rtol=0.01
    )
    assert second["keeps parameters"]

    for verb in ("fit", "update", "refresh"):
        assert "answers" in first[f"{verb} alone"]
        assert f"Not all 2 processes called {verb}" in first[f"{verb} alone"]["warnings"]
    assert len(first["relabel alone"]["answers"][0][0]) == 4
    assert "another head than rank 0" in second["update"]["warnings"]
    assert "another head" not in first["update"]["warnings"] + second["refresh"]["warnings"]

    for name, complaint in {
        "other shapes": "backbones differ in their layers",
        "other settings": "differ in their seed: 0 in rank 0, and 1",
        "other verbs": "differ in their verb: refresh in rank 0, and update",
        "lazy": "came to differ",
    }.items():
        assert complaint in first[name]["error"]
        assert complaint in second[name]["error"]
