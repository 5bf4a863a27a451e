"""scikit-learn estimators, on features or, with `backbone=`, on raw inputs."""

import copy
import os
from numbers import Number
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from natpn_head.attaching import attach
from natpn_head.config import HeadConfig
from natpn_head.head import NatPNHead
from natpn_head.prediction import Prediction

__all__ = ["NatPNClassifier", "NatPNRegressor"]

_FLOATS = (np.float64, np.float32)


class _Estimator(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        backbone: nn.Module | str | os.PathLike[str] | None = None,
        *,
        config: HeadConfig | None = None,
        processor: Any = None,
        layer: str | None = None,
        pooling: str | None = None,
        prompt: str | None = None,
        max_length: int | None = None,
        long_texts: str = "truncate",
        batch_size: int = 32,
        backend: str = "torch",
    ) -> None:
        self.backend = backend
        self.backbone, self.config, self.batch_size = backbone, config, batch_size
        self.processor, self.layer, self.pooling = processor, layer, pooling
        self.prompt, self.max_length, self.long_texts = prompt, max_length, long_texts

    def predict_uncertainty(self, X: Any) -> Prediction:
        """Gives the whole `Prediction`, with its familiarity and decision.

        Args:
            X: Inputs, as in `fit`.

        >>> from natpn_head.sklearn import NatPNClassifier
        >>> fitted = NatPNClassifier().fit(features, labels)
        >>> fitted.predict_uncertainty([[3, 3, 3, 3], [30, -30, 30, -30]]).decision
        ['accept', 'unfamiliar']
        """
        check_is_fitted(self, "model_")
        if self.backbone is None:
            X = _dense(validate_data(self, X, reset=False, dtype=_FLOATS, accept_sparse=True))
        prediction: Prediction = self.model_.predict(
            _raw(X), batch_size=self.batch_size, progress=False
        )
        return prediction

    def _checked(self, X: Any, y: Any, **options: Any) -> tuple[Any, Any]:
        if self.backbone is not None:
            y = validate_data(self, y=y, **options)
            self.__dict__.pop("n_features_in_", None)
            if _has_columns(X):
                validate_data(self, X, skip_check_array=True)
            return _raw(X), y
        X, y = validate_data(
            self, X, y, dtype=_FLOATS, accept_sparse=True, ensure_min_samples=2, **options
        )
        return _dense(X), y

    def _fit(self, task: str, X: Any, y: Any, groups: Any) -> None:
        names = ("processor", "layer", "pooling", "prompt", "max_length", "long_texts", "backend")
        options = {name: getattr(self, name) for name in names}
        model: Any
        if self.backbone is not None:
            backbone, options = _copied(self.backbone, options)
            model = attach(backbone, task, config=self.config, **options)
        elif given := [name for name, x in options.items() if x not in (None, "truncate", "torch")]:
            raise ValueError(f"{given[0]}= is for a backbone; pass backbone=, or leave it out.")
        else:
            # In float32 a row's answer would depend, in its last digits, on its place in the batch.
            model = NatPNHead(task, self.config).double()
        self.model_ = model.fit(X, y, groups=groups, batch_size=self.batch_size, progress=False)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self.backbone is None
        tags.input_tags.string = self.backbone is not None
        return tags


class NatPNClassifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """A classifier that also tells unfamiliar inputs.

    Without `backbone` it takes a matrix of features. With one it takes texts, pictures or sounds,
    and `processor`, `layer`, `pooling`, `prompt`, `max_length`, `long_texts` and `backend` are
    those of `attach`. `config` is a `HeadConfig`.
    Once fitted, `model_` is the head, or the model on a copy of the backbone. `classes_` is sorted,
    and follows what `model_` learns or forgets later.

    >>> from natpn_head.sklearn import NatPNClassifier
    >>> from sklearn.datasets import load_iris
    >>> NatPNClassifier().fit(*load_iris(return_X_y=True)).predict([[5.0, 3.4, 1.5, 0.2]])
    array([0])
    """

    def __getattr__(self, name: str) -> Any:
        """Reads `classes_` from the model, whose own verbs may change them after `fit`."""
        if name != "classes_" or "model_" not in vars(self):
            return object.__getattribute__(self, name)
        return _like(np.sort(self.model_.classes), self._label_dtype)

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fits from scratch.

        Args:
            X: Features, or with a backbone, raw inputs.
            y: One class for each.
            groups: The same for rows that share a user or a document.

        >>> from natpn_head.sklearn import NatPNClassifier
        >>> NatPNClassifier().fit(features, labels).classes_.tolist()
        ['high', 'low']
        """
        X, y = self._checked(X, y)
        check_classification_targets(y)
        classes = np.unique(y)
        if len(classes) < 2:
            raise ValueError(f"y has only one class, {classes[0]}. Add rows of another.")
        self._fit("classification", X, y, groups)
        self._label_dtype = classes.dtype
        self.__dict__.pop("classes_", None)  # one that an earlier release pickled has its own
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Gives the posterior mean, with one column for each of `classes_`.

        Args:
            X: Inputs, as in `fit`.

        >>> from natpn_head.sklearn import NatPNClassifier
        >>> NatPNClassifier().fit(features, labels).predict_proba([[30, -30, 30, -30]]).round(1)
        array([[0.5, 0.5]])
        """
        probs: Any = self.predict_uncertainty(X).probs
        precise: np.ndarray = probs.double().numpy().take(np.argsort(self.model_.classes), 1)
        precise /= precise.sum(1, keepdims=True)
        return precise

    def predict(self, X: Any) -> np.ndarray:
        """Gives each input's likeliest class.

        Args:
            X: Inputs, as in `fit`.

        >>> from natpn_head.sklearn import NatPNClassifier
        >>> NatPNClassifier().fit(features, labels).predict([[3, 3, 3, 3]]).tolist()
        ['high']
        """
        values = self.predict_uncertainty(X).value
        return np.array(values, dtype=self.classes_.dtype)


class NatPNRegressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A regressor with intervals, for one or several targets. It is made like `NatPNClassifier`.

    >>> from natpn_head.sklearn import NatPNRegressor
    >>> from sklearn.datasets import make_regression
    >>> X, y = make_regression(200, 3, noise=5.0, random_state=0)
    >>> fitted = NatPNRegressor().fit(X, y)
    >>> fitted.score(X, y) > 0.9
    True
    >>> low, high = fitted.predict_uncertainty(X).interval(0.9)
    """

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fits from scratch.

        Args:
            X: Features, or with a backbone, raw inputs.
            y: One target, or one row of targets, for each.
            groups: The same for rows that share a user or a document.

        >>> from natpn_head.sklearn import NatPNRegressor
        >>> NatPNRegressor().fit(features, features.sum(1)).model_.family
        'normal'
        """
        X, y = self._checked(X, y, y_numeric=True, multi_output=True)
        self._fit("regression", X, y.astype(np.float64), groups)
        self._target_shape = y.shape[1:]
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Gives each input's predictive mean.

        Args:
            X: Inputs, as in `fit`.

        >>> from natpn_head.sklearn import NatPNRegressor
        >>> NatPNRegressor().fit(features, features.sum(1)).predict([[3, 3, 3, 3]]).round()
        array([12.])
        """
        means: Any = self.predict_uncertainty(X).value
        return np.reshape(means.double().numpy(), (-1, *self._target_shape))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _copied(backbone: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Copies what `attach` would change, since `fit` must leave its parameters as they are."""
    modules = backbone.modules() if isinstance(backbone, nn.Module) else ()
    tensors = [x for module in modules for x in vars(module).values() if isinstance(x, Tensor)]
    # PyTorch refuses to copy a computed tensor, such as the one that `weight_norm` keeps.
    computed = {id(x): x.detach().clone() for x in tensors if not x.is_leaf}
    return copy.deepcopy((backbone, options), computed)


def _like(classes: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """The classes in the dtype that `fit` was given, unless that would change one of them."""
    if classes.dtype.kind == "U" or dtype.kind in "OUS":
        return classes.astype(object) if classes.dtype.kind + dtype.kind == "UO" else classes
    return classes.astype(dtype) if np.array_equal(classes.astype(dtype), classes) else classes


def _has_columns(inputs: Any) -> bool:
    """Whether the inputs are a table: an array or a frame, or equally long lists of numbers."""
    if not isinstance(inputs, list):
        return len(getattr(inputs, "shape", ())) == 2
    are_numbers = all(isinstance(x, list) and x and isinstance(x[0], Number) for x in inputs)
    return are_numbers and len(set(map(len, inputs))) == 1


def _dense(features: Any) -> Any:
    return features.toarray() if hasattr(features, "toarray") else features


def _raw(inputs: Any) -> Any:
    """Unwraps a table with one column of texts, as a `ColumnTransformer` hands them on."""
    if len(getattr(inputs, "shape", ())) == 2 and inputs.shape[1] == 1:
        column = np.asarray(inputs)[:, 0]
        return column.tolist() if column.dtype.kind in "OU" else inputs
    return inputs
