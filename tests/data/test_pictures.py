import io

import numpy as np
import pytest
from PIL import Image, features

from natpn_head.data.images import UnreadableImageError, open_image


@pytest.mark.parametrize(
    "pixels",
    [
        np.float32([[0.5, 1.01]]),
        np.int32([[128, 256]]),
        np.full((1, 2, 3), 128 * 257, np.uint16),
    ],
)
def test_mid_grey_stays_mid_grey(pixels):
    assert open_image(pixels).getpixel((0, 0)) == (128, 128, 128)


def test_twelve_bits_in_sixteen_get_a_warning():
    with pytest.warns(UserWarning, match="10 or 12 bits"):
        open_image(np.uint16([[0, 4095]]))


@pytest.mark.skipif("avif" not in features.get_supported(), reason="this Pillow has no AVIF")
def test_any_damage_is_an_unreadable_picture():
    pixels = np.random.default_rng(0).integers(0, 256, (20, 30, 3), dtype="u1")
    Image.fromarray(pixels).save(file := io.BytesIO(), "AVIF")
    whole, refused = file.getvalue(), 0
    for cut in range(0, len(whole), 4):
        try:
            open_image(whole[:cut].ljust(len(whole), b"\0"))
        except UnreadableImageError:
            refused += 1
    assert refused


def test_a_picture_that_resizing_would_blow_up_is_refused():
    assert open_image(Image.new("L", (1000, 1))).size == (1000, 1)
    with pytest.raises(UnreadableImageError, match="1,000 times as long"):
        open_image(Image.new("L", (2, 60_000)))


def test_a_turned_grey_tiff_is_read_from_its_path(tmp_path):
    pixels = np.arange(12, dtype=np.uint8).reshape(3, 4)
    Image.fromarray(pixels).save(tmp_path / "a.tif", tiffinfo={274: 6})
    assert np.array_equal(np.array(open_image(tmp_path / "a.tif"))[..., 0], np.rot90(pixels, -1))
