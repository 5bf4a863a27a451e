"""What cameras and pipelines do to pictures. The faults `SET_ASIDE` shaped nothing in the head."""

import io
from collections.abc import Callable

import numpy as np
from PIL import ImageDraw, ImageEnhance, ImageFilter, ImageOps
from PIL.Image import Image, Resampling, fromarray, merge
from PIL.Image import open as open_picture
from scipy import ndimage

RANDOM = np.random.default_rng(0)
Fault = Callable[[Image], Image]


def on_pixels(change: Callable[[np.ndarray], np.ndarray]) -> Fault:
    """`change` gets and gives (height, width, 3) numbers from 0 to 1."""
    return lambda image: fromarray(
        (255 * change(np.asarray(image) / 255)).round().clip(0, 255).astype(np.uint8)
    )


def compressed(image: Image) -> Image:
    image.save(file := io.BytesIO(), "JPEG", quality=10)
    return open_picture(file)


def vignetted(x: np.ndarray) -> np.ndarray:
    down, across = np.meshgrid(*(np.linspace(-1, 1, side) for side in x.shape[:2]), indexing="ij")
    return x * (1 - 0.35 * (down**2 + across**2))[..., None]


def covered(image: Image) -> Image:
    copy, side = image.copy(), min(image.size) // 3
    left, top = (int(RANDOM.integers(size - side)) for size in image.size)
    ImageDraw.Draw(copy).rectangle((left, top, left + side, top + side), fill="grey")
    return copy


def hue_turned(image: Image) -> Image:
    hue, *others = image.convert("HSV").split()
    return merge("HSV", [hue.point(lambda value: (value + 43) % 256), *others]).convert("RGB")


def pixelated(image: Image) -> Image:
    return image.reduce(3).resize(image.size, Resampling.NEAREST)


def letterboxed(image: Image) -> Image:
    return ImageOps.pad(image.resize((image.width, image.height * 3 // 4)), image.size)


def speckled(x: np.ndarray) -> np.ndarray:
    chance = RANDOM.random((*x.shape[:2], 1))
    return np.where(chance < 0.01, 0, np.where(chance > 0.99, 1, x))


TUNED_ON: dict[str, Fault] = {
    "swapped channels": lambda image: merge("RGB", image.split()[::-1]),
    "greyscale": lambda image: image.convert("L"),
    "noise": on_pixels(lambda x: RANDOM.normal(x, 15 / 255)),
    "blur": lambda image: image.filter(ImageFilter.GaussianBlur(1)),
    "lighter tone": on_pixels(lambda x: x**0.6),
    "darker tone": on_pixels(lambda x: x**1.6),
    "half the contrast": lambda image: ImageEnhance.Contrast(image).enhance(0.5),
    "overexposed": on_pixels(lambda x: 1.6 * x),
    "twice the saturation": lambda image: ImageEnhance.Color(image).enhance(2),
    "warm light": on_pixels(lambda x: x * [1.2, 1.0, 0.8]),
    "JPEG at quality 10": compressed,
    "eight levels": lambda image: ImageOps.posterize(image, 3),
    "sharpened": lambda image: ImageEnhance.Sharpness(image).enhance(4),
    "vignette": on_pixels(vignetted),
    "stripes": on_pixels(lambda x: x + RANDOM.normal(0, 0.04, (len(x), 1, 1))),
    "a ninth covered": covered,
}
SET_ASIDE: dict[str, Fault] = {
    "negative": ImageOps.invert,
    "equalized": ImageOps.equalize,
    "S-shaped tone": on_pixels(lambda x: 1 / (1 + np.exp(5 - 10 * x))),
    "underexposed": on_pixels(lambda x: 0.5 * x),
    "haze": on_pixels(lambda x: 0.6 * x + 0.32),
    "hue turned by 60°": hue_turned,
    "sepia": lambda image: ImageOps.colorize(image.convert("L"), "#201000", "#ffe8c0"),
    "a dead channel": on_pixels(lambda x: x * [1, 1, 0]),
    "motion blur": on_pixels(lambda x: ndimage.uniform_filter1d(x, 5, axis=1)),
    "median filter": lambda image: image.filter(ImageFilter.MedianFilter(5)),
    "pixelated": pixelated,
    "dead and hot pixels": on_pixels(speckled),
    "dithered": lambda image: image.convert("P").convert("RGB"),
    "letterboxed": letterboxed,
    "tilted, with black corners": lambda image: image.rotate(15, Resampling.BILINEAR),
}
