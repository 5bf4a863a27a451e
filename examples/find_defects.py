"""Learns from good parts only, and shows where others are wrong. Writes defects.png.

python find_defects.py [FOLDER of good pictures, PICTURE...]
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageOps

import natpn_head as natpn


def cloth(seed: int) -> Image.Image:
    random, (y, x) = np.random.default_rng(seed), np.mgrid[:160, :240]
    weave = np.sin(x / 2 + random.uniform(0, 6)) * np.sin(y / 2 + random.uniform(0, 6))
    greys = 30 * weave + random.normal(0, 6, weave.shape)
    return Image.fromarray((greys[..., None] + [90, 120, 170]).astype(np.uint8))


if sys.argv[1:]:
    good = sorted(Path(sys.argv[1]).iterdir())
    pictures = [ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in sys.argv[2:]]
else:  # made-up cloth: a sound piece, one with a cut, and one with a stain at its edge
    good, pictures = [cloth(seed) for seed in range(24)], [cloth(seed) for seed in (50, 51, 52)]
    ImageDraw.Draw(pictures[1]).line((150, 40, 175, 55), "black", 2)
    ImageDraw.Draw(pictures[2]).ellipse((-4, 110, 12, 126), "brown")

model = natpn.attach("timm/resnet18.a1_in1k", task="anomaly").fit(good)
p = model.predict(pictures)
print(p)

figure = Figure((3 * len(pictures), 4.4), layout="constrained")
columns = figure.subplots(2, len(pictures), squeeze=False).T
for (above, below), picture, one in zip(columns, pictures, p, strict=True):
    above.imshow(picture)
    below.imshow(one.anomaly_map[0], cmap="inferno", vmin=0, vmax=3)
    above.set(title=one.decision[0], xticks=[], yticks=[])
    below.set(xticks=[], yticks=[])
figure.savefig("defects.png", dpi=90)
print("The maps are in defects.png.")
