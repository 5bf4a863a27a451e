"""Particular sequences of verbs, each with its right result."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from samples import QUIET, accuracy, assert_same, blobs, mlp, same_weights, share, weights_of

import natpn_head as natpn
from natpn_head import HeadConfig, NatPNHead
from natpn_head.fitting.gathering import sample

X, Y = blobs(300, gap=12)
FRESH, _ = blobs(300, gap=12, seed=1)


def step(model, labels=(Y + 1) % 3, rate=0.01):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], rate)
    model(X, labels=labels).loss.backward()
    optimizer.step()


def test_a_state_is_frozen():
    head = NatPNHead().fit(X, Y, **QUIET)
    state, p = head._head, head.predict(FRESH)
    with pytest.raises(AttributeError, match="frozen"):
        state.calibration = None
    head.calibrate(FRESH, false_alarm=0.5, **QUIET)
    assert not state.calibration.guaranteed
    assert share(p, "unfamiliar") < 0.1


def test_a_refresh_on_one_class_does_not_make_update_forget_the_others():
    head = NatPNHead().fit(X, Y, **QUIET)
    with pytest.warns(UserWarning, match=r"lack the classes 1, 2"):
        head.refresh(FRESH[Y == 0], **QUIET)
    x, y = blobs(400, classes=4, gap=12, seed=2)
    p = head.update(x[y == 3], y[y == 3], **QUIET).predict(FRESH)
    assert accuracy(p, Y) > 0.99
    assert share(p, "unfamiliar") < 0.1


def test_update_is_refused_where_no_labelled_latent_is_left():
    model = natpn.attach(mlp(8)).fit(X, Y, **QUIET).unfreeze()
    step(model)
    model.refresh(FRESH, **QUIET)
    with pytest.raises(RuntimeError, match="labelled rows"):
        model.update(X[:5], Y[:5], **QUIET)
    assert accuracy(model.refresh(FRESH, Y, **QUIET).update(X, Y, **QUIET).predict(X), Y) > 0.95


def test_a_row_given_again_takes_its_new_label():
    wrong = Y.masked_fill(torch.arange(300) < 100, 1)
    mended = NatPNHead().fit(X, wrong, **QUIET).update(X[:100], Y[:100], **QUIET)
    clean = NatPNHead().fit(X.roll(-100, 0), Y.roll(-100), **QUIET)
    assert_same(mended.predict(FRESH), clean.predict(FRESH))
    with pytest.warns(UserWarning, match="No row has the label 2"):
        assert mended.update(X[Y == 2], [0] * 100, **QUIET).classes == [0, 1]


@pytest.mark.parametrize("verb", ["update", "refresh"])
def test_the_calibrated_rates_outlive_their_guarantee(verb):
    (x, y), (fresh, _) = blobs(900, gap=2), blobs(900, gap=2, seed=1)
    head = NatPNHead().fit(x[:600], y[:600], **QUIET)
    before = head.calibrate(fresh, y, false_alarm=0.2, max_error=0.1, **QUIET).predict(fresh)
    after = getattr(head, verb)(x[300:], y[300:], **QUIET).predict(fresh)
    assert head.guarantees is None
    assert share(before, "ambiguous") > 0.1
    for decision in ("ambiguous", "unfamiliar"):
        assert share(after, decision) == pytest.approx(share(before, decision), abs=0.08)


@pytest.mark.parametrize("edited", [(slice(1, None),), (3, 2)])
def test_a_partly_edited_backbone_is_noticed(edited, tmp_path):
    model = natpn.attach(mlp(8)).fit(X, Y, **QUIET).calibrate(FRESH, **QUIET)
    model.predict(X[:2])
    model.backbone[0].weight.data[edited] = 0
    with pytest.raises(RuntimeError, match="other weights"):
        model.predict(X[:2] if len(edited) == 1 else X.repeat(2, 1))
    assert model.guarantees is None
    with pytest.raises(RuntimeError, match="other weights"):
        model.save_pretrained(tmp_path)


def test_training_a_member_voids_the_ensembles_guarantees():
    heads = [NatPNHead(config=HeadConfig(seed=seed)).fit(X, Y, **QUIET) for seed in (0, 1)]
    joined = natpn.ensemble(heads).calibrate(FRESH, **QUIET)
    heads[1].calibrate(FRESH, **QUIET)
    assert joined.guarantees is not None
    step(heads[0])
    assert joined.guarantees is None
    heads[0].refresh(X, Y, **QUIET)
    assert joined.guarantees is None


def test_all_of_the_backbone_trains_after_an_unfreeze_of_a_part():
    model = natpn.attach(mlp(8), config=HeadConfig(epochs=2)).fit(X, Y, **QUIET).unfreeze(2)
    before, flags = (
        weights_of(model.backbone[0]),
        [p.requires_grad for p in model.backbone.parameters()],
    )
    model.fit(X, Y.roll(25), train_backbone=True, **QUIET)
    assert not same_weights(model.backbone[0], before)
    assert flags == [p.requires_grad for p in model.backbone.parameters()]


def test_a_frozen_fit_never_holds_out_what_the_backbone_was_trained_on(tmp_path):
    model = natpn.attach(mlp(8), config=HeadConfig(epochs=2))
    model.fit(X, Y, train_backbone=True, **QUIET).save_pretrained(tmp_path)
    for again in (model, natpn.load(tmp_path, model.backbone)):
        # Familiarity is at least 1/(m + 1), for m held-out rows: here the tenth that was spared.
        assert again.fit(X, Y, **QUIET).predict(1e4 * X[:1]).familiarity == pytest.approx(1 / 31)


def test_the_shift_signal_is_scaled_on_the_same_rows_as_the_evidence(monkeypatch):
    monkeypatch.setattr(sample, "FIT_CAPACITY", (600, 2**30))
    y = (torch.arange(6000) % 12 == 0).long()
    x = torch.randn(6000, 8) * (1 + 2 * y[:, None])
    p = natpn.attach(mlp(8)).fit(x[:4000], y[:4000], batch_size=500, **QUIET).predict(x[4000:])
    # Not 0.02: the head has more evidence than the folds' fits that set its threshold, which
    # leaves 1.6% to 4.4% over seeds.
    assert 0.01 < share(p, "unfamiliar", "shifted") < 0.1


@pytest.mark.parametrize("config", [None, HeadConfig.paper(flow="maf", flow_layers=1, epochs=2)])
def test_seeded_fits_agree_in_threads(config):
    def evidence(_):
        return NatPNHead(config=config).fit(X, Y, **QUIET).predict(X).log_evidence

    with ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(list(pool.map(evidence, range(3))), [evidence(0)] * 3)


def test_a_models_head_takes_its_latents():
    model = natpn.attach(mlp(8)).fit(X, Y, **QUIET)
    head, latents = model.head, model.embed(FRESH, **QUIET)
    assert head.predict(latents).value == model.predict(FRESH).value
    assert share(head.predict(latents), "accept") > 0.88
    assert not head.drift(latents, level=0.01, **QUIET)
    assert head.update(latents + 50, Y * 0 + 7, **QUIET).classes == [*model.classes, 7]


def test_copies_of_calibration_rows_prove_nothing_more():
    head = NatPNHead().fit(X, Y, **QUIET)
    with pytest.raises(ValueError, match="at least 114"):
        head.calibrate(FRESH[:40].repeat(25, 1), Y[:40].repeat(25), max_error=0.02, **QUIET)
    with pytest.raises(ValueError, match="99 distinct rows"):
        head.calibrate(FRESH[:40].repeat(25, 1), false_alarm=0.01, **QUIET)
    assert head.guarantees is None


@pytest.mark.parametrize("labels", [Y[Y < 2], None])
def test_calibration_rows_that_lack_a_class_say_so(labels):
    with pytest.warns(UserWarning, match="lack the classes 2"):
        NatPNHead().fit(X, Y, **QUIET).calibrate(FRESH[Y < 2], labels, **QUIET)
