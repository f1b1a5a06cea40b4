"""Whether a prior's scale is so small that it smothers what the data says.

The fit's deviance explained is set against what a flat prior would explain beyond chance. That is
bounded from below by one step from the mode, so a fit is never blamed wrongly, and no refit is
needed. Chance is judged by the F test of all the columns, or of the best one (Bonferroni).
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc

from mapreg._fit.evidence_surface import centred_diagonal
from mapreg._fit.mode import Mode
from mapreg._fit.result import Fit
from mapreg._linalg.conjugate_gradients import conjugate_gradients
from mapreg._linalg.factors import reciprocal
from mapreg._linalg.hessian import Hessian
from mapreg._priors.beliefs import Beliefs
from mapreg._solvers import Status
from mapreg._typing import Array

SMOTHERED = 0.1  # the share of the deviance that could be explained, under which a fit warns
CHANCE = 1e-4  # the p-value under which a signal counts as clear
PRODUCTS = 10  # the most products with the Hessian that the step may take
SETTLED = 1e-4  # the squared residual, over the first, at which the step stops sooner
# The sum of the columns' gains one at a time, over the dispersion or the deviance explained, under
# which they could make a clear signal together only if they were all but collinear.
WORTH_A_STEP = 0.01


class Signal(NamedTuple):
    """The deviance that a fit explains, and what a flat prior would."""

    explained: float
    attainable: float  # a lower bound on what a flat prior explains beyond chance
    p_value: float  # the chance that pure noise would seem to explain as much
    theta: Array  # where it is attained


def suitable_scale(fit: Fit, stated: Beliefs) -> float | None:
    """A `prior_scale` that lets a clear signal through, if the fit's own smothers one."""
    mode = fit.mode
    scale = fit.strength.prior_scale
    if not (isinstance(scale, float) and scale < np.inf and fit.status is Status.CONVERGED):
        return None
    if mode.regression.earlier is not None or not _may_be_smothered(fit, stated):
        return None
    found = signal(fit, stated)
    if found.p_value > CHANCE or found.explained >= SMOTHERED * found.attainable:
        return None
    away = mode.objective.log_likelihood.origin.runs(mode.objective.penalty.away(found.theta))
    away = abs(away[:, mode.objective.log_likelihood.origin.intercept :]).max(axis=0)
    sizes = [
        (away[applied.columns] / fit.beliefs.scales(applied)).max(initial=0)
        for belief, applied in zip(stated.items, fit.beliefs.items, strict=True)
        if belief.tuned
    ]
    return float(scale * max(*sizes, 10))


def _may_be_smothered(fit: Fit, stated: Beliefs) -> bool:
    """Rule out nearly every fit, from what it has already worked out."""
    mode = fit.mode
    gains = _pulls(mode, stated) ** 2 @ reciprocal(_hessian(mode).rough_diagonal)
    if not gains > WORTH_A_STEP * fit.dispersion.value:
        return False
    null = fit.null_misfit
    explained = null - mode.misfit
    if mode.objective.log_likelihood.likelihood._nonpositive and explained >= SMOTHERED * null:
        return False
    return bool(gains > WORTH_A_STEP * explained)


def signal(fit: Fit, stated: Beliefs) -> Signal:
    """The better of what all the tuned coefficients attain together, and the best of them alone."""
    mode = fit.mode
    count = fit.mode.regression.data.count
    log_likelihood, penalty = mode.objective
    explained = fit.null_misfit - mode.misfit
    free = _tuned(mode, stated) | penalty.loose
    pulls = _pulls(mode, stated)
    hessian = _hessian(mode)
    inverse = free * reciprocal(centred_diagonal(log_likelihood, hessian))
    best = np.arange(len(pulls)) == (pulls**2 * inverse).argmax()
    n_scores = log_likelihood.shape[0]
    n_free = int(np.count_nonzero(inverse))
    n_directions = max(n_free * max(n_scores - 1, 1) / n_scores, 1)

    def noise(gain: float, df: float) -> float:
        """The dispersion after a gain: the given one, unless the residuals show more."""
        given = 0.0 if fit.estimated and not fit.likelihood._joint else fit.dispersion.value
        left = (mode.misfit - gain) / df if log_likelihood.likelihood._nonpositive else 0.0
        return max(given, left, np.finfo(float).tiny)

    gain, theta = _gain(mode, _step(hessian, pulls, inverse * (best | penalty.loose), best))
    df = max(count - 2, 1e-9)
    p_value = n_free * fdtrc(1, df, gain / noise(gain, df))
    alone = Signal(explained, explained + gain, p_value, theta)
    if (df := count - n_directions) < 1:
        return alone
    gain, theta = _gain(mode, _step(hessian, pulls, inverse, free))
    total = explained + gain
    dispersion = noise(gain, df)
    p_value = fdtrc(n_directions, df, max(total, 0) / n_directions / dispersion)
    together = Signal(explained, total - n_directions * dispersion, p_value, theta)
    return max(alone, together, key=lambda found: (found.p_value <= CHANCE, found.attainable))


def _tuned(mode: Mode, stated: Beliefs) -> Array:
    """A mask of the coefficients whose prior takes its scale from the estimator."""
    log_likelihood = mode.objective.log_likelihood
    tuned = np.zeros(log_likelihood.shape, dtype=bool)
    for belief in stated.items:
        tuned[:, belief.columns + log_likelihood.origin.intercept] = belief.tuned
    return np.asarray(tuned.ravel() & ~mode.objective.penalty.fixed)


def _pulls(mode: Mode, stated: Beliefs) -> Array:
    """The data's gradient in the tuned coefficients, where no bound blocks it."""
    penalty = mode.objective.penalty
    theta = mode.point.theta
    # At a smooth mode it is the prior's gradient reversed, which saves a pass over the rows.
    pulls = -penalty.gradient(theta) if penalty.smooth else mode.point.gradient
    blocked = np.where(pulls > 0, theta == penalty.upper, theta == penalty.lower)
    return np.where(_tuned(mode, stated) & ~blocked, pulls, 0)


def _hessian(mode: Mode) -> Hessian:
    log_likelihood = mode.objective.log_likelihood
    if log_likelihood.likelihood._self_concordant:
        return mode.information
    return log_likelihood.hessian(mode.point, log_likelihood.plan.in_double_precision)


def _step(hessian: Hessian, pulls: Array, inverse: Array, chosen: Array) -> Array:
    """Newton's step in the coefficients that have an `inverse` diagonal, from the chosen pulls."""
    moved = inverse > 0
    iterates: Iterator[tuple[Array, float, float, Array]] = conjugate_gradients(
        lambda vector: hessian.times(vector) * moved,
        partial(np.multiply, inverse),
        pulls * (chosen & moved),
    )
    step = np.zeros(len(pulls))
    for step, _, share, _ in islice(iterates, PRODUCTS):  # noqa: B007
        if share < SETTLED:
            break
    return step


def _gain(mode: Mode, step: Array) -> tuple[float, Array]:
    """The most that the deviance is seen to fall along a step, and the theta there."""
    log_likelihood, penalty = mode.objective
    point = mode.point
    line = log_likelihood.line(point, penalty.clip(point.theta + step))
    best = point
    for length in 0.5 ** np.arange(12):
        trial = line.at(length)
        if trial.value > best.value:
            best = trial
        elif best is not point:
            break
    return 2 * (best.value - point.value), best.theta
