import io

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from samples import QUIET

import natpn_head as natpn

LABELS = [0, 1] * 12


def vit(bands, **options):
    torch.manual_seed(0)
    sizes = {"img_size": 32, "depth": 1, "embed_dim": 24}
    return timm.create_model("vit_tiny_patch16_224", in_chans=bands, **sizes, **options)


def pictures_with(bands):
    """Only the last band tells the classes apart."""
    pictures = np.random.default_rng(0).integers(1, 50, (24, 32, 32, bands), dtype=np.uint8)
    pictures[1::2, ..., -1] += 200
    return pictures


@pytest.mark.parametrize("bands", [2, 4, 6])
@pytest.mark.parametrize("axis", [1, 3])
def test_every_band_is_used(bands, axis):
    pictures = np.moveaxis(pictures_with(bands), 3, axis)
    model = natpn.attach(vit(bands)).fit(pictures, LABELS, **QUIET)
    assert model.predict(pictures ^ 1).value == LABELS
    assert model.predict(pictures[1]).value == [1]


@pytest.mark.parametrize(("bands", "form"), [(6, np.uint16), (4, np.uint8), (4, Image.fromarray)])
def test_a_processor_gets_every_band(bands, form):
    seen, picture = [], pictures_with(bands)[0]

    def processor(given):
        seen.append(np.array(given))
        return torch.tensor(seen[-1] / 255).permute(2, 0, 1)

    natpn.attach(vit(bands), processor=processor).embed([form(picture)])
    assert np.array_equal(seen[0], picture)


def test_masks_are_drawn_on_pictures_with_bands():
    pictures = pictures_with(6)
    masks = [picture[..., -1] > 100 for picture in pictures]
    model = natpn.attach(vit(6)).fit(pictures, masks, **QUIET)
    assert model.predict(pictures[1]).at_picture_size().log_evidence.shape == (1, 32, 32)


def test_an_rgb_model_names_the_bands_that_it_cannot_use():
    model = natpn.attach(vit(3))
    with pytest.raises(ValueError, match="6 bands"):
        model.embed(pictures_with(6))
    with pytest.warns(UserWarning, match="last of a picture's 4 bands"):
        model.embed(pictures_with(4))
    Image.new("RGBX", (32, 32)).save(file := io.BytesIO(), "TIFF")
    with pytest.warns(UserWarning, match="3 of a TIFF's 4 bands"):
        model.embed([file.getvalue()])
