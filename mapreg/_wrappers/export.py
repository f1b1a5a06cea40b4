"""A fitted model as plain scikit-learn objects, which load without mapreg."""

import io
import pickle
from copy import copy, deepcopy
from typing import Any

import numpy as np
from scipy.special import expit
from sklearn import linear_model
from sklearn.base import is_classifier
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.feature_selection import SelectFromModel
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.validation import check_is_fitted

from mapreg._estimators.base import LinearModel
from mapreg._likelihoods import Gamma, Likelihood, Normal, Tweedie
from mapreg._typing import Array
from mapreg._wrappers.intervals import inner_model

PROBES = np.linspace(-20, 20, 41)  # scores at which a likelihood's mean tells its link


def to_sklearn(model: Any) -> Any:
    """Export a fitted model as scikit-learn objects that make the same predictions.

    They load without mapreg, and skl2onnx converts them. They are for prediction: they keep no
    posterior, and to fit them again would not use the priors.

    Parameters
    ----------
    model : estimator, Pipeline or fitted search
        A fitted regression or classifier of `mapreg`, or any nesting of these wrappers with one.
        A search gives its best model.

    Returns
    -------
    estimator or Pipeline
        Category columns make it a Pipeline that begins with their encoder. A level that training
        did not see is predicted as the model predicts it, or refused as the model refuses it.

    Raises
    ------
    ValueError
        If scikit-learn has no equivalent, as for a likelihood with a link of its own.

    Examples
    --------
    >>> from mapreg import MAPRegression, to_sklearn
    >>> to_sklearn(MAPRegression("poisson").fit([[0], [1], [2]], [1, 2, 5]))
    PoissonRegressor()
    """
    if isinstance(model, LinearModel):
        return _exported(model)
    if isinstance(model, Pipeline):
        steps = (step for step in model.steps if step[1] not in ("passthrough", None))
        return Pipeline([(name, to_sklearn(step)) for name, step in steps])
    if isinstance(model, TransformedTargetRegressor | SelectFromModel):
        return _with_exported_part(model)
    if (inner := inner_model(model)) is not None:
        return to_sklearn(inner)
    _Inspector(type(model).__name__).dump(model)
    return deepcopy(model)


def _with_exported_part(model: Any) -> Any:
    check_is_fitted(model)
    plain, name = copy(model), "estimator" if isinstance(model, SelectFromModel) else "regressor"
    part = to_sklearn(getattr(model, f"{name}_", getattr(model, name)))
    setattr(plain, f"{name}_", part)
    setattr(plain, name, part)
    if isinstance(model, SelectFromModel):  # whose default depends on the class of its part
        plain.threshold = model.threshold_
    _Inspector(type(model).__name__).dump(plain)
    return deepcopy(plain)


class _Inspector(pickle.Pickler):
    """Refuses an object whose pickle would need mapreg."""

    def __init__(self, name: str) -> None:
        super().__init__(io.BytesIO())
        self.name = name

    def persistent_id(self, value: Any) -> Any:
        kind = value if isinstance(value, type) else type(value)
        if kind.__module__.partition(".")[0] == "mapreg" or isinstance(value, Likelihood):
            reason = f", because it holds a {kind.__name__}" * (kind.__name__ != self.name)
            raise ValueError(
                f"This {self.name} has no equivalent in scikit-learn{reason}. to_sklearn takes a "
                "regression or a classifier, alone, in a Pipeline or in a search."
            )
        # A function is saved by its name, which a lambda lacks; neither holds a model.
        return "" if callable(value) and hasattr(value, "__code__") else None


def _exported(model: LinearModel) -> Any:
    check_is_fitted(model, "coef_")
    coef, intercept, columns = model._dense_coef().copy(), np.copy(model.intercept_), model._columns
    order, steps = [j for j in range(columns.count) if j not in columns.levels], []
    for column, levels in columns.levels.items():
        if len({isinstance(level, str) for level in levels}) > 1:
            raise ValueError(
                f"The column {columns.name(column)!r} has no equivalent in scikit-learn, whose "
                "encoder takes no mixture of text and other levels. Make them all text."
            )
        unseen = vars(model).get("_unseen_", {}).get(column)
        own = columns.coefficients([column])
        if unseen is not None:  # the encoder gives a new level no column, so it is the baseline
            np.atleast_2d(coef)[:, own] -= unseen[:, :1]
            intercept = intercept + unseen[:, 0].squeeze()
        # The encoder wants numbers sorted.
        places = np.argsort(levels) if _are_numbers(levels) else np.arange(len(levels))
        coef[..., own] = coef[..., own[places]]
        known = np.array(levels, dtype=None if _are_numbers(levels) else object)[places]
        policy = "error" if unseen is None else "ignore"
        coder = OneHotEncoder(categories=[known], handle_unknown=policy)
        steps.append((f"levels_{column}", coder, [column]))
    if not steps:
        plain = _predictor(model, coef, intercept[()])
        if columns.names is not None:
            plain.feature_names_in_ = columns.names.copy()
        return plain
    coef = coef[..., columns.coefficients([*order, *columns.levels])]
    encoder = _encoder(columns.names, columns.count, [("numbers", "passthrough", order), *steps])
    return Pipeline([("encoder", encoder), ("model", _predictor(model, coef, intercept[()]))])


def _are_numbers(levels: list[Any]) -> bool:
    return all(isinstance(level, int | float) for level in levels)


def _encoder(names: Array | None, count: int, steps: list[tuple[str, Any, list[int]]]) -> Any:
    """Fitted to one row, since it is told the levels."""
    first = {columns[0]: step.categories[0][:1] for _, step, columns in steps[1:]}
    row = [first.get(j, np.zeros(1)) for j in range(count)]
    if names is None:
        numeric = all(own.dtype != object for own in row)
        table = np.array([[own[0] for own in row]], dtype=float if numeric else object)
    else:
        import pandas as pd

        table = pd.DataFrame(dict(zip(names, row, strict=True)))
        steps = [(name, step, names[columns].tolist()) for name, step, columns in steps]
    encoder = ColumnTransformer([step for step in steps if step[2]])
    return encoder.set_output(transform="default").fit(table)  # a frame cannot be sparse


def _predictor(model: LinearModel, coef: Array, intercept: Any) -> Any:
    if not is_classifier(model):
        own = vars(model)
        plain = _regressor(own.get("likelihood_") or own.get("_likelihood_") or Normal())
    elif hasattr(model, "predict_proba"):
        plain = linear_model.LogisticRegression()
        plain.classes_ = model.classes_.copy()
    else:
        labels = np.eye(len(model.classes_)) if vars(model)["_multilabel_"] else model.classes_
        plain = linear_model.RidgeClassifier().fit(np.zeros((len(labels), 1)), labels)
    plain.n_features_in_ = coef.shape[-1]
    if isinstance(plain, MLPRegressor):
        plain.coefs_, plain.intercepts_ = [coef[:, None]], [np.array([intercept])]
    else:
        plain.coef_, plain.intercept_ = coef, intercept
    return plain


def _regressor(likelihood: Likelihood) -> Any:
    """One with this likelihood's link. Some learn their link by a fit, so they get a token one."""
    means = likelihood._call("mean", PROBES)
    if np.allclose(means, PROBES, 1e-13, 0):
        return linear_model.LinearRegression()
    if np.allclose(means, np.exp(PROBES), 1e-13, 0):
        plain = linear_model.PoissonRegressor()
        if isinstance(likelihood, Gamma):
            plain = linear_model.GammaRegressor()
        elif isinstance(likelihood, Tweedie):
            plain = linear_model.TweedieRegressor(power=likelihood.power, link="log")
        return plain.fit([[0.0], [0.0]], [1.0, 1.0])
    if np.allclose(means, expit(PROBES), 1e-13, 1e-15):
        # scikit-learn's only regressor with a logistic output is a network, here with no layers.
        plain = MLPRegressor(hidden_layer_sizes=())
        plain.n_layers_, plain.n_outputs_, plain.out_activation_ = 2, 1, "logistic"
        return plain
    raise ValueError(
        f"{type(likelihood).__name__} has no equivalent in scikit-learn, whose links are the "
        "identity, the log and the logit. Serve its mean of X @ coef_ + intercept_ yourself."
    )
