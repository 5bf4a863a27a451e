import numpy as np
import pandas as pd
import pytest
import torch
from samples import QUIET, blobs, mlp, sentences, task_data, text_model, tokenizer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import natpn_head as natpn
from natpn_head.sklearn import NatPNClassifier, NatPNRegressor

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("kind", [NatPNClassifier, NatPNRegressor])
@pytest.mark.slow
def test_scikit_learns_own_checks_pass(kind):
    results = check_estimator(kind(), on_fail=None)
    assert [(x["check_name"], x["exception"]) for x in results if x["status"] == "failed"] == []


def test_features_in_a_pipeline_and_a_search():
    x, y = (tensor.numpy() for tensor in blobs(90))
    pipeline = make_pipeline(StandardScaler(), NatPNClassifier())
    grid = {"natpnclassifier__config": [None, natpn.HeadConfig(latent_dim=2)]}
    assert GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(x, y).best_score_ > 0.9
    x, y = (tensor.numpy() for tensor in task_data("regression", 100))
    assert cross_val_score(NatPNRegressor(), x, y, cv=2).min() > 0.8


def test_raw_texts_through_a_backbone():
    texts, labels = sentences(60)
    classifier = NatPNClassifier(text_model(), processor=tokenizer())
    search = GridSearchCV(classifier, {"pooling": ["mean", "max"]}, cv=2, error_score="raise")
    best = search.fit(pd.DataFrame({"message": texts}), labels).best_estimator_
    assert best.score(texts, labels) > 0.9
    assert list(best.classes_[np.argmax(best.predict_proba(texts), 1)]) == list(best.predict(texts))
    with pytest.raises(ValueError, match="pooling= is for a backbone"):
        NatPNClassifier(pooling="max").fit(*blobs(30))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (["fee", "pin"], "a refund"),
        (np.array([5, 7], np.int8), -300),
        ([2.0, 4.0], 3),
        ([False, True], 2),
    ],
)
def test_classes_and_columns_follow_the_model(old, new):
    x, y = (tensor.numpy() for tensor in blobs(90))
    fitted = NatPNClassifier().fit(x[y < 2], np.array(old)[y[y < 2]])
    assert fitted.classes_.dtype == np.array(old).dtype
    fitted.model_.update(x[y == 2], [new] * 30, **QUIET)
    truth = [[*old, new][index] for index in y]
    assert fitted.classes_.tolist() == sorted([*old, new])
    assert fitted.score(x, truth) > 0.95
    assert (fitted.classes_[fitted.predict_proba(x).argmax(1)] == fitted.predict(x)).all()
    fitted.model_.remove_labels([old[0]])
    assert fitted.classes_.tolist() == sorted([old[1], new])
    assert fitted.predict_proba(x).shape == (90, 2)


def test_fit_leaves_its_parameters_as_they_were():
    backbone, words = text_model().train(), tokenizer()
    before = words.backend_tokenizer.to_str()
    NatPNClassifier(backbone, processor=words).fit(*sentences(30))
    assert backbone.training
    assert not any(module._forward_hooks for module in backbone.modules())
    assert words.backend_tokenizer.to_str() == before


def test_a_backbone_on_a_table_counts_its_features():
    (x, y), backbone = blobs(60), mlp(8)
    torch.nn.utils.weight_norm(backbone[0])
    estimator = NatPNClassifier(backbone)
    frame = pd.DataFrame(x.numpy(), columns=list("abcdefgh"))
    assert list(estimator.fit(frame, y).feature_names_in_) == list("abcdefgh")
    for table in (x.numpy(), x.tolist()):
        assert estimator.fit(table, y).n_features_in_ == 8
    estimator.set_params(backbone=text_model(), processor=tokenizer()).fit(*sentences(30))
    assert not hasattr(estimator, "n_features_in_")
