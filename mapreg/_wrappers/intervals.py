"""Intervals for predictions, through whatever wraps the model."""

from typing import Any, Literal

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from mapreg._estimators.base import MAPEstimator
from mapreg._estimators.prediction import lazy_on_dask
from mapreg._inputs.parameters import checked_level, option
from mapreg._posterior.prediction import interval
from mapreg._typing import Array


def predict_interval(
    model: Any, X: Any, level: float = 0.95, *, kind: Literal["prediction", "mean"] = "prediction"
) -> tuple[Array, Array]:
    """Bound a new target at each row or, for classes and shares, the probability.

    Parameters
    ----------
    model : estimator, Pipeline or fitted search
        A fitted model from `mapreg`, or any nesting of these wrappers that ends in one.
    X : array, data frame or sparse matrix of shape (n_samples, n_features)
        Rows as `model.predict` takes them.
    level : float, default=0.95
        The probability that an interval holds its value.
    kind : {"prediction", "mean"}, default="prediction"
        "mean" bounds the mean of y and leaves out the noise, as the band around a curve does. For
        a new level it bounds that level's own mean.

    Returns
    -------
    lower, upper : ndarray
        For a regression they have the shape of `predict`'s result, and by default include the
        noise. For two classes they have the shape (n_samples,) and bound the probability of
        `classes_[1]`. For more they have the shape of `predict_proba`'s result. A survival model
        bounds a new time, unless it is Cox's, and for "mean" the risk.

    Examples
    --------
    >>> from mapreg import MLELinearRegression, predict_interval
    >>> model = MLELinearRegression().fit([[0], [1], [2], [3]], [0, 1, 1, 2])
    >>> [end.round(2) for end in predict_interval(model, [[1.5]], level=0.9)]
    [array([-0.03]), array([2.03])]
    """
    level = checked_level(level)
    option(kind, "kind", ("prediction", "mean"))
    return _interval(*through_transformers(model, X), level, kind == "mean")


@lazy_on_dask
def _interval(model: MAPEstimator, X: Any, level: float, of_mean: bool) -> tuple[Array, Array]:
    ends = np.concatenate(
        model._by_target(interval, X, model._fitted_likelihood(), level, of_mean), axis=2
    )
    has_columns = ends.shape[2] > 1 or (model.coef_.ndim == 2 and not is_classifier(model))
    lower, upper = ends if has_columns else ends[:, :, 0]
    return lower, upper


def through_transformers(model: Any, X: Any) -> tuple[MAPEstimator, Any]:
    """The model inside any wrappers, and X as it reaches that model."""
    transformers, final = unwrapped(model)
    for transformer in transformers:
        X = transformer.transform(X)
    return final, X


def unwrapped(model: Any) -> tuple[list[Any], MAPEstimator]:
    """The transformers that rows pass through, and the model that they reach."""
    # Imported here because `import mapreg` has no other use for it.
    from sklearn.pipeline import Pipeline

    transformers = []
    while not isinstance(model, MAPEstimator):
        if isinstance(model, Pipeline):
            *first, model = (step for _, step in model.steps)
            transformers += [step for step in first if hasattr(step, "transform")]
        elif (inner := inner_model(model)) is not None:
            model = inner
        else:
            raise ValueError(
                f"{type(model).__name__} has no posterior. Use MAPLinearRegression, "
                "MAPLogisticRegression, MAPRegression or another estimator of mapreg itself, "
                "alone, as the last step of a Pipeline, or inside a search."
            )
    check_is_fitted(model, "coef_")
    return transformers, model


def inner_model(model: Any) -> Any:
    """The fitted model that a search or a FrozenEstimator predicts with; None for anything else."""
    from sklearn.frozen import FrozenEstimator

    if isinstance(model, FrozenEstimator):
        return model.estimator
    if not (hasattr(model, "refit") and hasattr(model, "estimator")):
        return None
    check_is_fitted(model)
    if not model.refit:
        raise ValueError("This search kept no model. Fit it again with refit=True.")
    return getattr(model, "best_estimator_", None)  # a tuned threshold has `refit` too
