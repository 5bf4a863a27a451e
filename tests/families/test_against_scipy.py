import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from natpn_head.families.categorical import Dirichlet
from natpn_head.families.negative_binomial import BetaNegativeBinomial
from natpn_head.families.normal import NormalFamily, StudentT
from natpn_head.families.poisson import Gamma, GammaPoisson

positive = st.floats(-2, 6).map(math.exp)


def doubles(*values):
    return [torch.tensor(value, dtype=torch.float64) for value in values]


@pytest.mark.parametrize("log_n", [0, 5, 15, 20])
def test_dirichlet_entropy_does_not_cancel_in_float32(log_n):
    alpha = 1 + math.exp(log_n) * np.array([0.7, 0.3, 1e-9])
    ours = Dirichlet(torch.tensor(alpha, dtype=torch.float32)).entropy()
    assert float(ours) == pytest.approx(stats.dirichlet(alpha).entropy(), abs=1e-3)


@given(positive, positive, st.integers(0, 60))
def test_gamma_and_its_predictive(alpha, beta, count):
    a, b, y = doubles(alpha, beta, count)
    truth = stats.nbinom(alpha, beta / (1 + beta))
    assert float(Gamma(a, b).entropy()) == pytest.approx(
        stats.gamma(alpha, scale=1 / beta).entropy(), abs=1e-6
    )
    assert float(GammaPoisson(a, b).log_prob(y)) == pytest.approx(truth.logpmf(count), abs=1e-6)
    assert float(GammaPoisson(a, b).cdf(y)) == pytest.approx(truth.cdf(count), abs=1e-8)
    assert float(GammaPoisson(a, b).icdf(torch.tensor(0.75))) == truth.ppf(0.75)


@given(st.integers(1, 30), positive, positive, st.integers(0, 200))
def test_beta_negative_binomial(r, alpha, beta, count):
    ours, truth = (
        BetaNegativeBinomial(*doubles(r, alpha + 2, beta)),
        stats.betanbinom(r, alpha + 2, beta),
    )
    assert float(ours.log_prob(*doubles(count))) == pytest.approx(truth.logpmf(count), abs=1e-6)
    assert float(ours.cdf(*doubles(count))) == pytest.approx(truth.cdf(count), abs=3e-3)


@given(positive, st.floats(-20, 20))
def test_student_t(degrees, value):
    ours, truth = StudentT(*doubles(degrees + 2, 1.0, 3.0)), stats.t(degrees + 2, 1, 3)
    assert float(ours.log_prob(*doubles(value))) == pytest.approx(truth.logpdf(value), abs=1e-7)
    assert float(ours.icdf(*doubles(0.9))) == pytest.approx(truth.ppf(0.9))


def test_normal_update_keeps_a_small_variance_beside_a_large_mean():
    targets = 1e6 + 1e-2 * torch.randn(1000, dtype=torch.float64)
    family = NormalFamily()
    family.match_prior(targets)
    assert float(family.observe(targets).mean[1]) == pytest.approx(float(targets.var()), rel=0.01)
