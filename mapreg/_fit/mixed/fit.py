"""The fixed coefficients, the scales and any dispersion or shape of a mixed model.

They maximise the integrated likelihood times the fixed coefficients' priors. The levels are then
their conditional modes. The result is an ordinary `Mode` over all the coefficients.
"""

from math import inf, log, pi
from typing import Any, NamedTuple

import numpy as np

from mapreg._fit.evidence import Noise, by_newton
from mapreg._fit.mixed.effects import integrated_likelihood
from mapreg._fit.mixed.joint import with_levels
from mapreg._fit.mixed.scales import learned_with, settled
from mapreg._fit.mode import Mode, Regression, find_mode
from mapreg._fit.result import Hyperparameters, Learned
from mapreg._fit.unknowns import Unknowns, require_gaussian
from mapreg._likelihoods import Family, Normal
from mapreg._linalg.hessian import DenseHessian, semidefinite
from mapreg._objective.data import Data
from mapreg._objective.log_posterior import LogPosterior
from mapreg._objective.mixed.integrated import Integrated, IntegratedPoint
from mapreg._objective.quadratic import GramLogLikelihood
from mapreg._priors.prior_blocks import PriorBlocks
from mapreg._priors.strength import Strength
from mapreg._solvers import Result, Settings, Status
from mapreg._threads import blas_held
from mapreg._typing import Array

MAX_ROUNDS = 50  # of priors that depend on the fit
SETTLED = 1e-7  # a rise of the log-posterior that is not worth a further round
FADED = 1e-3  # the information about a log-variance, under which the variance is as good as zero


class Peak(NamedTuple):
    """The mode of the integrated log-posterior."""

    point: IntegratedPoint
    result: Result
    information: Array
    priors: PriorBlocks  # of the fixed columns, with any learned scales
    learned: Learned


@blas_held()
def fit_mixed(
    regression: Regression,
    stated: PriorBlocks,
    strength: Strength,
    variances: tuple[float, float] | None = None,
) -> Hyperparameters:
    """With `variances`, a first value and a floor, the likelihood's parameter is estimated too."""
    data = regression.data
    for k in stated.random_effects:
        require_gaussian(stated.items[k])
    if variances:
        data = data.under(data.likelihood.with_variance(variances[0]))
    learnt = {k: 1.0 for k, block in enumerate(stated.items) if block.learned}
    filled = strength.applied(stated.with_scales(learnt), 1.0, data.weight).at_scale(1.0)
    integrated, members = integrated_likelihood(data, filled, variances)
    peak = _climb(
        integrated, stated.of_columns(integrated.panel.design.fixed), strength, regression
    )

    theta, blocks = settled(integrated, peak.point, peak.information, members)
    likelihood, status = _likelihood(integrated, peak)
    dispersion = likelihood.parameter.dispersion or 1.0
    scales: dict[int, Any] = {block.number: block.scale for block in blocks}
    scales |= {k: peak.priors.items[k].prior.scale for group in peak.learned.members for k in group}
    priors = stated.with_scales(learnt | scales)
    regression = regression._replace(data=data.under(likelihood))
    joint = regression.log_likelihood
    penalty = strength.applied(priors, dispersion, data.weight).penalty(joint.layout)
    objective = LogPosterior(joint, penalty.times(dispersion))
    of_fixed = profiled(peak.information, integrated.n_fixed)
    whole = with_levels(integrated, peak.point, theta, of_fixed, objective, dispersion)
    history = [value * dispersion for value in peak.result.history]

    pearson = None
    if likelihood.is_quasi and likelihood.parameter.name:
        squares, expected = integrated.pearson(peak.point)
        df = max(data.count - integrated.n_fixed, 0)
        # Separated rows say nothing of the dispersion, so its search is told to stop.
        pearson = (
            dispersion * df if status is Status.UNBOUNDED else squares / expected * data.count,
            df,
        )
    fixed_priors = strength.applied(peak.priors, dispersion, data.weight)
    log_evidence, covariance = _over_fixed(integrated, peak.point, fixed_priors, of_fixed)
    return Hyperparameters(
        regression,
        priors,
        dispersion,
        status=status,
        log_evidence=log_evidence,
        df=inf if variances else None,
        estimated=bool(variances),
        learned=learned_with(integrated, theta, blocks, whole, covariance, peak.learned),
        mode=Mode(
            regression, objective, Result(whole.point, status, history, hessian=whole.information)
        ),
        pearson=pearson,
    )


def _climb(
    integrated: Integrated, stated: PriorBlocks, strength: Strength, regression: Regression
) -> Peak:
    """A prior's scale may follow the dispersion, or be learned. Then the two are found in turn."""
    weight = regression.data.weight
    given = regression.settings  # but for its solver, since the others need independent rows
    settings = Settings(max_iter=given.max_iter, tol=given.tol, verbose=given.verbose)
    inner = Regression(Data([integrated], weight), 0, settings)
    shares_one = strength.prior_scale == "evidence" and any(block.tuned for block in stated.items)
    learns = shares_one or any(block.learned for block in stated.items)
    follows = integrated.variances is not None and strength.is_relative(stated)
    priors, learned = stated, Learned([], [], np.zeros((0, 0)))
    point = None
    theta = integrated.start()
    for _ in range(MAX_ROUNDS):
        dispersion = integrated.parameters(theta).likelihood.parameter.dispersion or 1.0
        if learns:
            unknowns = Unknowns(strength.applied(stated, dispersion, weight), strength, weight)
            priors, learned = _by_evidence(integrated, point or integrated.at(theta), unknowns)
        start = None if point is None else integrated.origin.to_raw(theta)
        mode = find_mode(inner, strength.applied(priors, dispersion, weight), 1.0, start)
        rise = inf if point is None else mode.result.history[-1] - mode.objective.value(point)
        assert isinstance(mode.point, IntegratedPoint)
        point, theta = mode.point, mode.point.theta
        converged = mode.result.status is Status.CONVERGED
        if (learns or follows) and rise >= SETTLED and converged:
            continue
        information = integrated.information_matrix(point)
        if not converged or (higher := _off_saddle(integrated, point, information)) is None:
            break
        theta = higher.theta
    else:
        information = integrated.information_matrix(mode.point)
    assert point is not None
    return Peak(point, mode.result, semidefinite(information, reverse=True), priors, learned)


def _off_saddle(
    integrated: Integrated, point: IntegratedPoint, information: Array
) -> IntegratedPoint | None:
    """A higher point, if there is one nearby. A scale at zero has no gradient, right or wrong."""
    scales = integrated.scales
    values, vectors = np.linalg.eigh(information[scales, scales])
    for length in [] if values[0] >= 0 else 0.3 * integrated.unit / 4.0 ** np.arange(4):
        theta = point.theta.copy()
        theta[scales] += length * vectors[:, 0]
        if (trial := integrated.at(theta, point)).value > point.value + 100 * SETTLED:
            return trial
    return None


def _by_evidence(
    integrated: Integrated, point: IntegratedPoint, unknowns: Unknowns
) -> tuple[PriorBlocks, Learned]:
    """The scales that suit the quadratic expansion in the fixed coefficients (Gu 1992)."""
    fixed = slice(integrated.n_fixed)
    gram = DenseHessian(integrated.hessian(point, integrated.plan).matrix[fixed, fixed])
    slope = point.gradient[fixed] + gram.times(point.theta[fixed])
    loss = slope @ gram.factor(np.zeros(len(slope))).solve(slope) / 2 + len(slope)
    quadratic = GramLogLikelihood(Normal(1.0), gram, slope, loss, integrated.fixed_origin)
    regression = Regression(Data([quadratic], unknowns.weight), 0, Settings())
    found = by_newton(regression, unknowns, unknowns.unit.penalty(quadratic.layout), Noise())
    assert found.learned is not None
    return found.prior_blocks, found.learned


def _likelihood(integrated: Integrated, peak: Peak) -> tuple[Family, Status]:
    """The likelihood with its parameter, and how the fit ended."""
    theta = peak.point.theta
    likelihood = integrated.parameters(theta).likelihood
    status = peak.result.status
    if status is not Status.UNBOUNDED and not integrated.is_accurate(peak.point):
        status = Status.ROUGH_INTEGRAL
    if integrated.variances and (integrated.is_at_floor(theta) or peak.information[-1, -1] < FADED):
        if likelihood.parameter.dispersion == likelihood.parameter.variance:
            return likelihood, Status.COLLAPSED
        return likelihood.with_variance(0.0), status  # a negative binomial is then Poisson's
    return likelihood, status


def profiled(information: Array, count: int) -> Array:
    """The information about the first `count` parameters, with the others unknown."""
    border = information[:count, count:]
    corner = DenseHessian(information[count:, count:]).factor(np.zeros(border.shape[1]))
    schur = information[:count, :count] - border @ corner.inverse() @ border.T
    return semidefinite(schur) if count else schur


def _over_fixed(
    integrated: Integrated, point: IntegratedPoint, priors: PriorBlocks, information: Array
) -> tuple[float, Array]:
    """By Laplace's approximation: the log-evidence, less the peak; and the fixed covariance."""
    layout = integrated.fixed_origin.layout
    theta = point.theta[: integrated.n_fixed]
    penalty = priors.penalty(layout)
    free = np.flatnonzero(~penalty.inactive(theta))
    value = point.value + penalty.value(theta) + priors.normaliser(layout)
    covariance = np.zeros_like(information)
    if len(free):
        ridge, coupling = penalty.whole_hessian(theta)
        factor = DenseHessian(information).plus(coupling).restricted(free).factor(ridge[free])
        value += (factor.rank * log(2 * pi) - factor.log_determinant()) / 2
        covariance[np.ix_(free, free)] = factor.inverse()
    if integrated.variances:
        value -= integrated.peak(integrated.parameters(point.theta).likelihood)
    return float(value), covariance
