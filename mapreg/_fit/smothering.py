"""Whether a prior's scale is so small that it smothers what the data says.

The fit's deviance explained is set against what a flat prior would explain beyond chance. That is
bounded from below by one step from the mode, so a fit is never blamed wrongly, and no refit is
needed. Chance is judged by the F test of all the columns, or of the best one (Bonferroni).
"""

from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, fdtrc

from mapreg._fit.mode import Mode
from mapreg._fit.result import Fit
from mapreg._linalg.conjugate_gradients import conjugate_gradients
from mapreg._linalg.factors import reciprocal
from mapreg._linalg.hessian import Hessian
from mapreg._matrix import scores
from mapreg._priors.prior_blocks import PriorBlocks
from mapreg._solvers import Status
from mapreg._typing import Array

SMOTHERED = 0.1  # the share of the deviance that could be explained, under which a fit warns
CHANCE = 1e-4  # the p-value under which a signal counts as clear
PRODUCTS = 10  # the most products with the Hessian that the step may take
SETTLED = 1e-4  # the squared residual, over the first, at which the step stops sooner
# The sum of the columns' gains one at a time, over the dispersion or the deviance explained, under
# which they could make a clear signal together only if they were all but collinear.
WORTH_A_STEP = 0.01
WORTH_A_PASS = 0.1  # the p-value of a step's promise, under which the rows are read to test it
TINY = float(np.finfo(float).tiny)


class Signal(NamedTuple):
    """The deviance that a fit explains, and what a flat prior would."""

    explained: float
    attainable: float  # a lower bound on what a flat prior explains beyond chance
    p_value: float  # the chance that pure noise would seem to explain as much
    theta: Array  # where it is attained


class Step(NamedTuple):
    change: Array  # of theta
    n_directions: float  # in which it was free
    n_tried: int  # the steps of which it was the best


def suitable_scale(fit: Fit, stated: PriorBlocks) -> float | None:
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
    away = mode.objective.log_likelihood.origin.table(mode.objective.penalty.away(found.theta))
    away = abs(away[:, mode.objective.log_likelihood.origin.intercept :]).max(axis=0)
    sizes = [
        (away[applied.columns] / fit.prior_blocks.scales(applied)).max(initial=0)
        for block, applied in zip(stated.items, fit.prior_blocks.items, strict=True)
        if block.tuned
    ]
    return float(scale * max(*sizes, 10))


def _may_be_smothered(fit: Fit, stated: PriorBlocks) -> bool:
    """Rule out nearly every fit, from what it has already worked out."""
    mode = fit.mode
    if not (pulls := _pulls(mode, stated)).any():
        return False
    gains = pulls**2 @ reciprocal(_hessian(mode).rough_diagonal)
    dispersion = fit.chosen.dispersion if fit.dispersion_matters else fit.dispersion.value
    if not gains > WORTH_A_STEP * dispersion:
        return False
    null = fit.null_misfit
    explained = null - mode.misfit
    if mode.objective.log_likelihood.likelihood.nonpositive and explained >= SMOTHERED * null:
        return False
    if not gains > WORTH_A_STEP * explained:
        return False
    # What Newton's steps promise needs only the Hessian, and noise seldom promises this much.
    promises = [(pulls @ step.change, step) for step in _steps(mode, stated)]
    return any(
        gain > explained
        and step.n_tried * chdtrc(step.n_directions, gain / dispersion) < WORTH_A_PASS
        for gain, step in promises
    )


def signal(fit: Fit, stated: PriorBlocks) -> Signal:
    """The better of what all the tuned coefficients attain together, and the best of them alone."""
    explained, found = fit.null_misfit - fit.mode.misfit, []
    for change, n_directions, n_tried in _steps(fit.mode, stated):
        gain, theta = _gain(fit.mode, change)
        dispersion, df = _noise(fit, theta, gain, n_directions)
        together = n_tried == 1
        tested = max(gain + explained * together, 0) / n_directions / dispersion
        p_value = n_tried * fdtrc(n_directions, df, tested) if df >= 1 else 1.0
        by_chance = n_directions * dispersion * together
        if df >= 1 or not together:
            found.append(Signal(explained, explained + gain - by_chance, p_value, theta))
    return max(found, key=lambda each: (each.p_value <= CHANCE, each.attainable))


def _steps(mode: Mode, stated: PriorBlocks) -> tuple[Step, Step]:
    """Newton's step in the best tuned coefficient, and that in them all, with no prior on them."""
    log_likelihood, penalty = mode.objective
    free = _tuned(mode, stated) | penalty.unconstrained
    pulls = _pulls(mode, stated)
    hessian = _hessian(mode)
    inverse = free * reciprocal(hessian.diagonal)
    best = np.arange(len(pulls)) == (pulls**2 * inverse).argmax()
    layout = log_likelihood.layout
    n_free = int(np.count_nonzero(inverse))
    n_directions = max(n_free * (1 - layout.shift_invariant / layout.n_scores), 1)
    alone = _newton_step(hessian, pulls * best, inverse * (best | penalty.unconstrained))
    together = _newton_step(hessian, pulls, inverse)
    return Step(alone, 1, max(n_free, 2)), Step(together, n_directions, 1)


def _noise(fit: Fit, theta: Array, gain: float, n_directions: float) -> tuple[float, float]:
    """The dispersion by which chance is judged at theta, and its degrees of freedom.

    It is the given one, unless the residuals show more. Weights need not be true copies, nor the
    variance right, so where the rows are at hand it is sum(gradient**2) / sum(curvature), as in a
    sandwich, and the rows count as Kish's (1965) effective number.
    """
    mode, data = fit.mode, fit.mode.regression.data
    likelihood, origin = data.likelihood, mode.objective.log_likelihood.origin
    count, total = data.count, (mode.misfit - gain) * likelihood.nonpositive
    if data.rows is not None and likelihood.sum_over_rows:
        X, y, weights, _ = data.rows
        raw, first = origin.to_raw(theta), int(origin.intercept)
        score = scores(X, raw[:, first:]) + raw[:, :1] * first
        response, score = likelihood.bind(y[:, mode.regression.target], weights).counted(score)
        weights = response.mass
        gradients = likelihood.value_and_gradient(response, score)[1]
        curvature = (likelihood.row_curvature(response, score).diagonal @ weights).sum()
        count = weights.sum() ** 2 / (weights @ weights)
        total = count * np.vdot(gradients, gradients) / max(curvature, TINY)
    df = count - n_directions - 1
    given = 0.0 if fit.estimated and not fit.likelihood.parameter.joint else fit.dispersion.value
    return max(given, total / max(df, 1), TINY), df


def _tuned(mode: Mode, stated: PriorBlocks) -> Array:
    """A mask of the coefficients whose prior takes its scale from the estimator."""
    log_likelihood, penalty = mode.objective
    return np.asarray(stated.tuned_mask(log_likelihood.layout) & ~penalty.fixed)


def _pulls(mode: Mode, stated: PriorBlocks) -> Array:
    """The data's gradient in the tuned coefficients, where no bound blocks it."""
    penalty = mode.objective.penalty
    theta = mode.point.theta
    # At a smooth mode it is the prior's gradient reversed, which saves a pass over the rows.
    pulls = -penalty.gradient(theta) if penalty.smooth else mode.point.gradient
    blocked = np.where(pulls > 0, theta == penalty.upper, theta == penalty.lower)
    return np.where(_tuned(mode, stated) & ~blocked, pulls, 0)


def _hessian(mode: Mode) -> Hessian:
    log_likelihood = mode.objective.log_likelihood
    if log_likelihood.likelihood.self_concordant:
        return mode.information
    return log_likelihood.hessian(mode.point, log_likelihood.plan)


def _newton_step(hessian: Hessian, pulls: Array, inverse: Array) -> Array:
    """By conjugate gradients, in the coefficients that have an `inverse` of their diagonal."""
    moved = inverse > 0
    iterates = conjugate_gradients(
        lambda vector: hessian.times(vector) * moved, partial(np.multiply, inverse), pulls * moved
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
