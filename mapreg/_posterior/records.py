"""What a model keeps of a fit, from which its posterior is worked out later."""

from typing import Any, TypeAlias

import numpy as np

from mapreg._fit.goodness import goodness_of_fit
from mapreg._fit.result import Fit
from mapreg._linalg.schur import LevelsGram
from mapreg._objective.log_likelihood import Origin
from mapreg._solvers import Status

Record: TypeAlias = dict[str, Any]

NO_MODE = (
    "There is no posterior: the classes or values of y are separated, and under a flat prior some "
    "coefficients grow without end. Give them a prior, such as prior='gaussian' with "
    "prior_scale=2.5, or ask for one-sided intervals with summary(X, y, method='profile')."
)
NO_NOISE = (
    "There are no intervals, because the fit leaves no degrees of freedom from which to estimate "
    "the noise. Give MAPLinearRegression a noise_scale or the likelihood its scale or dispersion, "
    "or use more rows, fewer columns or a stronger prior. Under weight_type='frequency' the "
    "weights count as copies of rows, so do not scale them to sum to 1."
)
NO_WEIGHT_TYPE = (
    "There are no errors or intervals until weight_type says what the sample weights mean. They "
    "are whole numbers, so they could be either kind, and the estimated noise, dispersion or shape "
    "depends on which. Fit again with weight_type='frequency' if a row stands for that many "
    "identical rows, or with weight_type='precision' if its y is the mean of that many, as an "
    "average claim is."
)
NO_SCALE = "There is no posterior: the likelihood's scale or dispersion collapsed. Give it one."
NO_DISPERSION = (
    "There are no intervals: Pearson's statistic overflows, because a row's mean is all but zero "
    "though its y is not. Look in X and y for a wild entry, such as a code for missing values."
)
FLAWS = {Status.UNBOUNDED: NO_MODE, Status.COLLAPSED: NO_SCALE}


def record_of(fit: Fit, labels: bool) -> Record:
    """What the posterior needs of a fit, as plain data. Arrays are referred to, not copied.

    y is `labels` if the model is a classifier.
    """
    mode, (dispersion, df, known) = fit.mode, fit.dispersion
    (log_likelihood, penalty), point, hessian = mode.objective, mode.point, mode.information
    origin, theta, pearson = (
        log_likelihood.origin,
        point.theta,
        df < np.inf and not log_likelihood.quadratic,
    )
    # At a smooth mode it is the prior's gradient reversed, which saves a pass over the rows.
    gradient, root, levels = None if penalty.smooth else point.gradient, None, None
    if isinstance(gram := hessian.by_levels, LevelsGram):  # which is sparse until it is centred
        move = Origin(origin.intercept, gram.shift[origin.intercept :])
        origin, theta = origin._replace(shift=origin.shift - move.shift), move.to_raw(theta)[0]
        gradient = None if gradient is None else move.raw_gradient(gradient)[0]
        levels = [
            gram.raw.data,
            gram.raw.indices,
            gram.raw.indptr,
            gram.levels.start,
            gram.levels.stop,
        ]
    else:
        root = mode.root
    columns = mode.regression.data.column_moments()
    flaw = NO_NOISE if not known else NO_DISPERSION if dispersion == np.inf else ""
    return {
        "origin": list(origin),
        "raw": mode.raw,
        "theta": theta,
        "gradient": gradient,
        "root": root,
        "matrix": hessian.matrix if root is None and levels is None else None,
        "levels": levels,
        "totals": fit.beliefs.totals,
        "priors": [[belief.prior, belief.columns, belief.kept] for belief in fit.beliefs.items],
        "spread": fit.beliefs.spread,
        "flaw": FLAWS.get(fit.status, flaw),
        "variance": dispersion,
        "freedom": df,
        "squares": -2 * point.value,
        "pearson": mode.estimating_sums[0] if pearson else -2 * point.value,
        "estimate": fit.likelihood._estimate,
        "weight": mode.regression.data.count if df < np.inf else np.inf,
        "learned": fit.chosen.learned and list(fit.chosen.learned),
        "columns": columns and list(columns),
        "converged": fit.status is Status.CONVERGED,
        "goodness": goodness_of_fit(fit, labels),
    }
