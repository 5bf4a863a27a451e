"""Every new head's evidence is a budget times one normalized density, which falls away from the rows."""

import math
import warnings

import pytest
import torch
from samples import QUIET, TASKS, blobs, mlp, pictures, task_data, vision_model
from scipy import integrate, special

import natpn_head as natpn
from natpn_head import HeadConfig, NatPNHead, Reading
from natpn_head.evidence import BUDGETS
from natpn_head.evidence.gaps import scores_of

pytestmark = pytest.mark.filterwarnings("ignore:The paper's recipe")


def network_of(model):
    return model._head.network


def mass_of_radial(flow, width):
    """By quadrature over the radius, along a random direction."""
    direction, flow = torch.nn.functional.normalize(torch.randn(width), dim=0), flow.double()
    sphere = 2 * math.pi ** (width / 2) / special.gamma(width / 2)

    def shell(radius):
        return sphere * radius ** (width - 1) * float(flow(radius * direction.double()).exp())

    return integrate.quad(shell, 0, 1)[0] + integrate.quad(shell, 1, math.inf)[0]


def mass_on_a_plane(flow, side):
    axis = torch.linspace(-side, side, 401)
    with torch.no_grad():
        return float(flow(torch.cartesian_prod(axis, axis)).exp().sum()) * (side / 200) ** 2


@pytest.mark.parametrize("width", [6, 128])
@pytest.mark.parametrize("task", ["classification", "regression", "anomaly"])
def test_the_log_evidence_is_the_log_budget_plus_a_log_density(task, width):
    x, y = task_data("count" if task == "anomaly" else task, 260, width)
    head = NatPNHead(task).fit(x[:200], None if task == "anomaly" else y[:200], **QUIET)
    network, queries = network_of(head), torch.cat([x[200:], 3 * x[200:]])
    with torch.no_grad():
        z = network.evidence.encode(network.outputs(Reading(latent=queries))[1])
    expected = network.evidence.log_budget + network.evidence.flow(z)
    torch.testing.assert_close(head.predict(queries).log_evidence, expected, atol=1e-3, rtol=1e-3)
    assert z.shape[1] <= 10
    assert mass_of_radial(network.evidence.flow, z.shape[1]) == pytest.approx(1, abs=1e-4)


def test_a_pictures_worst_patches_are_one_more_gap_of_that_density():
    model = natpn.attach(vision_model(), "anomaly").fit(pictures(30)[0], **QUIET)
    evidence = network_of(model).evidence
    assert evidence.gaps.terms[0].name == "worst patches"
    assert mass_of_radial(evidence.flow, len(evidence.gaps.terms)) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("flow", ["radial", "maf"])
@pytest.mark.parametrize("make", [HeadConfig, HeadConfig.paper], ids=["default", "paper"])
def test_either_flow_integrates_to_one_in_two_columns(make, flow):
    config = make(latent_dim=2, flow=flow, flow_layers=2, epochs=3)
    density = network_of(NatPNHead(config=config).fit(*blobs(), **QUIET)).evidence.flow
    assert [layer.name.split()[-1] for layer in density.layers] == [flow] * 2
    assert mass_on_a_plane(density, 4 if make is HeadConfig else 12) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("make", [HeadConfig, HeadConfig.paper], ids=["default", "paper"])
def test_the_papers_budgets_are_options(make, budget):
    head = NatPNHead(config=make(latent_dim=3, budget=budget, epochs=1)).fit(*blobs(90), **QUIET)
    assert float(network_of(head).evidence.log_budget) == pytest.approx(3 * BUDGETS[budget])


@pytest.mark.parametrize("budget", BUDGETS)
def test_the_papers_budgets_leave_the_default_sure_of_easy_rows(budget):
    x, y = blobs(400, 128, gap=12)
    head = NatPNHead(config=HeadConfig(budget=budget)).fit(x[:300], y[:300], **QUIET)
    assert head.predict(x[300:]).confidence.median() > 0.95


@pytest.mark.parametrize("rows", [100, 900])
def test_held_out_rows_choose_a_budget_that_leaves_the_prior_a_small_share(rows):
    x, y = blobs(rows + 3000, 16)
    head = NatPNHead().fit(x[:rows], y[:rows], **QUIET)
    held_out, fresh = (
        float((math.log(3) - log_evidence).sigmoid().mean())
        for log_evidence in (head._head.calibration.evidence, head.predict(x[rows:]).log_evidence)
    )
    assert held_out == pytest.approx(0.25 / rows**0.5, rel=0.02)
    # The final fit has seen more rows than those that scored the held-out ones.
    assert 0.1 * held_out < fresh < 2 * held_out


def test_targets_without_noise_raise_the_budget():
    x = torch.randn(400, 4)
    exact, noisy = (
        NatPNHead("regression").fit(x, x[:, 0] + noise * torch.randn(400), **QUIET)
        for noise in (1e-3, 1.0)
    )
    gap = network_of(exact).evidence.log_budget - network_of(noisy).evidence.log_budget
    assert gap > math.log(100)


@pytest.mark.parametrize("flow", ["radial", "maf"])
def test_evidence_never_rises_as_a_term_falls(flow):
    x, y = blobs(500, 128)
    network = network_of(NatPNHead(config=HeadConfig(flow=flow)).fit(x[:400], y[:400], **QUIET))
    gaps = network.evidence.gaps
    with torch.no_grad():
        scores = scores_of(gaps.terms, network.outputs(Reading(latent=x[400:]))[1])
    steps = torch.linspace(-3, 12, 31)[:, None, None, None] * gaps.units.diag()[:, None]
    rises = network.evidence.flow(gaps.of_scores(scores - steps)).diff(dim=0)
    # A MAF is only trained not to rise.
    assert rises.max() < (1e-4 if flow == "radial" else 0.05)


@pytest.mark.parametrize("width", [6, 128])
@pytest.mark.parametrize("task", [*TASKS, "direction"])
def test_evidence_vanishes_far_from_the_rows(task, width):
    x, y = task_data(task if task in TASKS else "count", 150, width)
    y = y if task in TASKS else torch.nn.functional.normalize(x[:, :3])
    head, away = NatPNHead(task).fit(x, y, **QUIET), torch.randn(20, width)
    found = torch.stack([head.predict(far * away).log_evidence for far in (10.0, 1e3, 1e6)])
    assert (found.diff(dim=0) < 0).all()
    assert found[-1].max() < float(network_of(head).family.log_prior_evidence) - 20


def test_the_papers_recipe_warns_only_on_a_frozen_backbone():
    x, y = task_data("classification", 200)
    model = natpn.attach(mlp(), config=HeadConfig.paper(epochs=1))
    with pytest.warns(UserWarning, match=r"poorly on a frozen backbone.*HeadConfig\(\)"):
        model.fit(x, y, **QUIET)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The paper's recipe")
        model.fit(x, y, train_backbone=True, **QUIET)
