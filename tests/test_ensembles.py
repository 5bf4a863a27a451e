import pytest
import torch
from samples import QUIET, TASKS, assert_same, blobs, share, task_data

import natpn_head as natpn
from natpn_head import HeadConfig, NatPNHead


def members(task, x, y):
    return [
        NatPNHead(task, HeadConfig(seed=seed)).fit(x[seed::2], y[seed::2], **QUIET)
        for seed in range(2)
    ]


def test_dirichlet_updates_add_up():
    x, y = blobs(400, gap=3)
    heads = members("classification", x, y)
    expected = 1 + sum(head.predict(x).posterior.concentration - 1 for head in heads)
    torch.testing.assert_close(
        natpn.ensemble(heads).predict(x).posterior.concentration, expected, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("task", TASKS)
def test_an_ensemble_has_the_verbs_of_a_head(task, tmp_path):
    x, y = task_data(task, 1600)
    heads = members(task, x[:600], y[:600])
    joined = natpn.ensemble(heads)
    p, each = (
        joined.predict(x[1000:]),
        torch.stack([h.predict(x[1000:]).log_evidence for h in heads]),
    )
    torch.testing.assert_close(p.log_evidence, each.logsumexp(0))
    assert 0.01 < share(p, "unfamiliar") < 0.08
    joined.calibrate(x[600:1000], y[600:1000], **QUIET).save_pretrained(tmp_path)
    loaded = natpn.load(tmp_path)
    assert_same(loaded.predict(x[1000:]), p)
    assert loaded.guarantees["false_alarm"] == 0.05
    assert loaded.evaluate(x[1000:], y[1000:], 9 * x, **QUIET)["coverage_90"] > 0.86
    heads[0].update(x[600:700], y[600:700], **QUIET)
    assert joined.guarantees is None


def test_members_must_agree():
    x, y = blobs(90)
    with pytest.raises(ValueError, match="classes"):
        natpn.ensemble([NatPNHead().fit(x, y + shift, **QUIET) for shift in (0, 1)])
    with pytest.raises(RuntimeError, match="not fitted"):
        natpn.ensemble([NatPNHead()])
