import numpy as np
import pandas as pd
import pytest
from samples import blobs, sentences, task_data, text_model, tokenizer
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
