"""A map has the picture's own size, and its peak is on the defect, whatever the preprocessing."""

import io
import pickle

import numpy as np
import pytest
import timm
import torch
import transformers
from parts import SIDE, hugging_face, part, parts, peak_of, timm_model
from PIL import Image, ImageOps
from samples import QUIET
from torch import nn
from torchvision import transforms
from torchvision.transforms.functional import to_tensor

import natpn_head as natpn

pytestmark = pytest.mark.filterwarnings("ignore:Only .* could be held out")
TOKENS = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "patch_size": 8}
TOKENS |= {"image_size": SIDE, "intermediate_size": 32}


def cropping():
    sizes = {"size": {"shortest_edge": 80}, "crop_size": {"height": SIDE, "width": SIDE}}
    return transformers.BitImageProcessor(**sizes)


def plain_convolutions():
    layers = [nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 2))


def squashed(picture):
    return to_tensor(picture.resize((SIDE, SIDE)))


BACKBONES = {
    "timm resnet": lambda: (timm_model(), None),
    "timm efficientnet": lambda: (timm_model("test_efficientnet"), None),
    "timm convnext": lambda: (timm_model("test_convnext"), None),
    "timm vit": lambda: (timm_model("test_vit3", img_size=SIDE, patch_size=8, depth=4), None),
    "timm's own transform": lambda: (timm_model(), timm.data.create_transform(SIDE, crop_pct=0.8)),
    "dinov2": lambda: (hugging_face("Dinov2WithRegisters", **TOKENS), cropping()),
    "clip": lambda: (hugging_face("CLIPVision", **TOKENS), cropping()),
    "resnet": lambda: (
        hugging_face("ResNet", embedding_size=8, hidden_sizes=[16, 16, 32], depths=[1, 1, 1]),
        transformers.ConvNextImageProcessor(size={"shortest_edge": SIDE}, crop_pct=0.8),
    ),
    "swin": lambda: (
        hugging_face(
            "Swin", image_size=SIDE, embed_dim=8, depths=[1] * 3, num_heads=[1] * 3, window_size=4
        ),
        cropping(),
    ),
    "any module": lambda: (plain_convolutions(), squashed),
}


def fitted(backbone, processor=None, size=(90, 64)):
    model = natpn.attach(backbone, task="anomaly", processor=processor)
    return model.fit(parts(10, size=size), **QUIET)


@pytest.mark.parametrize("name", BACKBONES)
def test_a_spot_is_found_even_at_the_border(name):
    sizes, spots = [(90, 64), (64, 150), (90, 64)], [(0.04, 0.7), (0.3, 0.96), (0.7, 0.3)]
    pictures = [part(99, *pair) for pair in zip(sizes, spots, strict=True)]
    p = fitted(*BACKBONES[name]()).predict([*pictures, part(99, (90, 64))])
    for found, size, spot in zip(p.anomaly_map, sizes, spots, strict=False):
        assert found.shape == size[::-1]
        assert peak_of(found) == pytest.approx(spot, abs=0.16)
    assert p.log_evidence[:3].max() < p.log_evidence[3]


@pytest.fixture(scope="module")
def model():
    return fitted(timm_model())


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_a_turned_photograph_gets_the_map_of_what_a_viewer_shows(model, kind, tmp_path):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    stored = part(99, (120, 70), (0.2, 0.7)).transpose(Image.Transpose.ROTATE_90)
    stored.save(file, kind, exif=exif, quality=95) if kind != "TIFF" else stored.save(
        file, kind, exif=exif
    )
    (tmp_path / "photo").write_bytes(file.getvalue())
    forms = [
        tmp_path / "photo",
        file.getvalue(),
        Image.open(file),
        {"image": Image.open(tmp_path / "photo")},
    ]
    for found in model.predict(forms).anomaly_map:
        assert found.shape == (70, 120)
        assert peak_of(found) == pytest.approx((0.2, 0.7), abs=0.13)


def test_arrays_streams_and_rows_of_a_prediction(model):
    pixels = np.array(picture := part(99, (80, 50), (0.8, 0.3)))
    expected = model.predict(picture).anomaly_map[0]
    p = model.predict(
        iter([part(1), pixels, torch.tensor(pixels).permute(2, 0, 1), pixels[..., 1]]), batch_size=3
    )
    assert [x.shape for x in p.anomaly_map] == [(64, 64), *[(50, 80)] * 3]
    for found in (p[1].anomaly_map[0], pickle.loads(pickle.dumps(p[2:])).anomaly_map[0]):
        torch.testing.assert_close(found, expected, rtol=0.05, atol=0)
    assert "anomaly_map" not in p.to_records()[0]
    assert model.predict([]).anomaly_map == []
    ready = model.predict(torch.stack([torch.zeros(3, 48, 64), torch.full((3, 48, 64), torch.nan)]))
    assert ready.anomaly_map[0].shape == (48, 64)
    assert ready.decision[1] == "unfamiliar"
    assert ready.anomaly_map[1].isfinite().all()


OWN = {
    "turned": lambda x: squashed(x.transpose(Image.Transpose.ROTATE_90)),
    "padded": lambda x: to_tensor(ImageOps.pad(x, (96, 96), centering=(0, 1))),
    "unresized": to_tensor,
    "grey": lambda x: 2 - squashed(x.convert("L")).expand(3, -1, -1),
}


@pytest.mark.parametrize("name", OWN)
def test_the_users_own_geometry_is_undone(name):
    model = fitted(plain_convolutions(), OWN[name], (128, 64))
    p = model.predict([part(99, (128, 64), (0.8, 0.3)), part(99, (144, 72), (0.3, 0.7))])
    assert [x.shape for x in p.anomaly_map] == [(64, 128), (72, 144)]
    assert peak_of(p.anomaly_map[0]) == pytest.approx((0.8, 0.3), abs=0.13)
    assert peak_of(p.anomaly_map[1]) == pytest.approx((0.3, 0.7), abs=0.13)


def test_a_crop_that_the_user_chose_is_kept_and_named():
    with pytest.warns(UserWarning, match="crops away 50%"):
        model = fitted(timm_model(), lambda x: squashed(x.crop((x.width // 2, 0, *x.size))))
    (found,) = model.predict(part(99, (90, 64), (0.8, 0.3))).anomaly_map
    assert peak_of(found) == pytest.approx((0.8, 0.3), abs=0.13)
    assert (found[:, :44] == 0).all()
    assert (found[:, 46:] > 0).all()


def test_preprocessing_that_cannot_be_followed_is_named():
    def standardised(picture):
        return (squashed(picture) - squashed(picture).mean()) / squashed(picture).std()

    with pytest.warns(UserWarning, match="Cannot tell where"):
        (found,) = fitted(timm_model(), standardised).predict(part(99, spot=(0.8, 0.3))).anomaly_map
    assert peak_of(found) == pytest.approx((0.8, 0.3), abs=0.13)


def test_tokens_in_another_order_give_no_map_rather_than_a_wrong_one():
    backbone = timm_model("hiera_tiny_224", embed_dim=8, stages=(1, 1, 1, 1), img_size=(SIDE, SIDE))
    with pytest.warns(UserWarning, match="gives no map"):
        assert fitted(backbone).predict(part(0)).anomaly_map is None


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_per_pixel_head_at_the_pictures_size(task):
    def scene(size, edge):
        mask = (np.arange(size[0]) > edge * size[0])[None].repeat(size[1], 0).astype(int)
        noise = np.random.default_rng(size).normal(0, 5, (*mask.shape, 3))
        return (60 + 120 * mask[..., None] + noise).astype(np.uint8), mask

    pictures, masks = zip(*(scene((64, 64 + i), 0.2 + i / 30) for i in range(18)), strict=True)
    model = natpn.attach(plain_convolutions(), task, processor=squashed, layer="3")
    model.fit(list(pictures), list(masks), **QUIET)
    pictures, masks = zip(scene((100, 40), 0.3), scene((50, 70), 0.7), strict=True)
    coarse = model.predict(list(pictures))
    p = coarse.at_picture_size()
    assert p.familiarity.shape == (2, 70, 100)
    for row, mask in enumerate(masks):
        one = coarse[row].at_picture_size()
        assert one.mask.shape[1:] == mask.shape
        assert p.mask[row].sum() == mask.size
        assert np.mean(np.round(torch.as_tensor(one.value[0]).numpy()) == mask) > 0.9
        smooth = nn.functional.interpolate(
            coarse.log_evidence[None, None, row], mask.shape, mode="bilinear"
        )
        torch.testing.assert_close(one.log_evidence, smooth[0], rtol=1e-3, atol=1e-3)


def test_what_a_per_pixel_heads_processor_crops_is_masked():
    crop = transforms.Compose([transforms.CenterCrop(32), transforms.ToTensor()])
    model = natpn.attach(plain_convolutions(), processor=crop, layer="3")
    with pytest.warns(UserWarning, match="may not line up"):
        model.fit(parts(9), [np.eye(64, dtype=int) | np.tri(64, dtype=int)] * 9, **QUIET)
    expected = torch.zeros(1, 64, 96, dtype=torch.bool)
    expected[:, 16:48, 32:64] = True
    assert torch.equal(model.predict(part(0, (96, 64))).at_picture_size().mask, expected)


def test_a_random_flip_is_named():
    flipping = transforms.Compose([transforms.RandomHorizontalFlip(), squashed])
    with pytest.warns(UserWarning, match="it is random"):
        assert fitted(timm_model(), flipping).predict(part(99)).anomaly_map


def test_a_transformers_patches_are_the_sum_of_its_middle_blocks_with_huge_tokens_cut():
    vit = timm_model("test_vit3", img_size=SIDE, patch_size=8, depth=12)
    adapter = natpn.attach(vit, "anomaly").fit(parts(24), **QUIET)._adapter
    pixels = torch.randn(2, 3, SIDE, SIDE)
    pixels[:, :, :8, :8] *= 1000
    with torch.no_grad():
        ours = adapter.read({"x": pixels}, False, False).patches.flatten(1, 2)
        blocks = vit.forward_intermediates(pixels, output_fmt="NLC", intermediates_only=True)
    theirs = sum(blocks[3:10])
    torch.testing.assert_close(ours[:, 1:], theirs[:, 1:], atol=1e-3, rtol=1e-3)
    assert (ours[:, 0].norm(dim=1) < 0.1 * theirs[:, 0].norm(dim=1)).all()
