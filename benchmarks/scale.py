"""A million rows, and a thousand wide classes, on synthetic features. It needs Linux and 4 GB of disk."""

import re
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import torch
from tables import arguments, markdown, publish

import natpn_head as natpn

CLASSES = 1000


def synthetic(path: Path, rows: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    torch.manual_seed(0)
    centres, labels = 5 * torch.randn(CLASSES, width) / width**0.5, torch.randint(CLASSES, (rows,))
    file = np.lib.format.open_memmap(path, "w+", np.float32, (rows, width))
    for start in range(0, rows, 20_000):
        means = centres[labels[start : start + 20_000]]
        file[start : start + len(means)] = means + torch.randn_like(means)
    file.flush()
    return np.load(path, mmap_mode="r"), labels.numpy()


def own_memory() -> float:
    """In GB, without the pages of mapped files."""
    return (
        int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9
    )


def timed_fit(x: np.ndarray, y: np.ndarray) -> tuple[natpn.NatPNHead, float, float]:
    readings, done = [], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            readings.append(own_memory())

    threading.Thread(target=watch, daemon=True).start()
    start = time.process_time()
    head = natpn.NatPNHead().fit(x, y, progress=False)
    done.set()
    return head, time.process_time() - start, max(readings)


def main() -> None:
    options = arguments(__doc__, data=False)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        x, y = synthetic(folder / "long.npy", 1_000_000, 768)
        runs = [timed_fit(x[:rows], y[:rows]) for rows in (100_000, 1_000_000)]
        timed_fit(*synthetic(folder / "wide.npy", 5000, 2048))[0].save_pretrained(folder / "head")
        size = sum(f.stat().st_size for f in (folder / "head").iterdir() if "memory" not in f.name)
    rows = [
        [
            "1,000,000 × 768, 1,000 classes: peak memory beyond the mapped file",
            f"{runs[1][2]:.1f} GB",
        ],
        ["Its processor time, against 100,000 rows", f"{runs[1][1] / runs[0][1]:.1f}×"],
        ["1,000 classes of width 2,048: the files that `predict` needs", f"{size / 1e6:.0f} MB"],
    ]
    publish("scale", markdown(["What", "Figure"], rows), options.write)


if __name__ == "__main__":
    main()
