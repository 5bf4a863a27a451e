import pytest
import torch
import torchvision
from samples import QUIET, assert_same, blobs, mlp, pictures, task_data
from torch import nn

import natpn_head as natpn


def test_the_latent_is_the_last_linear_layers_input():
    backbone, (x, y) = mlp(8), blobs()
    model = natpn.attach(backbone).fit(x.double().numpy(), y, **QUIET)
    torch.testing.assert_close(model.embed(x), backbone[:-1](x))
    assert_same(
        model.head.predict(model.embed(x)),
        natpn.NatPNHead().fit(model.embed(x), y, **QUIET).predict(model.embed(x)),
    )


def test_torchvision_models_take_pictures():
    backbone, (images, labels) = torchvision.models.shufflenet_v2_x0_5(), pictures(21)
    assert natpn.attach(backbone).fit(images, labels, **QUIET).embed(images[0]).shape == (1, 1024)


def test_a_named_layer_is_read_before_an_in_place_activation():
    backbone = nn.Sequential(
        nn.Conv2d(3, 5, 1), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(125, 2)
    )
    images = torch.randn(4, 3, 5, 5)
    torch.testing.assert_close(
        natpn.attach(backbone, layer="0").embed(images), backbone[0](images).mean((2, 3))
    )
    pooled = natpn.attach(backbone, layer="0", pooling="max").embed(images)
    torch.testing.assert_close(pooled, backbone[0](images).amax((2, 3)))


def test_an_unclear_module_gets_a_list_of_candidates():
    backbone = nn.Sequential(nn.Conv2d(3, 5, 3), nn.ReLU())
    with pytest.raises(ValueError, match=r"layer=.*0 \(batch, 5, 6, 6\)"):
        natpn.attach(backbone).embed(torch.randn(2, 3, 8, 8))
    with pytest.raises(ValueError, match=r"no layer 'fc'.*0, 1"):
        natpn.attach(backbone, layer="fc")
    with pytest.raises(ValueError, match="processor="):
        natpn.attach(backbone, layer="0").embed(pictures(2)[0])


@pytest.mark.parametrize(
    ("task", "ending", "own"),
    [
        ("classification", nn.Softmax(-1), lambda out: out.argmax(1).tolist()),
        (
            "multilabel",
            nn.Sigmoid(),
            lambda out: [(row > 0.5).nonzero()[:, 0].tolist() for row in out],
        ),
        ("regression", nn.Softplus(), lambda out: pytest.approx(out.detach().numpy(), abs=1e-6)),
    ],
)
def test_a_kept_model_keeps_its_predictions_even_far_away(task, ending, own):
    backbone, x = nn.Sequential(mlp(), ending), torch.randn(100, 6)
    model = natpn.attach(backbone, task, keep_classifier=True)
    model.fit(x, torch.randn(100, 3) if task == "regression" else None, **QUIET)
    for inputs in (x, 30 * x):
        value = model.predict(inputs).value
        assert (value.numpy() if task == "regression" else value) == own(backbone(inputs))


def test_a_kept_regressor_without_targets_warns_that_its_noise_is_unknown():
    with pytest.warns(UserWarning, match="noise"):
        natpn.attach(mlp(outputs=1), "regression", keep_classifier=True).fit(
            task_data("regression")[0], **QUIET
        )


def test_another_package_can_add_an_adapter(tmp_path, monkeypatch):
    (tmp_path / "doubling.py").write_text(
        "import torch, natpn_head as natpn\n"
        "class Doubling(natpn.Adapter):\n"
        "    accepts = classmethod(lambda cls, backbone: isinstance(backbone, torch.nn.Tanh))\n"
        "    def encode(self, items, per_position):\n"
        "        return [natpn.Encoded({'input': item}) for item in items]\n"
        "    def read(self, batch, per_position, statistics):\n"
        "        return natpn.Reading(latent=2 * self.backbone(batch['input']))\n"
    )
    (tmp_path / "doubling-1.dist-info").mkdir()
    (tmp_path / "doubling-1.dist-info/METADATA").write_text("Name: doubling\nVersion: 1\n")
    (tmp_path / "doubling-1.dist-info/entry_points.txt").write_text(
        "[natpn_head.adapters]\ndoubling = doubling:Doubling\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    x, y = blobs()
    model = natpn.attach(nn.Tanh()).fit(x, y, **QUIET)
    torch.testing.assert_close(model.embed(x), 2 * x.tanh())
    model.save_pretrained(tmp_path / "head")
    assert_same(natpn.load(tmp_path / "head", nn.Tanh()).predict(x), model.predict(x))
