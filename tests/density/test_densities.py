import math

import pytest
import torch
from samples import blobs
from scipy import stats

from natpn_head.density import FLOWS, Density
from natpn_head.density.falling import FallingRadialLayer
from natpn_head.density.mixture import Mixture
from natpn_head.density.moments import Moments
from natpn_head.evidence import BUDGETS

RANDOM = torch.default_generator


def base_of(kind):
    if kind == "standard":
        return Mixture.round(torch.zeros(1, 2), 1.0)
    return Mixture.round(blobs(90, 2, gap=3)[0], 0.2)


def disturbed(density):
    with torch.no_grad():
        for parameter in density.parameters():
            parameter += (0.06 if parameter.numel() > 2 else 0.5) * torch.randn_like(parameter)
    return density


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("base", ["standard", "kernels"])
def test_integrates_to_one(flow, base):
    density = disturbed(Density(base_of(base)).with_layers(flow, 3, RANDOM))
    axis = torch.linspace(-28, 28, 561)
    grid = torch.cartesian_prod(axis, axis)
    with torch.no_grad():
        assert float(density(grid).exp().sum()) * 0.1**2 == pytest.approx(1, abs=3e-3)
        assert (density(grid) - density.base(grid)).abs().max() > 0.1


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("width", [1, 5])
def test_a_layer_starts_as_the_identity_and_reports_its_jacobian(flow, width):
    layer, z = FLOWS[flow](width, 1, RANDOM), torch.randn(width)
    torch.testing.assert_close(layer(z)[0], z)
    jacobian = (
        torch.autograd.functional.jacobian(lambda x: layer(x)[0], z) if disturbed(layer) else None
    )
    torch.testing.assert_close(layer(z)[1], jacobian.slogdet().logabsdet, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_falling_layers_report_their_jacobian_and_their_density_falls(seed):
    torch.manual_seed(seed)
    layers, z = [FallingRadialLayer(2 * torch.randn(3).double()) for _ in range(3)], torch.randn(5)
    jacobian = torch.autograd.functional.jacobian(lambda x: layers[0](x)[0], z.double())
    torch.testing.assert_close(layers[0](z.double())[1], jacobian.slogdet().logabsdet)
    density = Density(Mixture.round(torch.zeros(1, 5), 1.0), layers).double()
    assert (density(torch.logspace(-3, 3, 200).double()[:, None] * z).diff() < 0).all()


def test_a_round_component_is_a_gaussian():
    z, mean = torch.randn(9, 3), torch.randn(3)
    truth = stats.multivariate_normal(mean, 0.7).logpdf(z)
    assert Mixture.round(mean[None], 0.7)(z).tolist() == pytest.approx(truth, abs=1e-4)


def test_merged_moments_equal_those_of_all_rows():
    x, labels = blobs(100)
    merged = Moments.of(x[:2], labels[:2], 2).merge(Moments.of(x[2:], labels[2:], 3))
    torch.testing.assert_close(vars(merged), vars(Moments.of(x, labels, 3)), atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(merged.pooled().scatter / 100, x.T.cov(correction=0))


def test_budgets_are_the_papers():
    assert sorted(math.exp(4 * rate) for rate in BUDGETS.values()) == pytest.approx(
        [math.e**2, math.e**4, (4 * math.pi) ** 2]
    )
