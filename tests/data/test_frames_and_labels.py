import re
import warnings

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


@pytest.mark.parametrize("kind", ["Int64", "Float64", "boolean", "int64[pyarrow]", "bool[pyarrow]"])
@pytest.mark.parametrize("backbone", [None, mlp(8)])
def test_a_missing_cell_of_a_nullable_column_acts_as_nan(kind, backbone):
    plain = FRAME.assign(a=(FRAME["a"] > 0).astype(float))
    nullable = plain.assign(a=(FRAME["a"] > 0).astype(kind))
    model = (NatPNHead() if backbone is None else natpn.attach(backbone)).fit(nullable, Y, **QUIET)
    plain.loc[7, "a"], nullable.loc[7, "a"] = float("nan"), pd.NA
    for given in (nullable, nullable.to_numpy()):
        assert model.predict(given).decision[7] == "unfamiliar"
        assert_same(model.predict(given[:7]), model.predict(plain[:7]), 1e-4)


@pytest.mark.parametrize("kind", ["Int64", "Float64", "boolean", "string", "int64[pyarrow]"])
def test_nullable_labels_are_read_as_plain_ones(kind):
    labels = pd.Series(Y.numpy() % 2).astype(kind)
    assert NatPNHead().fit(X, labels, **QUIET).classes == sorted(set(labels.tolist()))
    labels[3] = pd.NA
    with pytest.raises(ValueError, match="row 3 is missing"):
        NatPNHead().fit(X, labels, **QUIET)


def test_a_nullable_matrix_of_labels_is_a_matrix():
    labels = pd.DataFrame({name: X[:, i].numpy() > 0 for i, name in enumerate("pqr")})
    heads = [NatPNHead("multilabel").fit(X, x, **QUIET) for x in (labels, labels.astype("boolean"))]
    assert_same(*(head.predict(X) for head in heads))


def columns_named_by(call, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*arguments, **options, **QUIET)
    return [re.findall(r"'(\w+)'", str(x.message)) for x in caught if "not read" in str(x.message)]


def test_unused_columns_beside_features_are_named_once():
    frame, head = FRAME.assign(y=Y.numpy()), NatPNHead()
    assert columns_named_by(head.fit, frame, frame["y"]) == []
    assert columns_named_by(head.predict, frame.assign(note=1, day=2)) == [["note", "day"]]
    assert columns_named_by(head.predict, frame.assign(note=1)) == []


def test_unused_columns_beside_texts_are_named_once():
    frame = pd.DataFrame({"text": [f"ticket {i}" for i in range(40)], "y": [0, 1] * 20})
    frame = frame.assign(query="why", amount=1.5, user=range(40), text_pair="more")
    frame = frame.convert_dtypes()
    frame.loc[3, "text_pair"] = pd.NA
    model = natpn.attach("sentence-transformers/all-MiniLM-L6-v2")
    named = columns_named_by(model.fit, frame, frame["y"].tolist(), groups=frame["user"])
    assert named == [["query", "amount"]]
    assert columns_named_by(model.predict, frame) == []
