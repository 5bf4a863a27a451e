"""ONNX Runtime's telemetry is off by the time that it loads. A stand-in says what it would find."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT, SWITCH = Path(__file__).parents[2], "ORT_DISABLE_TELEMETRY"
STAND_IN = f"""
import os
print(os.environ.get("{SWITCH}"))
def disable_telemetry_events():
    print("disabled")
"""


@pytest.fixture
def printed(tmp_path):
    (tmp_path / "onnxruntime.py").write_text(STAND_IN)

    def run(*arguments, own=None):
        settings = {name: value for name, value in os.environ.items() if name != SWITCH}
        settings |= {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"} | ({SWITCH: own} if own else {})
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=settings, capture_output=True, text=True).stdout.split()

    return run


@pytest.mark.parametrize(
    "program", [("-c", "import natpn_head, onnxruntime"), (ROOT / "examples" / "serve_onnx.py",)]
)
def test_it_is_off_unless_the_user_has_chosen(program, printed):
    assert printed(*program) == ["1"]
    assert printed(*program, own="0") == ["0"]


def test_a_runtime_that_was_loaded_earlier_is_told_to_stop(printed):
    assert printed("-c", "import onnxruntime, natpn_head") == ["None", "disabled"]
    assert printed("-c", "import onnxruntime, natpn_head", own="0") == ["0"]
