"""Draws per-pixel familiarity, with one class left out of training. Writes pixel_map.png.

python pixel_map.py [PARQUET with `image` and `mask` columns of encoded files, CLASS to leave out]
"""

import io
import sys

import numpy as np
import timm
from matplotlib.figure import Figure
from PIL import Image

import natpn_head as natpn

IGNORED = 255

if sys.argv[1:]:
    from pyarrow import parquet

    table, left_out = parquet.read_table(sys.argv[1]).to_pydict(), int(sys.argv[2])
    images, masks = (
        [np.array(Image.open(io.BytesIO(file))) for file in table[name]]
        for name in ("image", "mask")
    )
else:  # made-up scenes: sky over grass, and a chequered crate that is never labelled
    random, images, masks, left_out = np.random.default_rng(0), [], [], 2
    for index in range(21):
        mask = (np.arange(224)[:, None] > random.integers(70, 150)).repeat(224, 1).astype(np.uint8)
        image = random.normal(
            np.array([[130, 180, 240], [60, 130, 50]])[mask], 3 + 25 * mask[..., None]
        )
        if index == 20:
            mask[120:190, 80:150] = left_out
            image[120:190, 80:150] = np.kron(np.indices((7, 7)).sum(0) % 2, np.ones((10, 10)))[
                ..., None
            ] * [230, 90, 0]
        images.append(image.clip(0, 255).astype(np.uint8))
        masks.append(mask)
shown = int(np.argmax([np.mean(mask == left_out) for mask in masks]))
image, _ = images.pop(shown), masks.pop(shown)

backbone = timm.create_model(
    "resnet18.a1_in1k", pretrained=True, features_only=True, out_indices=[3]
)
model = natpn.attach(backbone).fit(
    images, [np.where(mask == left_out, IGNORED, mask) for mask in masks]
)
p = model.predict(image).at_picture_size()

figure = Figure((11, 3.2), layout="constrained")
panels = {
    "Image": image,
    "Predicted class": p.value[0],
    "Unfamiliar (bright)": -p.familiarity[0].log(),
}
for axes, (title, picture) in zip(figure.subplots(1, 3), panels.items(), strict=True):
    axes.imshow(picture)
    axes.set(title=title, xticks=[], yticks=[])
figure.savefig("pixel_map.png", dpi=90)
print("The map is in pixel_map.png.")
