import io

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from samples import QUIET, accuracy, assert_same, pictures, same_weights, vision_model, weights_of

import natpn_head as natpn
from natpn_head.data.images import open_image

pytestmark = pytest.mark.filterwarnings("ignore:Only")


@pytest.fixture(scope="module")
def fitted():
    return natpn.attach(vision_model()).fit(*pictures(), **QUIET)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_vit", {"img_size": 64}),
        ("mobilenetv4_conv_small_035", {"num_classes": 0}),  # wider than `num_features`
        ("deit_tiny_distilled_patch16_224", {"img_size": 64, "depth": 2}),  # two heads
        ("dla46x_c", {}),  # a convolution classifies
        ("efficientvit_m0", {}),  # a norm inside the classifier
        ("crossvit_tiny_240", {}),  # a list of heads
    ],
)
def test_the_latent_is_timms_pre_logits_and_predictions_are_kept(name, options):
    backbone = timm.create_model(name, **options).eval()
    size = options.get("img_size") or (
        64 if "vit" not in name else backbone.pretrained_cfg["input_size"][1]
    )
    images, keep = torch.randn(4, 3, size, size), options.get("num_classes") != 0
    model = natpn.attach(backbone, keep_classifier=keep).fit(
        images, None if keep else [0, 1] * 2, **QUIET
    )
    truth = backbone.forward_head(backbone.forward_features(images), pre_logits=True)
    torch.testing.assert_close(
        model.embed(images), truth, rtol=1e-3, atol=1e-4 * truth.abs().max().item()
    )
    if keep:
        assert model.predict(images).value == backbone(images).argmax(1).tolist()


def test_unpooled_models_are_pooled_over_their_positions():
    images = torch.randn(4, 3, 64, 64)
    swin = {"img_size": 64, "window_size": 2, "depths": (1, 1, 1, 1), "features_only": True}
    for backbone, pooled in [
        (vision_model(num_classes=0, global_pool=""), lambda out: out.mean((2, 3))),
        (
            timm.create_model("test_vit", img_size=64, num_classes=0, global_pool=""),
            lambda out: out.mean(1),
        ),
        (timm.create_model("test_resnet", features_only=True), lambda out: out[-1].mean((2, 3))),
        (
            timm.create_model("swin_tiny_patch4_window7_224", **swin),
            lambda out: out[-1].mean((1, 2)),
        ),
    ]:
        torch.testing.assert_close(
            natpn.attach(backbone).embed(images), pooled(backbone(images)), atol=1e-4, rtol=1e-3
        )


def test_a_frozen_backbone_stays_as_it_was():
    backbone = vision_model().train()
    backbone.fc.weight.requires_grad_(False)
    weights, flags = weights_of(backbone), [p.requires_grad for p in backbone.parameters()]
    model = natpn.attach(backbone).fit(*pictures(), **QUIET).train()
    model(torch.randn(4, 3, 32, 32), labels=torch.tensor([0, 1, 2, 0])).loss.backward()
    assert model.detach() is backbone
    assert same_weights(backbone, weights)
    assert [p.requires_grad for p in backbone.parameters()] == flags
    assert all(p.grad is None and p.is_contiguous() for p in backbone.parameters())
    assert not any(
        m._forward_hooks or m._forward_pre_hooks or m.training for m in backbone.modules()
    )
    with pytest.raises(RuntimeError, match="detached"):
        model.predict(pictures()[0])


def test_every_form_of_a_picture_gives_the_same_prediction(fitted, tmp_path):
    images, labels = pictures(6, seed=1)
    paths = [tmp_path / f"{index}.png" for index in range(6)]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(fitted.backbone))
    ready, expected = torch.stack([transform(image) for image in images]), fitted.predict(images)
    assert accuracy(expected, labels) == 1
    loader = torch.utils.data.DataLoader(list(zip(ready, labels, strict=True)), batch_size=4)
    for inputs in (paths, list(map(str, paths)), np.stack(images), ready, ready.numpy(), loader):
        assert_same(fitted.predict(inputs), expected)
    for alone in (images[0], paths[0], np.array(images[0]), ready[0]):
        assert_same(fitted.predict(alone), expected[0])


def test_unusable_pictures_are_named(fitted, tmp_path):
    (tmp_path / "cut.png").write_bytes(b"\x89PNG")
    with pytest.raises(ValueError, match=r"Row 1: .*cut\.png"):
        fitted.predict([pictures()[0][0], tmp_path / "cut.png"])
    with pytest.raises(ValueError, match=r"\(3, height, width\)"):
        fitted.predict(np.zeros((2, 32, 32, 3), np.float32))
    with pytest.raises(ValueError, match="limit"):
        open_image(Image.new("1", (9000, 9000)))


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def test_pictures_are_read_as_a_viewer_shows_them():
    grey = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5
    colour = Image.fromarray(np.stack([grey, 255 - grey, grey // 2], -1))
    exif = Image.Exif()
    exif[0x0112] = 6
    clear = colour.convert("RGBA")
    clear.putalpha(0)
    for file, shown in [
        (encoded(Image.fromarray(grey), "PNG"), np.stack([grey] * 3, -1)),
        (encoded(Image.fromarray(grey.astype(np.uint16) * 257), "PNG"), np.stack([grey] * 3, -1)),
        (encoded(colour.convert("RGBA"), "PNG"), colour),
        (encoded(clear, "PNG"), np.full((6, 8, 3), 255)),
        (encoded(colour.quantize(48), "PNG"), colour),
        (encoded(colour.convert("CMYK"), "TIFF"), colour),
        (encoded(colour.rotate(90, expand=True), "PNG", exif=exif), colour),
    ]:
        np.testing.assert_allclose(np.asarray(open_image(file), int), np.asarray(shown), atol=1)


@pytest.mark.parametrize("options", [{"features_only": True, "out_indices": (2,)}, {}])
def test_masks_line_up_with_pixels(options):
    random, images, masks = np.random.default_rng(0), [], []
    for _ in range(30):
        mask = np.kron(random.integers(0, 2, (2, 2)), np.ones((40, 60))).astype(np.uint8)
        pixels = random.normal(60 + 130 * mask[..., None], 10, (80, 120, 3))
        images.append(Image.fromarray(pixels.astype(np.uint8)))
        masks.append(
            Image.fromarray(np.where(random.random(mask.shape) < 0.1, 255, mask).astype(np.uint8))
        )
    backbone = timm.create_model("test_resnet", **options)
    backbone.pretrained_cfg["input_size"] = (3, 128, 128)
    model = natpn.attach(backbone).fit(images[:24], masks[:24], **QUIET)
    assert model.classes == [0, 1]
    assert model.predict(images[:2]).log_evidence.shape == ((2, 16, 16) if options else (2, 4, 4))
    assert model.evaluate(images[24:], masks[24:], **QUIET)["accuracy"] > 0.9
    labels = torch.tensor(np.stack(masks[:2]))
    assert model(torch.randn(2, 3, 128, 128), labels=labels).loss.isfinite()
