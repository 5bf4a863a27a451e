import numpy as np
import torch
from PIL import Image, ImageFilter
from samples import QUIET, sentences, share, text_model, tokenizer, vision_model

import natpn_head as natpn


def test_a_text_is_never_shifted_but_drift_sees_its_length():
    model = natpn.attach(text_model(), processor=tokenizer()).fit(*sentences(150), **QUIET)
    longer = [" ".join([text] * 4) for text in sentences(60, seed=1)[0]]
    assert share(model.predict(longer), "shifted") == 0
    assert "input" in model.drift(longer, **QUIET).moved
    assert "input" in model.calibrate(sentences(90, seed=2)[0], **QUIET).drift(longer).moved


def test_blur_is_caught_whatever_a_pictures_contrast():
    random = np.random.default_rng(0)

    def picture():
        grain = random.uniform(2, 40) * random.normal(size=(32, 32, 1))
        return Image.fromarray((random.uniform(80, 170, 3) + grain).clip(0, 255).astype(np.uint8))

    images, labels = [picture() for _ in range(300)], torch.arange(200) % 2
    model = natpn.attach(vision_model()).fit(images[:200], labels, **QUIET)
    blurred = [image.filter(ImageFilter.GaussianBlur(0.7)) for image in images[200:]]
    assert share(model.predict(blurred), "accept") < 0.1
    assert share(model.predict(images[200:]), "accept") > 0.85
