"""Stated rates hold where inputs repeat, come by user or lack cells, and under TF32."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from samples import QUIET, blobs, share
from torch.utils._python_dispatch import TorchDispatchMode

import natpn_head as natpn
from natpn_head import NatPNHead
from natpn_head.basics.precision import full_products
from natpn_head.calibration.error_bound import confidence_floor

POPULATION, CLASSES = (x.numpy() for x in blobs(20_000, gap=4))


def independent(rows, random):
    chosen = random.permutation(len(CLASSES))[:rows]
    return POPULATION[chosen], CLASSES[chosen], None


def popular(rows, random):
    chosen = random.zipf(1.2, rows) % len(CLASSES)
    return POPULATION[chosen], CLASSES[chosen], None


def retried(rows, random):
    x, y, _ = independent(rows // 4, random)
    return x.repeat(4, 0), y.repeat(4), None


def by_user(rows, random):
    x, y, _ = retried(rows, random)
    return x + random.normal(0, 0.8, x.shape).astype("f4"), y, np.arange(rows) // 4


@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.parametrize(
    ("traffic", "tells_groups"),
    [(independent, False), (popular, False), (retried, False), (by_user, True), (by_user, False)],
)
def test_drift_fires_on_changed_traffic_only(traffic, tells_groups, is_calibrated, tmp_path):
    random = np.random.default_rng(0)
    x, y, groups = traffic(600, random)
    head = NatPNHead().fit(x, y, groups=groups, **QUIET)
    if is_calibrated:
        head.calibrate(*traffic(400, random)[:2], **QUIET)
    head.save_pretrained(tmp_path)
    head = natpn.load(tmp_path)

    def fires(shift):
        x, _, groups = traffic(120, random)
        return head.drift(x + shift, groups if tells_groups else None, **QUIET).drifted

    assert sum(fires(0) for _ in range(25)) <= 2
    assert all(fires(1) for _ in range(2))


def test_one_busy_user_or_input_is_no_drift_and_hides_none():
    random = np.random.default_rng(0)
    head = NatPNHead().fit(*independent(600, random)[:2], **QUIET)
    usual = independent(100, random)[0]
    user = usual[:1] + random.normal(0, 0.3, (200, 8)).astype("f4")
    assert head.drift(np.concatenate([usual, user]), **QUIET)
    assert not head.drift(np.concatenate([usual, user]), [None] * 100 + ["ann"] * 200, **QUIET)
    flood = usual[:1].repeat(900, 0)
    assert not head.drift(np.concatenate([usual, flood]), **QUIET)
    assert head.drift(np.concatenate([usual + 1, flood]), **QUIET)
    with pytest.raises(ValueError, match="100 inputs but 2 groups"):
        head.drift(usual, [1, 2])


def test_the_bound_on_errors_holds_where_a_users_rows_err_together():
    random, users, broken = np.random.default_rng(0), np.arange(1000) // 10, np.zeros(2)
    for _ in range(150):
        # Above a floor f, a share 0.2 (1 − f) of the rows is wrong.
        confidence = random.random(100)
        wrong = (random.random(100) < 0.4 * (1 - confidence))[users]
        for place, clusters in enumerate((None, users)):
            try:
                floor = confidence_floor(confidence[users], wrong, 0.15, clusters)
            except ValueError:
                continue
            broken[place] += 0.2 * (1 - max(floor, 0)) > 0.15
    assert broken[1] / 150 <= 0.1 < broken[0] / 150


def test_calibrate_asks_for_more_rows_where_they_come_in_groups():
    (x, y), (fresh, _) = blobs(150, gap=20), blobs(150, gap=20, seed=1)
    head = NatPNHead().fit(x, y, **QUIET).calibrate(fresh, y, max_error=0.05, **QUIET)
    with pytest.raises(ValueError, match="as related as these"):
        head.calibrate(fresh, y, groups=np.arange(150) // 10, max_error=0.05, **QUIET)


def test_rows_with_missing_cells_count_towards_the_false_alarms():
    head, (x, _) = NatPNHead().fit(*blobs(300), **QUIET), blobs(4000, seed=1)
    x[::40, 2] = torch.nan
    with pytest.warns(UserWarning, match="50 of these 2,000 rows have missing"):
        head.calibrate(x[:2000], **QUIET)
    assert 0.035 < share(head.predict(x[2000:]), "unfamiliar") < 0.065
    x[::10, 2] = torch.nan
    with pytest.raises(ValueError, match=r"200 of these 2,000 rows.*allow more than 0\.1"):
        head.calibrate(x[:2000], **QUIET)


class TenBitProducts(TorchDispatchMode):
    """Rounds the factors of float32 products as TF32 does, wherever the settings allow it."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_product = operator.overloadpacket.__name__.endswith("mm")
        if is_product and torch.backends.mkldnn.matmul.fp32_precision not in ("none", "ieee"):
            parts = map(torch.frexp, args[-2:])
            args = (*args[:-2], *((1024 * x).round() / 1024 * 2.0**power for x, power in parts))
        return operator(*args, **kwargs or {})


@pytest.fixture
def rounding():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.usefixtures("rounding")
def test_tf32_moves_no_score():
    x, y = blobs(600, 4, gap=60)
    head = NatPNHead().fit(x[:300], y[:300], **QUIET)
    expected = head.predict(x[300:]).log_evidence
    with TenBitProducts():
        assert not torch.equal(x @ torch.eye(4), x)
        torch.testing.assert_close(head.predict(x[300:]).log_evidence, expected, rtol=0, atol=1e-3)
    assert torch.get_float32_matmul_precision() == "high"


@pytest.mark.usefixtures("rounding")
def test_a_thread_that_ends_first_leaves_tf32_off_for_the_others():
    first = full_products()
    first.__enter__()
    with ThreadPoolExecutor(1) as other:
        second = full_products()
        other.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        assert torch.get_float32_matmul_precision() == "highest"
        other.submit(second.__exit__, None, None, None).result()
    assert torch.get_float32_matmul_precision() == "high"
