"""task="direction": its formulas against scipy, then every verb."""

import math

import numpy as np
import pytest
import torch
from samples import QUIET, assert_same, mlp
from scipy import integrate, special, stats
from torch.nn.functional import normalize

import natpn_head as natpn
from natpn_head.cli.label_cells import label_columns, parse_labels
from natpn_head.families.special import scaled_bessel
from natpn_head.families.von_mises_fisher import NoisyDirection, VonMisesFisher

UP = [0.0, 0.0, 1.0]


def double(value):
    return torch.as_tensor(value, dtype=torch.float64)


def data(rows=600, dimensions=3, noise=0.1, seed=0):
    mixing = torch.randn(8, dimensions, generator=torch.Generator().manual_seed(99))
    random = torch.Generator().manual_seed(seed)
    x, scatter = (torch.randn(rows, size, generator=random) for size in (8, dimensions))
    return x, normalize(normalize(x @ mixing) + noise * scatter / dimensions**0.5)


def fit(x, y, config=None):
    return natpn.NatPNHead("direction", config).fit(x, y, **QUIET)


def angles(first, second):
    return (normalize(first.double()) * normalize(second.double())).sum(-1).clamp(-1, 1).acos()


def covered(cone, y):
    return float((angles(cone[0], y) <= cone[1]).float().mean())


@pytest.fixture(scope="module")
def head():
    return fit(*data())


@pytest.mark.parametrize("order", [0.5, 1, 4.5, 11.5, 12, 40, 383, 2047])
def test_bessel_functions(order):
    x = np.logspace(-6, 8, 57)
    x = x[special.ive(order + 1, x) > 1e-290]
    log_scaled, shortfall = scaled_bessel(order, double(x))
    truth = special.ive(order, x)
    np.testing.assert_allclose(log_scaled, np.log(truth) - order * np.log(x), rtol=0, atol=1e-6)
    np.testing.assert_allclose(shortfall, 1 - special.ive(order + 1, x) / truth, rtol=2e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dimensions", [3, 4, 50, 4096])
def test_the_limits_are_the_uniform_and_the_normal(dimensions, dtype):
    k = torch.tensor([0, 1e-12, 1e12, 1e17], dtype=dtype, requires_grad=True)
    entropy = VonMisesFisher(torch.eye(1, dimensions, dtype=dtype).expand(4, -1), k, k).entropy()
    area = math.log(2) + dimensions / 2 * math.log(math.pi) - math.lgamma(dimensions / 2)
    normal = [(dimensions - 1) * stats.norm(0, x**-0.5).entropy() for x in (1e12, 1e17)]
    assert entropy.tolist() == pytest.approx([area, area, *normal], rel=1e-5)
    assert torch.autograd.grad(entropy.sum(), k)[0].isfinite().all()


@pytest.mark.parametrize(
    ("dimensions", "k"), [(3, 1e-4), (3, 2), (3, 1e6), (4, 30), (25, 5), (300, 200), (768, 1e5)]
)
def test_density_entropy_and_draws_are_scipys(dimensions, k):
    axis = normalize(torch.randn(dimensions).double(), dim=0)
    ours, truth = VonMisesFisher(axis, double(k), double(k)), stats.vonmises_fisher(axis, k)
    theirs = double(truth.rvs(1000, random_state=0))
    np.testing.assert_allclose(ours.log_prob(theirs), truth.logpdf(theirs), rtol=0, atol=1e-5)
    assert float(ours.entropy()) == pytest.approx(truth.entropy(), abs=1e-4)
    drawn = ours.sample((1000,))
    torch.testing.assert_close(drawn.norm(dim=1), torch.ones(1000).double())
    assert stats.ks_2samp(drawn @ axis, theirs @ axis).pvalue > 1e-3


@pytest.mark.parametrize(
    ("dimensions", "k", "kappa"),
    [(3, 1e-6, 5), (3, 4, 2), (3, 1e8, 1e6), (10, 30, 100), (768, 500, 900), (768, 1e7, 1e5)],
)
def test_the_predictives_cone_holds_its_share(dimensions, k, kappa):
    axis = torch.eye(1, dimensions)
    predictive = NoisyDirection(axis, torch.tensor([k * 1.0]), torch.tensor([kappa * 1.0]))
    exact = NoisyDirection(axis.double(), double([k]), double([kappa]))
    drawn = exact.sample((3000,))[:, 0]
    assert covered(predictive.central(double(0.05)), drawn) == pytest.approx(0.9, abs=0.02)
    misses = 1 - drawn[:, 0]
    assert float(predictive.mean_miss()) == pytest.approx(float(misses.mean()), rel=0.06)


def test_the_predictive_integrates_to_one():
    predictive = NoisyDirection(torch.eye(5).double()[0], double(7), double(3))

    def ring(angle):
        point = double([math.cos(angle), math.sin(angle), 0, 0, 0])
        return 2 * math.pi**2 * math.sin(angle) ** 3 * math.exp(predictive.log_prob(point))

    assert integrate.quad(ring, 0, math.pi)[0] == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize(("dimensions", "noise"), [(3, 0.3), (3, 0.002), (256, 1.0)])
def test_errors_are_near_the_noise_and_cones_cover(dimensions, noise):
    (x, y), truth = data(1800, dimensions, noise), data(1800, dimensions, 0)[1]
    fitted = fit(x[:600], y[:600]).calibrate(x[600:1200], y[600:1200], **QUIET)
    p, y = fitted.predict(x[1200:]), y[1200:]
    torch.testing.assert_close(p.value.norm(dim=1), torch.ones(600))
    assert angles(p.value, y).mean() < 1.05 * angles(truth[1200:], y).mean()
    assert covered(p.interval(0.9), y) == pytest.approx(0.9, abs=0.045)
    assert covered(p.interval(0.5), y) == pytest.approx(0.5, abs=0.08)


@pytest.mark.slow
def test_cones_follow_the_noise():
    x = data(2000)[0]
    noise = 0.05 * (0.5 * x[:, :1]).exp()
    half_angle = fit(*data(2000, noise=noise)).predict(x).interval(0.9)[1]
    truth = stats.rayleigh.ppf(0.9) * noise[:, 0] / 3**0.5
    assert (half_angle / truth).log().abs().median() < 0.1


@pytest.mark.slow
def test_a_narrow_bundle_and_a_constant():
    x, y = data()
    y = normalize(torch.tensor(UP) + 0.01 * y)
    assert angles(fit(x, y).predict(x).value, y).mean() < 0.5 * angles(y[:1], y).mean()
    y = normalize(torch.ones(600, 3))
    p = fit(x, y).predict(x)
    assert covered(p.interval(0.9), y) == 1
    assert p.interval(0.9)[1].max() < 1e-3
    assert (p.aleatoric + p.epistemic).isfinite().all()


@pytest.mark.parametrize("labels", [[UP, [0, 0, -1]], [UP, UP], torch.eye(200)[:12]])
def test_very_few_rows(labels):
    x = torch.randn(len(labels), 5)
    with pytest.warns(UserWarning, match="held out"):
        p = fit(x, labels).predict(torch.cat([x, 1000 * x]))
    torch.testing.assert_close(p.value.norm(dim=1), torch.ones(len(p)))
    assert (p.aleatoric + p.epistemic + p.predictive.central(double(0.05))[1]).isfinite().all()


def test_far_away_nothing_is_ruled_out(head):
    p = head.predict(1000 * data(50, seed=1)[0])
    assert set(p.decision) == {"unfamiliar"}
    assert min(p.interval(0.9)[1].min(), p.credible_interval(0.9)[1].min()) > 2
    assert p.epistemic.tolist() == pytest.approx([math.log(4 * math.pi)] * 50, abs=0.05)


def test_credible_cones_hold_a_fit_on_more_rows_and_narrow(head):
    x, y = data(4000, seed=1)
    fresh = data(500, seed=2)[0]
    few, many = head.predict(fresh), fit(x, y).predict(fresh)
    assert covered(few.credible_interval(0.9), many.value) > 0.85
    assert many.credible_interval(0.9)[1].median() < few.credible_interval(0.9)[1].median()


@pytest.mark.slow
def test_the_report_is_in_degrees(head, tmp_path):
    x, y = data(100, seed=1)
    found, p = head.evaluate(x, y, **QUIET), head.predict(x)
    assert found["mae"] == pytest.approx(math.degrees(angles(p.value, y).mean()), rel=1e-4)
    assert found["width_90"] == pytest.approx(2 * math.degrees(p.interval(0.9)[1].mean()))
    assert found["coverage_90"] == pytest.approx(covered(p.interval(0.9), y))
    assert f"{found['mae']:.3g} degrees" in found.verdict
    found.save_html(tmp_path / "report.html")
    assert "Mean absolute error, in degrees" in (tmp_path / "report.html").read_text("utf-8")
    degrees = [record["half_angle_90_degrees"] for record in p._interval_records()]
    assert degrees == pytest.approx(p.interval(0.9)[1].rad2deg().tolist())


@pytest.mark.parametrize(("dimensions", "noise"), [(3, 0.1), (64, 1.0)])
@pytest.mark.slow
def test_audit_finds_the_wrong_directions(dimensions, noise):
    x, y = data(400, dimensions, noise)
    y[:5] *= -1
    found = [row for row in fit(x, y).audit() if row.problem == "mislabelled"]
    assert {row.id for row in found[:5]} == set(range(5))
    assert len(found) < 10
    assert np.dot(found[0].suggestion, found[0].label) < -0.5


@pytest.mark.slow
def test_saving_updating_and_joining(head, tmp_path):
    (x, y), (fresh, truth) = data(), data(300, seed=1)
    fit(x[:300], y[:300]).save_pretrained(tmp_path)
    first = natpn.load(tmp_path)
    joined = natpn.ensemble([first, fit(x[300:], y[300:])]).predict(fresh)
    assert covered(joined.interval(0.9), truth) == pytest.approx(0.9, abs=0.06)
    assert_same(first.update(x[300:], y[300:], **QUIET).predict(fresh), head.predict(fresh))
    assert len(head.explain(fresh[:2], **QUIET)) == 2


@pytest.mark.slow
def test_onnx(head, tmp_path):
    runtime, x = pytest.importorskip("onnxruntime"), data(9, seed=1)[0]
    x[0] *= 1000
    head.export_onnx(tmp_path / "head.onnx")
    value = runtime.InferenceSession(tmp_path / "head.onnx").run(["value"], {"features": x.numpy()})
    np.testing.assert_allclose(value[0], head.predict(x).value, atol=1e-4)


@pytest.mark.slow
def test_gradient_training():
    (x, y), fresh = data(), data(300, seed=1)
    paper = fit(x, y, natpn.HeadConfig.paper(flow_layers=1, epochs=40, learning_rate=1e-2))
    assert paper.evaluate(*fresh, **QUIET)["mae"] < 30
    model = natpn.attach(mlp(8), "direction", config=natpn.HeadConfig(epochs=15))
    frozen = model.fit(x, y, **QUIET).evaluate(*fresh, **QUIET)["mae"]
    assert model.fit(x, y, train_backbone=True, **QUIET).evaluate(*fresh, **QUIET)["mae"] < frozen


@pytest.mark.slow
def test_a_direction_per_position():
    x, y = (part.view(100, 6, -1).clone() for part in data())
    y[:, 0] = -100
    p = fit(x, y).predict(x)
    axis, half_angle = p.interval(0.9)
    assert (axis.shape, half_angle.shape) == ((100, 6, 3), (100, 6))
    assert angles(axis[:, 1], y[:, 1]).mean() < 0.1


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([UP] * 7 + [[0, 0, 0]], "row 7.*zero vector"),
        ([UP] * 7 + [[0, 3, 4]], "row 7.*length is 5, not 1. Divide"),
        ([UP] * 7 + [[0, math.nan, 1]], "row 7.*missing"),
        ([[0, 1]] + [UP] * 7, "row 0.*Give 3 numbers"),
        ([[0.6, 0.8]] * 8, 'three or more.*task="angle"'),
        ([0.3] * 8, 'three or more.*task="angle"'),
        ([[48.1, 11.6]] * 8, r"latitude a and longitude b, give \(cos a cos b"),
        ([[48.1, 11.6, 520]] * 8, "length is 522.*latitude"),
        ([[0.1] * 400] * 8, "a list of 400 values: its length is 2,"),
    ],
)
def test_bad_labels_are_named_with_the_fix(labels, message):
    with pytest.raises(ValueError, match=message):
        fit(torch.randn(8, 4), labels)


def test_rounded_labels_are_taken(head):
    x, y = data(100, seed=1)
    exact, rounded = (head.evaluate(x, z, **QUIET)["mae"] for z in (y, y.round(decimals=2)))
    assert rounded == pytest.approx(exact, abs=0.1)


@pytest.mark.parametrize(
    "cell",
    [
        "[0.6, 0, -0.8]",
        "[ 0.6  0.  -0.8]",
        "(0.6,0,-0.8)",
        "c(0.6, 0, -0.8)",
        "{0.6,0,-0.8}",
        "array([ 6e-1, 0. ,\n -0.8], dtype=float32)",
        "tensor([ 0.6000,  0.0000, -0.8000])",
        "0.6 0 -0.8",
        "0.6,0, -0.8",
        "0,6; 0; -0,8",
        "0,6 0 \u22120,8",
        ["0,600", "0", "-0,800"],
        [0.6, 0, "-0.8"],
    ],
)
def test_a_vector_as_common_tools_write_it(cell):
    assert parse_labels([("line 2", cell)], "direction", [], None) == [[0.6, 0, -0.8]]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("48.1, 11.6", "line 2.*latitude"),
        (["1", "", "0"], "line 2 lacks one"),
        ("north", "line 2.*not a plain number"),
    ],
)
def test_a_bad_cell_is_named(cell, message):
    with pytest.raises(ValueError, match=message):
        parse_labels([("line 2", cell)], "direction", [], None)


def test_several_label_columns():
    assert label_columns("x, y,z", ["text", "x", "y", "z"]) == ["x", "y", "z"]
    assert label_columns("size, cm", ["text", "Size, cm"]) == ["size, cm"]
    assert parse_labels([("line 2", ["1,5", "2"])], "regression", [], None) == [[1.5, 2]]
