"""More rows give more evidence, and narrower credible intervals that still hold."""

import math

import pytest
from samples import QUIET, TASKS, blobs, mlp, task_data

import natpn_head as natpn
from natpn_head import NatPNHead


def test_evidence_grows_and_intervals_narrow_around_a_better_fed_heads_answer():
    x, y = blobs(4200, 32, gap=3.5)
    queries, widths, evidence, epistemic = x[3600:], [], [], []
    for rows in (30, 600):
        p = NatPNHead().fit(x[:rows], y[:rows], **QUIET).predict(queries)
        better = NatPNHead().fit(x[rows : 6 * rows], y[rows : 6 * rows], **QUIET).predict(queries)
        truth, (low, high) = better.probs[range(600), p.value], p.credible_interval(0.9)
        assert ((low <= truth) & (truth <= high)).float().mean() > 0.8
        assert ((low <= p.confidence + 1e-6) & (p.confidence <= high + 1e-6)).all()
        widths.append((high - low).mean())
        evidence.append(p.log_evidence.median())
        epistemic.append(p.epistemic.median())
    assert widths[0] > 2.5 * widths[1]
    assert evidence[1] > evidence[0] + 1
    assert epistemic[1] < epistemic[0]


def test_intervals_hold_the_true_mean():
    x, y = task_data("regression", 900, 20)
    truth = 2 * x[600:, 0] - x[600:, 1]
    low, high = (
        NatPNHead("regression").fit(x[:600], y[:600], **QUIET).predict(x[600:]).credible_interval()
    )
    assert ((low <= truth) & (truth <= high)).float().mean() > 0.85
    assert (high - low).median() < 2 * 1.645 * 0.3  # the noise's own interval


@pytest.mark.parametrize("task", TASKS)
def test_intervals_widen_with_the_level_and_away_from_the_rows(task, tmp_path):
    x, y = task_data(task, 400)
    NatPNHead(task).fit(x[:300], y[:300], **QUIET).calibrate(x[300:], **QUIET).save_pretrained(
        tmp_path
    )
    head = natpn.load(tmp_path)

    def width(inputs, level):
        low, high = head.predict(inputs).credible_interval(level)
        return ((high - low) % (2 * math.pi if task == "angle" else math.inf)).mean()

    assert 0 < width(x[300:], 0.5) < width(x[300:], 0.9) < width(1000 * x[300:], 0.9)
    assert len(head.predict(x[:0]).credible_interval()[0]) == 0
    with pytest.raises(ValueError, match="level"):
        width(x, 90)


def test_a_head_that_could_not_measure_its_doubt_says_so():
    x, _ = blobs()
    p = natpn.attach(mlp(8), keep_classifier=True).fit(x, **QUIET).predict(x)
    with pytest.warns(UserWarning, match="too narrow"):
        p.credible_interval()
