"""Wraps a vision model.    python wrap_vision.py [FOLDER with one sub-folder of images per class]"""

import random
import sys
from pathlib import Path

import numpy as np
import timm
from PIL import Image

import natpn_head as natpn

if sys.argv[1:]:
    paths = [
        path
        for path in sorted(Path(sys.argv[1]).glob("*/[!.]*"))
        if path.suffix.lower() in Image.registered_extensions()
    ]
    rows = [(path, path.parent.name) for path in paths]
else:  # patches of the two photos that come with scikit-learn
    from sklearn.datasets import load_sample_image

    photos = {name: load_sample_image(f"{name}.jpg") for name in ("china", "flower")}
    corners = [(top, left) for top in range(0, 330, 80) for left in range(0, 560, 80)]
    rows = [
        (photo[y : y + 80, x : x + 80], name) for name, photo in photos.items() for y, x in corners
    ]
random.Random(0).shuffle(rows)
images, labels = zip(*rows, strict=True)

model = natpn.attach(timm.create_model("resnet18.a1_in1k", pretrained=True))
model.fit(images[5:], labels[5:])

noise = np.random.default_rng(0).integers(0, 256, (80, 80, 3), dtype=np.uint8)
print(f"Five new images, {labels[:5]}, then one of noise:")
print(model.predict([*images[:5], noise]))
