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


def test_a_change_of_tone_is_caught_though_a_few_pictures_are_odd_in_every_way():
    random = np.random.default_rng(0)

    def picture(is_odd):
        colour = random.uniform(0, 1, 3) if is_odd else random.normal([0.3, 0.35, 0.25], 0.02)
        return (colour + random.uniform(0.02, 0.1) * random.normal(size=(32, 32, 1))).clip(0, 1)

    def images(pixels, power=1.0):
        return [Image.fromarray((255 * x**power).astype(np.uint8)) for x in pixels]

    usual = [picture(row % 25 == 0) for row in range(500)]
    model = natpn.attach(vision_model()).fit(images(usual[:400]), torch.arange(400) % 2, **QUIET)
    assert share(model.predict(images(usual[400:], 0.6)), "accept") < 0.2
    assert share(model.predict(images(usual[400:])), "accept") > 0.85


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
