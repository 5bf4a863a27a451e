import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_source_file(tmp_path):
    for name in ("natpn_head", "adapters", "docs"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    expected = {
        f"{package}/{path.relative_to(tmp_path / folder).as_posix()}"
        for folder, package in (("natpn_head", "natpn_head"), ("adapters", "natpn_adapters"))
        for path in (tmp_path / folder).rglob("*.*")
    }
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", tmp_path],
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == expected


def test_the_head_needs_no_backbone_library():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['timm', 'transformers', 'natpn_adapters']))\n"
        "import torch, natpn_head\n"
        "print(natpn_head.NatPNHead().fit(torch.randn(40, 3), [0, 1] * 20).classes)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[0, 1]\n"
