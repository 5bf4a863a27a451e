"""Where a source has names for its labels, they are matched by name at every verb."""

import datasets
import pandas as pd
import pytest
from samples import QUIET, pictures, sentences, slow, task_data, text_model, tokenizer, vision_model
from torchvision.datasets import ImageFolder

import natpn_head as natpn

pytestmark = pytest.mark.filterwarnings("ignore:Only", "ignore:.*also in fit")
TEXTS, LABELS = sentences()
ORDER, OTHER = ["food", "sport", "money"], ["money", "food", "sport"]


def data_set(order, texts=TEXTS, labels=LABELS):
    numbers = [order.index(label) if label else -1 for label in labels]
    rows = datasets.Dataset.from_dict({"text": texts, "label": numbers})
    return rows.cast_column("label", datasets.ClassLabel(names=order))


def attach(backbone=None, **options):
    return natpn.attach(backbone or text_model(), processor=tokenizer(), **options)


@pytest.mark.parametrize("first", ["numbers", *slow("strings")])
def test_another_order_of_names_changes_nothing(first, tmp_path):
    given = (data_set(ORDER),) if first == "numbers" else (TEXTS, LABELS)
    attach().fit(*given, **QUIET).save_pretrained(tmp_path)
    model, other = natpn.load(tmp_path), data_set(OTHER)
    assert model.classes == ([0, 1, 2] if first == "numbers" else sorted(ORDER))
    truth = model.evaluate(*given)["log_loss"]
    for inputs in (
        (other,),
        (other.to_iterable_dataset(),),
        (TEXTS, other["label"]),
        (TEXTS, LABELS),
    ):
        assert model.evaluate(*inputs)["log_loss"] == pytest.approx(truth)
    new = data_set(["space", "food"], *sentences(40, ("space", "food"), seed=1))
    with pytest.raises(ValueError, match="'space' in row 0"):
        model.calibrate(new)
    model.update(new, **QUIET)
    assert len(model.classes) == 4
    assert min(model.evaluate(rows)["accuracy"] for rows in (new, other)) > 0.9
    assert len(model.remove_labels(["space"]).classes) == 3


def test_a_kept_classifiers_outputs_are_matched_by_name():
    names = {"id2label": {number: name.upper() for number, name in enumerate(ORDER)}}
    backbone = text_model("Bert", "ForSequenceClassification", **names)
    same, other = (
        attach(backbone, keep_classifier=True).fit(data_set(x), **QUIET) for x in (ORDER, OTHER)
    )
    assert (same.classes, other.classes) == ([0, 1, 2], ORDER)
    losses = [m.evaluate(data_set(x))["log_loss"] for m in (same, other) for x in (ORDER, OTHER)]
    assert losses == pytest.approx(losses[:1] * 4)
    with pytest.warns(UserWarning, match="matched in order"):
        same.evaluate(data_set(["a", "b", "c"], labels=["a"] * 90))


def test_minus_one_is_no_label():
    with pytest.raises(ValueError, match="row 1 is missing"):
        attach().fit(data_set(ORDER, labels=["food", None, *LABELS[2:]]))
    attach().fit(data_set(ORDER), **QUIET).calibrate(data_set(ORDER, labels=[None] * 90), **QUIET)


def test_a_folder_that_lacks_a_class(tmp_path):
    for index, (image, label) in enumerate(zip(*pictures(), strict=True)):
        for split in ("train", "test")[: 1 if label == "blue" else 2]:
            (tmp_path / split / label).mkdir(parents=True, exist_ok=True)
            image.save(tmp_path / split / label / f"{index}.png")
    model = natpn.attach(vision_model()).fit(ImageFolder(tmp_path / "train"), **QUIET)
    assert model.evaluate(ImageFolder(tmp_path / "test"))["accuracy"] > 0.9


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_columns_of_labels_in_another_order(task):
    x, flags = task_data("multilabel", 150)
    frame = pd.DataFrame((flags if task == "multilabel" else x[:, :3]).numpy(), columns=[*"abc"])
    head = natpn.NatPNHead(task).fit(x, frame, **QUIET)
    assert head.evaluate(x, frame[[*"cab"]])["log_loss"] == head.evaluate(x, frame)["log_loss"]
    with pytest.raises(ValueError, match="lack the columns 'c'"):
        head.calibrate(x, frame[[*"ab"]])


def test_members_must_number_their_classes_alike():
    members = [attach().fit(data_set(order), **QUIET) for order in (ORDER, OTHER)]
    with pytest.raises(ValueError, match="number their classes"):
        natpn.ensemble(members)


def test_a_column_of_texts_that_is_not_read_is_named():
    with pytest.warns(UserWarning, match="'question' is not read"):
        attach().embed(datasets.Dataset.from_dict({"question": TEXTS, "sentence": TEXTS[::-1]}))
