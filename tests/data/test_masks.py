import io
import warnings

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from samples import QUIET
from torch.utils.data import DataLoader

import natpn_head as natpn

RANDOM = np.random.default_rng(0)
# Stripes that begin off JPEG's blocks, so that compression leaves noise.
THREE = [np.tile(((np.arange(96) + 3) // 16 + i) % 3, (64, 1)).astype(np.uint8) for i in range(12)]
TWO = [np.minimum(mask, 1) for mask in THREE]
COLOURS = np.uint8([[0, 0, 0], [0, 128, 0], [255, 0, 0]])
NAMES = ["#000000", "#008000", "#ff0000"]
PAINT = np.array([[20, 30, 200], [220, 40, 30], [30, 220, 40]])
PICTURES = [RANDOM.normal(PAINT[mask], 8).clip(0, 255).astype(np.uint8) for mask in THREE]


def backbone():
    torch.manual_seed(0)
    sizes = {"img_size": (64, 96), "depth": 1, "embed_dim": 24}
    return timm.create_model("vit_tiny_patch16_224", num_classes=0, global_pool="", **sizes)


def fitted(masks, pictures=PICTURES):
    model = natpn.attach(backbone(), config=natpn.HeadConfig(flow_layers=0))
    return model.fit(pictures, masks, **QUIET)


def assert_learnt(model, classes, truth):
    assert model.classes == classes
    assert model.predict(PICTURES[:1]).value == [np.array(classes)[truth[0][8::16, 8::16]].tolist()]


def saved(pixels, kind):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def with_palette(mask, colours=COLOURS):
    image = Image.fromarray(mask)
    image.putpalette(colours.ravel().tolist())
    return image


def smooth(mask):
    return np.array(Image.fromarray(mask).resize((240, 160), Image.Resampling.BILINEAR))


FORMS = {
    "white": (TWO, [0, 255], lambda m: m * 255),
    "greys": (THREE, [0, 128, 255], lambda m: np.uint8([0, 128, 255])[m]),
    "booleans": (TWO, [False, True], lambda m: m > 0),
    "one bit": (TWO, [False, True], lambda m: saved(m > 0, "PNG")),
    "palette": (THREE, [0, 1, 2], with_palette),
    "grey as RGB": (TWO, [0, 1], lambda m: Image.fromarray(m).convert("RGB")),
    "channel first": (THREE, [0, 1, 2], lambda m: torch.tensor(m)[None]),
    "channel last": (TWO, [0, 255], lambda m: 255 * m[..., None]),
    "colours": (THREE, NAMES, lambda m: COLOURS[m]),
    "colours first": (THREE, NAMES, lambda m: torch.tensor(COLOURS[m]).permute(2, 0, 1) / 255),
    "RGBA": (THREE, NAMES, lambda m: Image.fromarray(COLOURS[m]).convert("RGBA")),
    "JPEG": (TWO, [0, 255], lambda m: saved(m * 255, "JPEG")),
    "decoded JPEG": (
        TWO,
        [0, 255],
        lambda m: np.array(Image.open(io.BytesIO(saved(m * 255, "JPEG")))),
    ),
    "smooth": (TWO, [0, 255], lambda m: smooth(m * 255)),
    "half the size": (THREE, [0, 1, 2], lambda m: m[::2, ::2]),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_of_mask_gives_its_classes(name):
    truth, classes, form = FORMS[name]
    masks = list(map(form, truth))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*mask")
        model = fitted(masks)
        assert_learnt(model, classes, truth)
        assert (
            model.evaluate([255 - (255 - x) // 2 * 2 for x in PICTURES], masks, **QUIET)["accuracy"]
            == 1
        )


@pytest.mark.parametrize(("values", "classes"), [([0, 1, 255], [0, 1]), ([7, 26, 255], [7, 26])])
def test_255_beside_class_numbers_is_ignored_in_every_call(values, classes):
    model = fitted([np.uint8(values)[mask] for mask in THREE])
    model.update(PICTURES[:1], [np.uint8([values[0], 255, 255])[THREE[0]]], **QUIET)
    assert model.classes == classes


def test_black_and_white_masks_for_a_head_of_numbers_get_a_warning():
    with pytest.warns(UserWarning, match="only 0 and 255"):
        fitted(TWO).evaluate(PICTURES, [mask * 255 for mask in TWO], **QUIET)


def test_colours_keep_their_classes_across_calls_and_saving(tmp_path):
    paths = [tmp_path / f"{i}.png" for i in range(len(THREE))]
    for path, mask in zip(paths, THREE, strict=True):
        Image.fromarray(COLOURS[mask]).save(path)
    fitted(list(map(str, paths))).save_pretrained(tmp_path / "head")
    model = natpn.load(tmp_path / "head", backbone())
    plain = np.broadcast_to(PAINT[0], (64, 96, 3)).astype(np.uint8)
    model.update([plain], [np.zeros((64, 96, 3), np.uint8)], **QUIET)
    assert_learnt(model, NAMES, THREE)
    others = [picture ^ 1 for picture in PICTURES]
    assert model.calibrate(others, paths, **QUIET).guarantees
    assert model.evaluate(others, list(map(with_palette, THREE)), **QUIET)["accuracy"] == 1


def test_palettes_that_disagree_are_read_by_colour():
    masks = [with_palette((m + i) % 3, np.roll(COLOURS, i, 0)) for i, m in enumerate(THREE)]
    assert_learnt(fitted(masks), NAMES, THREE)


def test_a_mask_in_the_transparency_has_two_classes():
    masks = [np.dstack([0 * m, 0 * m, 0 * m, 255 * (1 - m)]) for m in TWO]
    assert_learnt(fitted(masks), ["#000000", "transparent"], TWO)


def test_a_shuffling_loader_may_carry_masks():
    pairs = [(x, COLOURS[mask]) for x, mask in zip(PICTURES, THREE, strict=True)]
    assert_learnt(fitted(None, DataLoader(pairs, 4, shuffle=True)), NAMES, THREE)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (lambda m: saved(np.uint8([0, 128, 255])[m], "JPEG"), "Row 0: This mask is a JPEG"),
        (lambda m: saved(COLOURS[m], "JPEG"), "JPEG"),
        (lambda m: saved(m, "JPEG"), "JPEG"),
        (
            lambda m: saved(np.uint8(128 * np.eye(64, 96) + 255 * np.tri(64, 96, -40)), "JPEG"),
            "JPEG",
        ),
        (lambda m: m.T, "row 0 is 96 high and 64 wide.*transposed"),
        (lambda m: np.eye(5)[m], "argmax"),
    ],
)
def test_a_mask_that_cannot_be_read_rightly_is_refused(form, message):
    with pytest.raises(ValueError, match=message):
        fitted(list(map(form, THREE)))


def test_paths_that_lead_nowhere_do_not_become_classes(tmp_path):
    with pytest.raises(ValueError, match=r"0\.png cannot be read"):
        fitted([str(tmp_path / f"{i}.png") for i in range(12)])


def test_a_mask_of_other_proportions_gets_a_warning():
    with pytest.warns(UserWarning, match="64 high and 48 wide.*11 more"):
        assert_learnt(fitted([mask[:, ::2] for mask in THREE]), [0, 1, 2], THREE)


def test_minus_100_is_named_where_it_cannot_be_ignored():
    with pytest.raises(ValueError, match="row 2 is -100, which marks"):
        natpn.NatPNHead().fit(torch.eye(3), [0, 1, -100], **QUIET)
