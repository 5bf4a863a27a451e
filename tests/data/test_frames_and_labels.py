import pandas as pd
import pytest
import torch
from samples import QUIET, accuracy, assert_same, blobs, mlp

import natpn_head as natpn
from natpn_head import NatPNHead

X, Y = blobs(120)
FRAME = pd.DataFrame(X.numpy(), columns=list("abcdefgh"))


@pytest.mark.parametrize("backbone", [None, mlp(8)])
def test_a_frames_columns_are_matched_by_name(backbone, tmp_path):
    made = NatPNHead() if backbone is None else natpn.attach(backbone)
    made.fit(FRAME, Y, **QUIET).save_pretrained(tmp_path)
    model = natpn.load(tmp_path, backbone).update(FRAME.iloc[:9, ::-1], Y[:9], **QUIET)
    assert_same(model.predict(FRAME.iloc[:, ::-1].assign(note=1)), model.predict(X), 1e-5)
    with pytest.raises(ValueError, match="columns 'c'"):
        model.predict(FRAME.rename(columns={"c": "z"}))
    with pytest.warns(UserWarning, match="taken in order"):
        assert_same(model.predict(pd.DataFrame(X.numpy())), model.predict(X), 1e-5)


@pytest.mark.parametrize(("name", "is_given"), [("Label", False), ("label", True), ("y", True)])
def test_a_frames_labels_are_never_a_feature(name, is_given):
    frame = FRAME.assign(**{name: Y.numpy()})
    head = NatPNHead().fit(frame, frame[name] if is_given else None, **QUIET)
    assert_same(head.predict(frame), NatPNHead().fit(X, Y, **QUIET).predict(X))


@pytest.mark.parametrize("pair", [lambda x, y: (x, y), lambda x, y: {"x": x, "label": y}])
def test_a_first_label_of_none_hides_no_other(pair):
    head = NatPNHead().fit(X, Y, **QUIET)
    with pytest.raises(ValueError, match="row 0 is missing"):
        head.calibrate(list(map(pair, X + 0.1, [None, *Y[1:].tolist()])), **QUIET)
    assert head.calibrate([pair(x, None) for x in X + 0.1], **QUIET).guarantees


def test_255_is_a_class_only_in_masks_with_more_classes_than_that():
    places = torch.arange(6 * 12 * 12).reshape(6, 12, 12)
    x = torch.randn(6, 12, 12, 2)
    assert NatPNHead().fit(x, places % 260, **QUIET).classes == list(range(260))
    masks = torch.where(places % 5 == 0, 255, (x[..., 0] > 0).long())
    head = NatPNHead().fit(x, masks, **QUIET)
    assert head.classes == [0, 1]
    assert accuracy(head.predict(9 * torch.ones(1, 1, 1, 2)), [[[1]]]) == 1
