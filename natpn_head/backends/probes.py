"""Made-up inputs, which show how large each of a backbone's activations tends to be.

Which channels are large is a property of the weights, not of the data. So int8 needs no training
rows, and a head that was fitted on any back end can be loaded on it. The scales are not saved:
to change these inputs is to change the answers of every head that was saved in int8.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from torch import Tensor

from natpn_head.adapter import Adapter
from natpn_head.backends.sessions import Session, Tensors

TEXTS = [
    "ok",
    "please tell me how to get there",
    "Why has my order from 12 March still not arrived?",
    "I loved it! Best film I've seen in years :)",
    "Error: cannot open file 'a/b.txt' at line 42",
    "The committee said on Tuesday that prices had risen by 3.5% (more than expected), and so on.",
]
LONG_TEXT = " ".join(TEXTS * 8)
PICTURES, SIDE = 12, 256


def probes_for(adapter: Adapter) -> list[Any]:
    """No inputs at all where the adapter cannot know their form."""
    if adapter.takes_images():
        random = np.random.default_rng(0)
        return [_fallen_leaves(random) for _ in range(PICTURES)]
    own = adapter.made_up_inputs()
    return own + TEXTS if own and isinstance(own[0], str) else own


def observed(model: Any, values: list[str], probes: list[Tensors]) -> Iterator[tuple[str, Tensor]]:
    """What these values inside an ONNX model are for each probe, with their names."""
    known = [output.name for output in model.graph.output]
    for name in sorted({*values} - {*known}):
        model.graph.output.add(name=name)
    session = Session(model.SerializeToString())
    del model.graph.output[len(known) :]
    for found in map(session, probes):
        yield from ((name, found[name.removeprefix("out:")]) for name in values)


def _fallen_leaves(random: np.random.Generator) -> Image.Image:
    """Shapes of all sizes on top of each other, which have the edges and scales of photographs."""
    picture = Image.new("RGB", (SIDE, SIDE))
    draw, colourful = ImageDraw.Draw(picture), random.uniform()
    for width in np.sort(2 / random.uniform(0.007, 1, random.integers(50, 1500)))[::-1]:
        (x, y), height = random.uniform(0, SIDE, 2), width * random.uniform(0.2, 1)
        colour = (1 - colourful) * random.uniform(0, 255) + colourful * random.uniform(0, 255, 3)
        shape = draw.ellipse if random.uniform() < 0.6 else draw.rectangle
        shape((x - width, y - height, x + width, y + height), fill=tuple(colour.astype(int)))
    return picture.filter(ImageFilter.GaussianBlur(float(random.choice([0, 0.5, 1, 3]))))
