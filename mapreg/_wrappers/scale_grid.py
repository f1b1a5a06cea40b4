"""A grid for `prior_scale`, in the units of the data at hand."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.pipeline import Pipeline

from mapreg._estimators.prediction import targets_of
from mapreg._estimators.selection import posed, require_tuned
from mapreg._estimators.streaming import StreamingEstimator
from mapreg._estimators.training import read_rows
from mapreg._inputs.parameters import whole_number
from mapreg._solvers import Settings
from mapreg._tuning.scale_range import scale_range
from mapreg._typing import Array


def prior_scale_grid(
    model: Any,
    X: Any,
    y: ArrayLike | None = None,
    n: int = 20,
    *,
    sample_weight: ArrayLike | None = None,
) -> Array:
    """Find a grid for `prior_scale` that runs from a strong prior to one that is all but flat.

    A scale is in the units of y per unit of a column, so no fixed grid suits all data. The strong
    end still explains a third or more of what the columns can. Finding the ends takes some twenty
    fits.

    Parameters
    ----------
    model : estimator or Pipeline
        A `MAPLinearRegression`, `MAPLogisticRegression` or `MAPRegression`, or a Pipeline that
        ends in one. It need not be fitted, and is not changed.
    X, y
        As for the model's `fit`, in memory.
    n : int, default=20
        The number of scales.
    sample_weight : array of shape (n_samples,), optional
        The weights that the last step will be fitted with.

    Returns
    -------
    ndarray of shape (n,)
        Rising scales, evenly spaced in their logarithm.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.model_selection import GridSearchCV
    >>> from mapreg import MAPLinearRegression, prior_scale_grid
    >>> X, y = load_diabetes(return_X_y=True)
    >>> grid = prior_scale_grid(MAPLinearRegression(), X, y)
    >>> search = GridSearchCV(MAPLinearRegression(), {"prior_scale": grid}).fit(X, y)
    """
    n = whole_number(n, "n")
    model = clone(model)
    while isinstance(model, Pipeline):
        if len(model) > 1:
            X = model[:-1].fit_transform(X, y)
        model = model[-1]
    if not (isinstance(model, StreamingEstimator) and "prior_scale" in model.get_params()):
        raise ValueError(
            f"{type(model).__name__} has no prior_scale. Use MAPLinearRegression, "
            "MAPLogisticRegression or MAPRegression, alone or as the last step of a Pipeline."
        )
    model._settings()  # which checks the parameters
    spec = replace(model._spec(Settings()), has_no_strength=False)
    setup, X, targets, weights = read_rows(spec, X, targets_of(model, X, y), sample_weight)
    stated = setup.stated()
    stated.require_effect(setup.likelihood.shift_invariant)
    require_tuned(stated, "prior_scale")
    with posed(setup, stated, X, targets, weights, by_alpha=False) as problem:
        return np.geomspace(*scale_range(problem), n)
