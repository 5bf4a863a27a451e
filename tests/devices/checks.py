"""Tests on the pretend device. test_placement.py runs them in a process of their own:

pytest tests/devices/checks.py
"""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from samples import QUIET, assert_same, blobs

sys.path.insert(0, str(Path(__file__).parent))

import pretend
import sweep
from pretend import DEVICE

import natpn_head as natpn
from natpn_head.basics import precision
from natpn_head.basics.part import Part
from natpn_head.density.bank import kernels_between
from natpn_head.families import FAMILIES
from natpn_head.fitting.estimating import banks
from natpn_head.fitting.gathering import sample

pytestmark = pytest.mark.filterwarnings("ignore")
each_maker = pytest.mark.parametrize("maker", ["cuda", "mps"])


def is_quick(name, maker):
    """The stricter rules find most faults. Only where float64 exists does the code differ."""
    return maker in sweep.STRICTER or name in ("timestamps", "kept prices", "float64 features")


@pytest.mark.parametrize(
    ("name", "maker"),
    [
        pytest.param(name, maker, marks=() if is_quick(name, maker) else pytest.mark.slow)
        for name, case in sweep.CASES.items()
        for maker in case.makers
    ],
)
def test_the_verbs(name, maker):
    faults = sweep.faults(maker, {name: sweep.CASES[name]})
    assert not faults, "\n".join(f"{where}: {why}" for where, why in faults.items())


def test_every_task_has_a_row():
    assert {family.task for family in FAMILIES.values()} <= set(sweep.CASES)


def share_on_device(maker):
    """Of the multiplications in a fit, with rows past the sample's capacity; and its answers."""
    x, y = blobs(1500, 128, gap=4)
    with pretend.rules_of(maker), sweep.short_fits():
        with pretend.Products() as products:
            head = natpn.NatPNHead().to(DEVICE).fit(x, y, **QUIET)
        return products.counts["pretend"] / products.counts.total(), head.predict(x[:99] + 0.3)


@each_maker
def test_the_products_of_a_fit_run_on_the_device(maker, monkeypatch):
    monkeypatch.setattr(sample, "FIT_CAPACITY", (700, 2**30))
    share, found = share_on_device(maker)
    print(f"{share:.4f} of the multiplications ran on the device")
    assert share > 0.99
    x, y = blobs(1500, 128, gap=4)
    with sweep.short_fits():
        assert_same(found, natpn.NatPNHead().fit(x, y, **QUIET).predict(x[:99] + 0.3), 0.01)


def test_a_fit_that_stays_on_the_cpu_is_caught(monkeypatch):
    monkeypatch.setattr(sample.Sample, "on", lambda self, device: self)
    assert share_on_device("cuda")[0] < 0.01


@pytest.mark.parametrize(
    ("maker", "name", "owner", "attribute", "stand_in", "complaint"),
    [
        ("cuda", "count", Part, "on_cpu", lambda self: self, "mixes this device"),
        ("cuda", "count", natpn.Adapter, "place", lambda _, batch: batch, "mixes this device"),
        ("mps", "float64 features", precision, "has_float64", lambda _: True, "no float64"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, maker, name, owner, attribute, stand_in, complaint):
    monkeypatch.setattr(owner, attribute, stand_in)
    faults = sweep.faults(maker, {name: replace(sweep.CASES[name], verbs="predict")})
    assert any(complaint in why for why in faults.values())


@pytest.mark.parametrize("is_definite", [True, False])
def test_votes_without_float64_are_those_with_it(is_definite):
    # In two dimensions the kernels are nearly dependent, which is the hardest case.
    x = torch.randn(6000, 2)
    wanted, weights = (x > 0).long(), 0.5 + torch.rand(len(x))
    rows, among = (kernels_between(points, x[:300], False) for points in (x, x[:300]))
    penalty = banks.RIDGE * among.double() + (1e-5 if is_definite else -1e-3) * torch.eye(300)
    weighted = rows.double().T * weights
    truth = torch.linalg.solve(weighted @ rows.double() + penalty, weighted @ wanted.double())
    with pretend.rules_of("mps"):
        found = banks.least_squares(rows.to(DEVICE), wanted, weights, penalty)
    assert (rows.double() @ (found - truth)).abs().max() < 2e-3


@pytest.mark.parametrize("is_newer_setting", [False, True])
def test_a_fit_is_not_rounded_by_the_callers_settings(monkeypatch, is_newer_setting):
    matmul, seen, votes = torch.backends.cuda.matmul, set(), banks._votes

    def spy(*arguments):
        seen.add((matmul.allow_tf32, torch.is_autocast_enabled("pretend")))
        return votes(*arguments)

    monkeypatch.setattr(banks, "_votes", spy)
    try:
        setattr(matmul, *(("fp32_precision", "tf32") if is_newer_setting else ("allow_tf32", True)))
        with torch.autocast("pretend"), sweep.short_fits():
            natpn.NatPNHead().to(DEVICE).fit(*blobs(90), **QUIET)
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.allow_tf32 = False
    assert seen == {(False, False)}
