"""The quantile residuals of a fitted model, through whatever wraps it."""

from typing import Any

import numpy as np

from mapreg._estimators.prediction import targets_of
from mapreg._estimators.training import read_targets
from mapreg._inputs.blocks import with_predictions
from mapreg._inputs.parameters import checked_output
from mapreg._likelihoods import Normal
from mapreg._posterior.state import FLAWS, NO_WEIGHT_TYPE
from mapreg._reports.residuals import quantile_residuals
from mapreg._snapshot import snapshot
from mapreg._typing import Array
from mapreg._wrappers.intervals import through_transformers


def means_and_residuals(
    model: Any, X: Any, y: Any, sample_weight: Any, output: int | None, random_state: Any
) -> tuple[str, Array, Array]:
    """What is fitted, in words; and that and the residual of each row that has weight."""
    model, X = through_transformers(model, X)
    model = snapshot(model)
    y = targets_of(model, X, y)
    setup = model._setup()
    likelihood = model._fitted_likelihood()
    if likelihood.shift_invariant:
        raise ValueError(
            "These residuals need one linear predictor. Three classes or more have no quantiles, "
            "and so no such residuals, unless they are ordered."
        )
    if setup.weights_need_type:
        raise ValueError(NO_WEIGHT_TYPE)
    score, y, weights = with_predictions(model._scores, X, y, sample_weight)
    y = read_targets(setup, y, len(score), None)[1].reshape(len(score), -1)
    scores = score.reshape(len(y), -1, likelihood.n_scores)
    target = checked_output(output, y.shape[1])
    if y.shape != scores.shape[:2]:
        raise ValueError(f"y has {y.shape[1]} targets, but the model has {scores.shape[1]}.")
    if hasattr(model, "noise_scale_"):
        likelihood = Normal(np.ravel(model.noise_scale_)[target])
    if np.isnan(likelihood.parameter.variance or 0):
        raise ValueError(FLAWS["no_df"])
    if likelihood.support == "shares" and weights is None and (y % 1).any():
        raise ValueError("y holds shares. Give their numbers of trials as sample_weight.")
    weights = np.ones(len(y)) if weights is None else weights
    y, scores, weights = (rows[weights > 0] for rows in (y[:, target], scores[:, target], weights))
    precisions = weights if setup.likelihood.averages(y) else np.ones(len(y))
    uniform = np.random.default_rng(random_state).random(len(y))
    residuals = quantile_residuals(likelihood, y, scores.T, precisions, uniform)
    if (fitted := likelihood.expected_value(scores.T)).ndim > 1:
        return "linear predictor", scores[:, 0], residuals
    return (likelihood.quantity or "fitted mean").removeprefix("the "), fitted, residuals
