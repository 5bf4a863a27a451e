"""Every family passes the same tests, against Monte Carlo and quadrature."""

import math

import pytest
import torch
from samples import task_data
from torch import distributions
from torch.nn.functional import normalize

from natpn_head import families
from natpn_head.families.base import ClassFamily

FAMILIES = {name: kind for name, kind in families.FAMILIES.items() if "value" in kind.recorded}


class OnSphere:
    """The von Mises-Fisher in three dimensions, where it needs no Bessel function."""

    def __init__(self, axis, kappa):
        self.axis, self.kappa = axis, kappa

    def log_prob(self, y):
        normalizer = 4 * math.pi * self.kappa.sinh() / self.kappa
        return self.kappa * (self.axis * y).sum(-1) - normalizer.log()

    def sample(self, shape=()):
        axis = self.axis.expand(*shape, *self.axis.shape)
        least = (-2 * self.kappa).exp()
        cosine = 1 + (least + (1 - least) * torch.rand_like(axis[..., :1])).log() / self.kappa
        across = normalize(torch.linalg.cross(axis, torch.randn_like(axis)), dim=-1)
        return cosine * axis + (1 - cosine.square()).sqrt() * across


# The likelihood P(y | θ) of each family, written with torch's own distributions.
LIKELIHOODS = {
    "categorical": lambda _, theta: distributions.Categorical(theta),
    "ordinal": lambda _, theta: distributions.Categorical(theta),
    "bernoulli": lambda _, theta: distributions.Bernoulli(theta),
    "correctness": lambda _, theta: distributions.Bernoulli(theta, validate_args=False),
    "normal": lambda _, theta: distributions.Normal(theta[..., 0], theta[..., 1].sqrt()),
    "poisson": lambda _, theta: distributions.Poisson(theta),
    "negative_binomial": lambda f, theta: distributions.NegativeBinomial(f.dispersion, 1 - theta),
    "von_mises": lambda f, theta: distributions.VonMises(theta, f.kappa),
    "von_mises_fisher": lambda f, theta: OnSphere(theta, 3 / f.scatter),
}
DRAWS = 100_000


def build(name, dtype=torch.float64):
    kind = FAMILIES[name]
    is_vector = kind.labels.is_vector
    if name == "correctness":
        targets = torch.arange(300) % 3 > 0
    else:
        targets = normalize(torch.randn(300, 3) + 0.5) if is_vector else task_data(kind.task)[1]
    family = kind(targets.shape[1:] if is_vector else (), 3)
    family.match_prior(targets.double())
    targets = targets if family.strata else targets.to(dtype)
    outputs = 0.7 * torch.randn(4, sum(family.stages), dtype=dtype)
    if is_vector:  # θ does not hold κ, so every row gets the one of the likelihood above
        outputs[:, -1] = 0
    if name == "correctness":  # the prior's mean, which is a half where rows are observed
        outputs[0, -1] = 0
    return family.to(dtype), outputs, targets[:4]


@pytest.fixture(params=FAMILIES)
def case(request):
    family, outputs, targets = build(request.param)
    log_evidence = torch.tensor([-1.0, 1.0, 2.5, 5.0], dtype=torch.float64)
    return family, family.posterior(family.link(outputs), log_evidence), targets


def assert_estimates(draws, exact):
    error = 5 * draws.std(0) / math.sqrt(len(draws)) + 2e-4
    assert ((draws.mean(0) - exact).abs() < error).all(), (draws.mean(0), exact)


def test_expected_log_likelihood_matches_monte_carlo(case):
    family, posterior, targets = case
    likelihood = LIKELIHOODS[family.name](family, posterior.sample((DRAWS,)))
    assert_estimates(likelihood.log_prob(targets), posterior.expected_log_likelihood(targets))


def test_posterior_entropy_matches_monte_carlo(case):
    _, posterior, _ = case
    assert_estimates(-posterior.log_prob(posterior.sample((DRAWS,))), posterior.entropy())


def test_predictive_is_the_likelihood_averaged_over_the_posterior(case):
    family, posterior, targets = case
    likelihood = LIKELIHOODS[family.name](family, posterior.sample((DRAWS,)))
    assert_estimates(
        likelihood.log_prob(targets).exp(), posterior.predictive().log_prob(targets).exp()
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_target_entropy_is_that_of_the_likelihood_at_great_evidence(name):
    family, outputs, _ = build(name)
    estimate = family.link(outputs)
    theta = family.posterior(estimate, torch.full((4,), 22.0).double()).mean
    likelihood = LIKELIHOODS[name](family, theta)
    assert_estimates(
        -likelihood.log_prob(likelihood.sample((DRAWS,))), family.target_entropy(estimate)
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_observations_update_the_prior_by_bayes_rule(name):
    family, outputs, targets = build(name)
    prior = family.posterior(family.link(outputs[0]), torch.tensor(-1e4).double())
    posterior = family.observe(targets)
    theta = posterior.sample((20,))
    likelihood = sum(LIKELIHOODS[name](family, theta).log_prob(target) for target in targets)
    log_marginal = prior.log_prob(theta) + likelihood - posterior.log_prob(theta)
    assert log_marginal.std(0).max() < 1e-4


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("log_n", [-1e4, -100.0, -10.0, 0.0, 10.0, 20.0, 30.0, 100.0, 1e4])
def test_float32_is_finite_and_agrees_with_float64(name, log_n):
    def results(dtype):
        torch.manual_seed(0)
        family, outputs, targets = build(name, torch.float32)
        outputs = outputs.to(dtype).requires_grad_()
        log_evidence = torch.full((4,), log_n, dtype=dtype, requires_grad=True)
        estimate = family.to(dtype).link(outputs)
        posterior = family.posterior(estimate, log_evidence)
        values = [posterior.expected_log_likelihood(targets), posterior.entropy()]
        values.append(family.log_loss(estimate, log_evidence, targets))
        gradients = torch.autograd.grad(sum(x.sum() for x in values), (outputs, log_evidence))
        assert all(x.isfinite().all() for x in (*values, *gradients))
        return [x.detach().double() for x in values]

    torch.testing.assert_close(results(torch.float32), results(torch.float64), rtol=2e-3, atol=2e-3)


def test_central_intervals_hold_their_mass(case):
    family, posterior, _ = case
    if isinstance(family, ClassFamily) or family.name == "correctness":
        pytest.skip("classes have label sets instead")
    draws = LIKELIHOODS[family.name](family, posterior.sample((DRAWS,))).sample()
    low, high = posterior.predictive().central(torch.tensor(0.05).double())
    covered = family.covers(low, high, draws).double().mean(0)
    assert (covered > 0.895).all()
    inner = (
        family.covers(low + 1, high - 1, draws).double().mean(0)
        if family.task == "count"
        else covered
    )
    assert (inner < 0.905).all()
