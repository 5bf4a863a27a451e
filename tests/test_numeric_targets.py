import math

import numpy as np
import pytest
import torch
from samples import QUIET, task_data

from natpn_head import HeadConfig, NatPNHead


def fit(task, x, y, **settings):
    return NatPNHead(task, HeadConfig(**settings)).fit(x, y, **QUIET)


def test_noise_depends_on_the_input_for_each_output():
    x = torch.randn(3000, 4)
    noise = torch.stack([(0.7 * x[:, 1]).exp(), torch.full((3000,), 50.0)], 1)
    y = torch.stack([x[:, 0], 100 * x[:, 2]], 1) + noise * torch.randn(3000, 2)
    low, high = fit("regression", x[:2000], y[:2000]).predict(x[2000:]).interval(0.9)
    assert ((high - low) / (2 * 1.645 * noise[2000:])).log().abs().median(0).values.max() < 0.1
    assert ((low <= y[2000:]) & (y[2000:] <= high)).float().mean(0).tolist() == pytest.approx(
        [0.9, 0.9], abs=0.03
    )


@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (1e6, 0), (1, 1e6)])
def test_predictions_follow_the_targets_units(scale, shift):
    x, y = task_data("regression")
    plain, head = (
        fit("regression", x, y).predict(x),
        fit("regression", x, y.double() * scale + shift),
    )
    moved = head.predict(x)
    for ours, truth in zip(
        (moved.value, *moved.interval(0.9)), (plain.value, *plain.interval(0.9)), strict=True
    ):
        torch.testing.assert_close((ours - shift) / scale, truth.double(), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("task", "constant"),
    [("regression", 0), ("regression", 1e6), ("count", 0), ("count", 7), ("angle", 3)],
)
def test_a_constant_target_gives_no_nan(task, constant):
    x = torch.randn(100, 4)
    head = fit(task, x, [constant] * 100)
    p = head.predict(x)
    assert p.value.tolist() == pytest.approx([constant] * 100, abs=0.02)
    assert all(field.isfinite().all() for field in (p.aleatoric, p.epistemic, *p.interval(0.9)))
    loss = head(torch.cat([x, 1e4 * x]), labels=torch.full((200,), float(constant))).loss
    assert all(
        g.isfinite().all()
        for g in (
            loss,
            *torch.autograd.grad(loss, [p for p in head.parameters() if p.requires_grad]),
        )
    )


def test_an_exact_relation_is_not_blurred_by_the_prior():
    x = torch.randn(1000, 5)
    y = x @ torch.arange(5.0) + 0.01 * torch.randn(1000)
    errors = (fit("regression", x[:700], y[:700]).predict(x[700:]).value - y[700:]).abs()
    assert errors.quantile(0.98) < 0.04


def test_uncertainty_rises_in_a_gap_and_beyond_the_data():
    x = torch.cat([torch.rand(300, 1) * 2 - 4, torch.rand(300, 1) * 2 + 2])
    y = x[:, 0] + 0.3 * torch.randn(600)
    p = fit("regression", x, y).predict(torch.tensor([[-3.0], [3.0], [0.0], [9.0]]))
    low, high = p.interval(0.9)
    assert p.log_evidence[2:].max() < p.log_evidence[:2].min() - 5
    assert p.epistemic[2:].min() > p.epistemic[:2].max()
    assert (high - low)[2:].min() > 5 * (high - low)[:2].max()


@pytest.mark.parametrize(("dispersion", "family"), [(1e6, "poisson"), (0.7, "negative_binomial")])
def test_counts_choose_their_family_and_say_so(dispersion, family, capsys):
    x, random = torch.randn(3000, 4), np.random.default_rng(0)
    y = random.negative_binomial(
        dispersion, dispersion / (dispersion + (2 + 0.5 * x[:, 0]).exp().numpy())
    )
    head = NatPNHead("count").fit(x[:2000], y[:2000])
    assert head.family == family
    assert family in capsys.readouterr().err
    assert 0.88 < head.evaluate(x[2000:], y[2000:])["coverage_90"] < 0.96
    assert fit("count", x, y, count_family="poisson").family == "poisson"


def test_angles_are_right_across_the_wrap():
    truth = torch.rand(1500) * 2 * math.pi - math.pi
    x = torch.stack([truth.cos(), truth.sin()], 1) + 0.02 * torch.randn(1500, 2)
    head = fit("angle", x[:1000], (truth + 0.1 * torch.randn(1500))[:1000])
    p = head.predict(torch.tensor([-1.0, 0.0]))
    low, high = p.interval(0.9)
    assert abs(float(p.value)) == pytest.approx(math.pi, abs=0.03)
    assert [float(low), float(high)] == pytest.approx([math.pi - 0.17, 0.17 - math.pi], abs=0.04)
    assert head.evaluate(x[1000:], truth[1000:] + 2 * math.pi)["rmse"] < 0.04


def test_a_column_of_targets_is_not_broadcast():
    x, y = task_data("regression")
    head = fit("regression", x, y)
    assert head(x, labels=y).loss == head(x, labels=y[:, None]).loss
    with pytest.raises(ValueError, match="shape"):
        head(x, labels=y[None])
