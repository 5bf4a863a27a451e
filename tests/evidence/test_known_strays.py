import pytest
import torch
from samples import QUIET, assert_same, blobs, mlp, share
from sklearn.metrics import roc_auc_score

import natpn_head as natpn
from natpn_head import HeadConfig, NatPNHead


def near_strays(rows, width, seed):
    """Class 0, a little to one side."""
    x, _ = blobs(rows, width, classes=1, seed=seed)
    return x + 4 * torch.eye(width)[-1]


def separation(head, familiar, strangers):
    scores = torch.cat([head.predict(rows).log_evidence for rows in (familiar, strangers)])
    return roc_auc_score([1] * len(familiar) + [0] * len(strangers), scores)


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("width", [40, 160])
def test_they_sharpen_the_evidence_and_never_become_a_class(task, width, tmp_path):
    (x, y), (fresh, kinds) = blobs(450, width), blobs(800, width, classes=4, seed=1)
    plain, known = NatPNHead(task).fit(x, y, **QUIET), near_strays(30, width, 2)
    NatPNHead(task).fit(x, y, unfamiliar=known, **QUIET).save_pretrained(tmp_path)
    head, familiar, theirs = natpn.load(tmp_path), fresh[kinds < 3], near_strays(300, width, 3)
    assert head.classes == plain.classes
    assert separation(head, familiar, theirs) > separation(plain, familiar, theirs) + 0.06
    others = fresh[kinds == 3]
    assert separation(head, familiar, others) > separation(plain, familiar, others) - 0.03
    assert share(head.predict(familiar), "unfamiliar") < 0.09
    assert_same(plain.update([], [], unfamiliar=known, **QUIET).predict(fresh), head.predict(fresh))


def test_they_outlive_other_verbs_until_they_are_given_a_label():
    (x, y), known, theirs = blobs(450, 40), near_strays(30, 40, 2), near_strays(300, 40, 3)
    head = NatPNHead().fit(x[:300], y[:300], unfamiliar=known, **QUIET)
    head.update(x[300:], y[300:], **QUIET).remove_labels(2).refresh(x[y < 2], y[y < 2], **QUIET)
    assert share(head.predict(theirs), "unfamiliar") > 0.7
    assert share(head.update(known, [7] * 30, **QUIET).predict(theirs), "unfamiliar") < 0.2


@pytest.mark.slow
def test_a_model_takes_them_as_raw_inputs_and_exports_them(tmp_path):
    (x, y), known = blobs(300), near_strays(30, 8, 2)
    known[0, 0] = torch.nan
    model = natpn.attach(mlp(8)).fit(x, y, unfamiliar=known, **QUIET)
    assert share(model.predict(known), "accept") < share(
        natpn.attach(model.backbone).fit(x, y, **QUIET).predict(known), "accept"
    )
    model.export_onnx(tmp_path / "model.onnx", example=known[1:])


def test_heads_that_cannot_use_them_say_so():
    x, y = blobs(120)
    with pytest.raises(ValueError, match="default config"):
        NatPNHead(config=HeadConfig.paper()).fit(x, y, unfamiliar=x + 9)
    with pytest.raises(ValueError, match="wide"):
        NatPNHead().fit(x, y, unfamiliar=x[:, :5])
    with pytest.raises(ValueError, match="also in unfamiliar"):
        NatPNHead().fit(x, y, unfamiliar=x)
