import numpy as np
import pytest
import torch
from samples import QUIET, TASKS, blobs, pictures, share, task_data, vision_model
from scipy import stats

import natpn_head as natpn
from natpn_head import HeadConfig, NatPNHead
from natpn_head.calibration.error_bound import confidence_floor


@pytest.mark.parametrize("task", TASKS)
def test_false_alarms_and_coverage_hold_even_where_fit_saw_other_data(task):
    head = NatPNHead(task).fit(*task_data(task), **QUIET)
    alarms, coverages = [], []
    for seed in range(1, 151):
        x, y = task_data(task, 139, seed=seed)
        x = 1.2 * x + 0.3 * torch.randn_like(x)
        head.calibrate(x[:39], y[:39], false_alarm=0.1, **QUIET)
        p, truth = head.predict(x[39:]), y[39:]
        alarms.append(share(p, "unfamiliar"))
        if head.classes:
            wanted = [row.nonzero()[:, 0].tolist() if row.ndim else [int(row)] for row in truth]
            coverages.append(
                np.mean([{*w} <= {*s} for w, s in zip(wanted, p.label_sets(0.9), strict=True)])
            )
        else:
            coverages.append(float(p._family.covers(*p.interval(0.9), truth).float().mean()))
    assert np.mean(alarms) == pytest.approx(0.1, abs=0.02)
    assert 0.88 < np.mean(coverages) < 0.96


def test_label_sets_are_never_empty_and_are_full_where_the_prior_wins():
    x, y = blobs(600, gap=12)
    head = NatPNHead().fit(x[:300], y[:300], **QUIET).calibrate(x[300:], y[300:], **QUIET)
    assert head.predict(x[:3]).label_sets(0.5) == [[0], [1], [2]]
    assert [sorted(labels) for labels in head.predict(50 * x[:3]).label_sets(0.5)] == [
        [0, 1, 2]
    ] * 3
    with pytest.warns(UserWarning, match="takes 999"):
        assert len(head.predict(x[0]).label_sets(0.999)[0]) == 3


def test_the_error_bound_fails_in_at_most_a_tenth_of_calibrations():
    random, broken, accepted = np.random.default_rng(0), 0, []
    for _ in range(300):
        confidence = random.random(1000)
        try:  # the error rate above a floor t is exactly 0.1·(1 − t)
            floor = max(
                confidence_floor(confidence, random.random(1000) < 0.2 * (1 - confidence), 0.07), 0
            )
        except ValueError:
            continue
        broken += 0.1 * (1 - floor) > 0.07
        accepted.append(1 - floor)
    assert broken <= stats.binom.ppf(0.95, 300, 0.1)
    assert sum(accepted) / 300 > 0.4


def test_max_error_calls_the_unsure_rows_ambiguous(tmp_path):
    x, y = blobs(8000, gap=2.5)
    head = NatPNHead().fit(x[:1000], y[:1000], **QUIET)
    head.calibrate(x[1000:3000], y[1000:3000], max_error=0.03, **QUIET).save_pretrained(tmp_path)
    found = natpn.load(tmp_path).evaluate(x[3000:], y[3000:], **QUIET)
    assert found["accepted_error"] < 0.033 < 0.06 < 1 - found["accuracy"]
    assert found["accepted"] > 0.4
    assert natpn.load(tmp_path).guarantees == {"false_alarm": 0.05, "max_error": 0.03}


def test_impossible_budgets_say_what_would_work():
    x, y = blobs(900, gap=1)
    head = NatPNHead().fit(x[:300], y[:300], **QUIET)
    with pytest.raises(ValueError, match="at least 99 rows"):
        head.calibrate(x[300:350], false_alarm=0.01)
    with pytest.raises(ValueError, match="at least 114"):
        head.calibrate(x[300:400], y[300:400], max_error=0.02)
    with pytest.raises(ValueError, match="needs the rows' labels"):
        head.calibrate(x[300:], max_error=0.02)
    with pytest.raises(ValueError, match="within reach") as refusal:
        head.calibrate(x[300:], y[300:], max_error=0.02)
    assert head.guarantees is None
    reachable = float(str(refusal.value).rpartition("=")[2].rstrip("."))
    assert (
        head.calibrate(x[300:], y[300:], max_error=reachable).guarantees["max_error"] == reachable
    )


def test_rows_from_fit_warn_and_update_voids_the_guarantees():
    x, y = blobs(400)
    head = NatPNHead().fit(x[:200], y[:200], **QUIET)
    with pytest.warns(UserWarning, match="50 of these 150 rows were also in fit"):
        head.calibrate(x[150:300], **QUIET)
    with pytest.warns(UserWarning, match="voids"):
        head.update(x[300:], y[300:], **QUIET)
    assert head.guarantees is None


def test_drift_keeps_its_level_and_sees_what_no_row_shows():
    x, y = blobs(19_300)
    head = NatPNHead().fit(x[:300], y[:300], **QUIET)
    results = []
    for rows in torch.randperm(19_000).view(-1, 190) + 300:
        results.append(head.calibrate(x[rows[:140]], **QUIET).drift(x[rows[140:]], **QUIET))
    assert sum(result.drifted for result in results) <= stats.binom.ppf(0.99, 100, 0.05)
    one_class = x[300::3][:50]
    moved = head.drift(one_class, **QUIET)
    assert share(head.predict(one_class), "accept") > 0.8
    assert moved.drifted
    assert moved.p_value < 0.01
    assert "predictions" in moved.moved


def test_a_shift_that_the_latent_drops_is_flagged_without_touching_the_evidence():
    backbone = vision_model()
    with torch.no_grad():  # blind to colour
        first = backbone.conv1[0].weight
        first.copy_(first.mean(1, keepdim=True).expand_as(first))
    brightness, labels = torch.randn(700, 1, 32, 32) * 0.5, torch.arange(700) % 2
    images = (
        brightness
        + labels.view(-1, 1, 1, 1)
        + torch.tensor([0.5, 0, -0.5]).view(3, 1, 1)
        + 0.1 * torch.randn(700, 3, 32, 32)
    )
    on, off = (
        natpn.attach(backbone, config=HeadConfig(shift_signal=signal))
        .fit(images[:200], labels[:200], **QUIET)
        .calibrate(images[200:500], **QUIET)
        for signal in (True, False)
    )
    swapped = images[500:].flip(1)
    assert share(on.predict(swapped), "accept") == 0
    assert share(on.predict(swapped), "shifted") > 0.85
    assert share(off.predict(swapped), "accept") > 0.85
    assert share(on.predict(images[500:]), "accept") > 0.9
    torch.testing.assert_close(on.predict(swapped).log_evidence, off.predict(swapped).log_evidence)
    assert "input" in on.drift(swapped, **QUIET).moved


def test_the_two_signals_share_the_false_alarm_budget():
    (images, labels), fresh = pictures(90), pictures(199, seed=1)[0]
    model = (
        natpn.attach(vision_model())
        .fit(images, labels, **QUIET)
        .calibrate(fresh, false_alarm=0.1, **QUIET)
    )
    p = model.predict(fresh)
    assert 0 < share(p, "shifted") < share(p, "unfamiliar")
    assert 0.05 < share(p, "unfamiliar", "shifted") <= 0.1
