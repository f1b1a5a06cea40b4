"""Check the arguments of `summary`, and read any training rows that it is given."""

from typing import Any

import numpy as np

from mapreg._estimators.setup import Setup
from mapreg._estimators.training import read_targets
from mapreg._inputs.arrays import finite_features
from mapreg._inputs.encoding import known_features
from mapreg._inputs.factors import cluster_codes
from mapreg._inputs.frames import require_collected, require_same_order
from mapreg._inputs.parameters import option
from mapreg._inputs.weights import row_weights
from mapreg._likelihoods import Family
from mapreg._matrix.base import require_finite
from mapreg._objective.data import Data
from mapreg._planner.costs import Form
from mapreg._reports.profile import MAX_COEFFICIENTS
from mapreg._reports.report import GivenRows


def check_method(method: str, has_rows: bool, groups: Any, n_coefficients: int) -> None:
    option(method, "method", ("auto", "profile", "sandwich"))
    if groups is not None and method != "sandwich":
        raise ValueError("groups is for clustered errors: give method='sandwich' too.")
    if method != "auto" and not has_rows:
        raise ValueError(
            f"method={method!r} reads the rows, which the model does not keep. Pass the "
            "training data, in memory (for Dask input, after .compute()): "
            f"summary(X, y, method={method!r})."
        )
    if method == "profile" and n_coefficients > MAX_COEFFICIENTS:
        raise ValueError(
            f"method='profile' is limited to {MAX_COEFFICIENTS} coefficients, and this "
            f"model has {n_coefficients:,}. Use method='auto'."
        )


def given_rows(
    setup: Setup,
    likelihood: Family,
    n_targets: int,
    method: str,
    X: Any,
    y: Any,
    sample_weight: Any,
    groups: Any,
) -> GivenRows:
    """The training rows again, under the `likelihood` as it was fitted."""
    require_same_order(groups, "groups", X, y)
    require_collected(X)
    X = known_features(X, setup.spec.owner, setup.columns, sample_weight)
    _, y, weights = read_targets(setup, y, X.shape[0], sample_weight)
    if (found := y.size // len(y)) != n_targets:
        raise ValueError(f"y has {found} targets, but the model has {n_targets}.")
    copies = None if setup.likelihood.averages(y) else row_weights(sample_weight, len(y))
    if copies is None or (copies % 1).any():  # fractions are sampling weights, not copies
        copies = np.ones(len(y))
    form: Form | None = None if method == "profile" and likelihood.quadratic else "rows"
    with finite_features(setup.columns, X):
        data = Data.of(
            likelihood,
            X,
            y,
            weights,
            setup.spec.intercept,
            flat=True,
            form=form,
        )
        if moments := data.column_moments():  # the means show any NaN
            require_finite(moments[0])
    return GivenRows(X, data, None if groups is None else cluster_codes(groups, len(y)), copies)
