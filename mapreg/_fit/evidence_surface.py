"""The log-evidence of Gaussian priors in groups, with its gradient and Hessian.

It is exact for a quadratic likelihood, and Laplace's approximation for any other (MacKay 1992).
"""

from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from math import exp, log, pi
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from mapreg._fit.covariances import UnknownCovariance
from mapreg._fit.unknowns import Unknowns
from mapreg._linalg.conjugate_gradients import conjugate_gradients
from mapreg._linalg.factors import Factor, inverse_root, reciprocal
from mapreg._linalg.hessian import DenseHessian, Hessian, joined
from mapreg._objective.log_likelihood import LogLikelihood, Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._objective.rows import RowsLogLikelihood
from mapreg._priors.penalty import Penalty
from mapreg._solvers import Settings, maximise
from mapreg._typing import Array

# The determinant is not stationary at the mode, so the mode must be found to many digits.
TIGHT = Settings(tol=1e-18, max_iter=60)
NUDGE = 1e-4  # of a central difference, whose error is then about 1e-9
PROBE = 3e-3  # of a forward difference of the gradient, in standard errors
STRIDE = 4.0  # the longest step in a log-variance


def centred_diagonal(log_likelihood: LogLikelihood, hessian: Hessian) -> Array:
    """The Hessian's diagonal about the columns' exact means, whatever the rows' shift."""
    if not isinstance(log_likelihood, RowsLogLikelihood) or not log_likelihood.origin.intercept:
        return hessian.diagonal
    weights = log_likelihood.response.mass
    squares = log_likelihood.design.squares(weights[None] / weights.sum())[0]
    shares = np.append(1, log_likelihood.design.variances(log_likelihood.weights)) * reciprocal(
        squares
    )
    return np.asarray(hessian.diagonal * log_likelihood.layout.by_column(shares))


def precisions_of(penalty: Penalty) -> Array:
    """The precision of each term of a Gaussian penalty: coefficients, then coupling rows."""
    return np.append(penalty.precision, penalty.coupling.weights if penalty.coupling else [])


def with_precisions(penalty: Penalty, precisions: Array) -> Penalty:
    diagonal, rows = np.split(precisions, [len(penalty.mean)])
    coupling = penalty.coupling and penalty.coupling._replace(weights=rows)
    return replace(penalty, precision=diagonal, coupling=coupling)


class Evaluation(NamedTuple):
    """The mode at one `place`: each group's log-variance, any covariances, and then the noise's."""

    place: Array
    value: float
    point: Point
    penalty: Penalty  # times the noise's variance
    hessian: Hessian  # the data's
    factor: Factor


class EvidenceSurface:
    """`groups` marks each group's terms, whose variances in `unit` are to be multiplied.

    A term in no group keeps its variance relative to the noise's. `weight` is
    the rows' total, and zero if the likelihood has no noise.
    """

    def __init__(
        self,
        log_likelihood: LogLikelihood,
        unit: Penalty,
        groups: Array,
        weight: float,
        unknowns: Unknowns,
    ) -> None:
        self.log_likelihood = log_likelihood
        self.unit = unit
        self.groups = groups
        self.weight = weight
        self.precisions = precisions_of(unit)
        self.held = self.precisions > 0
        self.centre = log_likelihood.at(log_likelihood.start() + unit.mean)
        self.unidentified = LogPosterior(log_likelihood, unit).unidentified
        self.first_hessian = log_likelihood.hessian(
            self.centre, log_likelihood.plan.for_statistics(), self.unidentified
        )
        self.theta: Array | None = None
        stated = unknowns.stated
        self.splines = {  # by the group of each smooth, its number of coefficients
            group: len(stated.items[members[0]].columns)
            for group, members in enumerate(unknowns.members)
            if len(members) == 1 and members[0] in stated.splines
        }
        self.couplings = (
            unknowns.unit.couplings(log_likelihood.layout) if unknowns.correlated else {}
        )
        self.covariances = [
            UnknownCovariance.of(
                k, unknowns.unit.items[k], log_likelihood.origin, self.first_hessian
            )
            for k in unknowns.correlated
        ]
        edges = np.cumsum([len(groups), *(each.size for each in self.covariances)]).tolist()
        self.spans = [slice(*pair) for pair in pairwise(edges)]  # of each covariance in a place
        self.is_log = np.ones(edges[-1] + 1, dtype=bool)
        self.is_log[edges[0] : -1] = False

    def penalty(self, place: Array) -> Penalty:
        unit = self.unit
        if self.covariances:
            pairs = zip(self.covariances, self.spans, strict=True)
            moved = {each.block: each.coupling(place[span], len(unit.mean)) for each, span in pairs}
            unit = replace(unit, coupling=joined(list((self.couplings | moved).values())))
        factors = np.exp((place[-1] - place[: len(self.groups)]) @ self.groups)
        return with_precisions(unit, precisions_of(unit) * factors)

    def strides(self, place: Array) -> Array:
        """The longest step in each parameter."""
        strides = np.full(len(place), STRIDE)
        for span in self.spans:
            strides[span] = max(abs(place[span]).max(), 1)
        return strides

    def by_term(self, values: Array) -> Array:
        """A value for each coefficient, followed by their mean over each row of the coupling."""
        if self.unit.coupling is None:
            return values
        shares = self.unit.coupling.rows.power(2)
        return np.append(values, shares @ values / shares.sum(axis=1))

    def shrinkage(self, here: Evaluation) -> Array:
        """The prior's share in each term: its precision times its posterior variance."""
        by_coefficient = here.factor.shrinkage()
        if (coupling := here.penalty.coupling) is None:
            return by_coefficient
        return np.append(by_coefficient, coupling.shrinkage(here.factor))

    def dfs(self, here: Evaluation) -> Array:
        """The degrees of freedom that the data takes in each group."""
        is_all = len(self.groups) == 1 and np.array_equal(self.groups[0], self.held)
        if is_all and here.hessian.wide and here.penalty.coupling is None:
            # A kernel has the total, while each column's share would cost a product with it.
            n_flat = here.factor.rank - np.count_nonzero(self.held)
            return np.array([here.factor.degrees_of_freedom() - n_flat])
        return self.groups @ (1 - self.shrinkage(here)) if len(self.groups) else np.zeros(0)

    def rough(self, place: Array, count: float) -> tuple[float, float]:
        """The log-evidence of the first quadratic model, up to a constant.

        If the noise has a `count` of degrees of freedom, every variance is first moved by the
        best common amount, which is returned too.
        """
        penalty = self.penalty(place)
        ridge = precisions_of(penalty)
        gradient = self.centre.gradient
        variance = exp(place[-1])
        factor = _factor(self.first_hessian, penalty)
        misfit = -(2 * self.centre.value + float(gradient @ factor.solve(gradient))) / variance
        move = log(max(misfit / count, 1e-6)) if count else 0.0
        volume = float(np.log(ridge[self.held]).sum()) - factor.log_determinant()
        return (volume - misfit / exp(move) - count * move) / 2, move

    def at(self, place: Array) -> Evaluation:
        log_likelihood = self.log_likelihood
        penalty = self.penalty(place)
        variance = exp(place[-1])
        objective = LogPosterior(log_likelihood, penalty)
        if log_likelihood.quadratic:
            factor = _factor(self.first_hessian, penalty)
            self.theta = self.centre.theta + factor.solve(self.centre.gradient)
            if not factor.precise:  # one step of iterative refinement
                self.theta += factor.solve(objective.gradient(log_likelihood.at(self.theta)))
        else:
            self.theta = maximise(objective, self.theta, TIGHT).point.theta
        point = log_likelihood.at(self.theta)
        hessian = self.first_hessian
        if not log_likelihood.quadratic:
            hessian = log_likelihood.information(point, self.unidentified)
            factor = _factor(hessian, penalty)
        log_determinant, rank = self._volume(factor)
        n_flat = rank - np.count_nonzero(self.held)
        value = np.log(precisions_of(penalty)[self.held]).sum() - log_determinant
        value += (n_flat - self.weight) * log(2 * pi * variance)
        value = value / 2 + objective.value(point) / variance
        return Evaluation(place, float(value), point, penalty, hessian, factor)

    def _volume(self, factor: Factor) -> tuple[float, int]:
        """The log-determinant and rank, leaving out the common shifts that a softmax ignores."""
        log_determinant = factor.log_determinant()
        layout = self.log_likelihood.layout
        columns = np.flatnonzero([] if self.unidentified is None else self.unidentified)
        for column in columns:
            shift = np.zeros(layout.shape)
            shift[:, column] = layout.n_scores**-0.5
            lent = float(shift.ravel() @ factor.solve(shift.ravel()))
            log_determinant += log(lent) if lent > 0 else 0
        return log_determinant, factor.rank - len(columns)

    def derivatives(self, here: Evaluation) -> tuple[Array, Array]:
        """The log-evidence's gradient and Hessian in `place`.

        The Hessian treats the data's curvature as constant, which is exact for a quadratic. With
        covariances it is minus the average information (Gilmour, Thompson and Cullis 1995).
        """
        place, _, point, penalty, _, factor = here
        ridge = precisions_of(penalty)
        away = point.theta - self.unit.mean
        variance = exp(place[-1])
        rows = penalty.coupling and penalty.coupling.rows
        size = len(away)
        terms = away if rows is None else np.append(away, rows @ away)
        pulls = self.groups * (ridge * terms)
        pulls = pulls if rows is None else pulls[:, :size] + pulls[:, size:] @ rows
        dfs = self.dfs(here)
        pairs = zip(self.covariances, self.spans, strict=True)
        found = [each.derivatives(place[span], away, factor, variance) for each, span in pairs]
        pulls = np.vstack([pulls, *(each.pulls for each in found)])
        drifts = np.array([factor.solve(pull) for pull in pulls]).reshape(pulls.shape)
        sizes = pulls @ away / variance
        gradient = (sizes - np.concatenate([dfs, *(each.dfs for each in found)])) / 2
        second = pulls @ drifts.T / variance
        if found:
            of_groups = np.diag(sizes[: len(dfs)])
            squares = block_diag(
                of_groups, *(each.moves @ each.moves.T / variance for each in found)
            )
            bends = block_diag(np.diag(gradient[: len(dfs)]), *(each.bends for each in found))
            second = (second - squares) / 2 + bends
        else:
            second += (self._overlaps(here, dfs) - np.diag(sizes + dfs)) / 2
        if not self.log_likelihood.quadratic:
            drifts = self._true_drifts(here, pulls, drifts)
            gradient -= [self._volume_slope(here, drift) / 2 for drift in drifts]
        # So far each variance is relative to the noise's.
        misfit = (float(ridge @ terms**2) - 2 * point.value) / variance
        count = self.weight - factor.rank + np.count_nonzero(self.held)
        gradient = np.append(gradient, (misfit - count) / 2)
        second = np.block([[second, -sizes[:, None] / 2], [-sizes / 2, -misfit / 2]])
        chain = np.eye(len(place))
        chain[: len(dfs), -1] = -1
        return gradient @ chain, chain.T @ second @ chain

    def turn(self, here: Evaluation) -> Array:
        """Turn each covariance's basis to its axes, and give the place to go on from."""
        place = here.place.copy()
        away = here.point.theta - self.unit.mean
        for k, (each, span) in enumerate(zip(self.covariances, self.spans, strict=True)):
            slopes = each.derivatives(place[span], away, here.factor, exp(place[-1])).slopes
            self.covariances[k], place[span] = each.turned(place[span], slopes)
        return place

    def observed_information(self, here: Evaluation, average: Array, free: Array) -> Array:
        """By differences of the gradient, in steps that the `average` information sets."""
        gradient = self.derivatives(here)[0]
        errors = np.minimum(inverse_root(average.diagonal().clip(1e-300)), self.strides(here.place))
        falls = np.zeros_like(average)
        for j in np.flatnonzero(free[:-1]):
            place = here.place.copy()
            place[j] += PROBE * errors[j]
            falls[j] = (gradient - self.derivatives(self.at(place))[0]) / (PROBE * errors[j])
        falls[:-1, :-1] = (falls[:-1, :-1] + falls[:-1, :-1].T) / 2
        falls[-1, :-1] = falls[:-1, -1]
        # Raising every log-variance together only rescales the misfit, so that much is known.
        falls[-1, -1] = average[-1] @ self.is_log - falls[-1, :-1] @ self.is_log[:-1]
        return falls

    def _overlaps(self, here: Evaluation, dfs: Array) -> Array:
        """The sum of squares of each block of the hat matrix, in units of the priors' scales."""
        penalty = here.penalty
        has_levels = self.log_likelihood.size.n_levels > 0
        tied = has_levels and (penalty.coupling is not None or not here.factor.has_overlaps)
        if here.hessian.wide or tied:  # its inverse would be far larger than the data
            slopes = []
            nudge = NUDGE if tied else 1e-5  # a sum over many levels has fewer digits
            for group in self.groups:
                moved = with_precisions(penalty, precisions_of(penalty) * np.exp(-nudge * group))
                nudged = here._replace(penalty=moved, factor=_factor(here.hessian, moved))
                slopes.append((self.dfs(nudged) - dfs) / nudge)
            return np.asarray(np.diag(dfs) - (np.array(slopes) + np.transpose(slopes)) / 2)
        by_coefficient, rest = np.split(self.groups, [len(penalty.mean)], axis=1)
        overlaps = here.factor.overlaps(penalty.precision, by_coefficient)
        if penalty.coupling is not None:
            rows = penalty.coupling.rows
            roots = np.sqrt(penalty.coupling.weights)
            solved = penalty.coupling.solved(here.factor) * roots[:, None]
            across = rest @ (solved**2 * penalty.precision) @ by_coefficient.T
            among = np.eye(len(roots)) - solved @ rows.T * roots
            overlaps += across + across.T + rest @ among**2 @ rest.T
        return overlaps

    def _true_drifts(self, here: Evaluation, pulls: Array, drifts: Array) -> Array:
        """The mode's moves. The factor gave `drifts`, but it lacks any negative curvature."""
        log_likelihood = self.log_likelihood
        if log_likelihood.layout.is_glm or not log_likelihood.likelihood.observed:
            return drifts
        hessian = DenseHessian(log_likelihood.information_matrix(here.point))
        times = partial(hessian.plus(here.penalty.coupling).times_with, here.penalty.precision)
        found = drifts.copy()
        for drift, pull in zip(found, pulls, strict=True):
            for iterate in islice(conjugate_gradients(times, here.factor.solve, pull), 20):
                drift[:] = iterate.step
        return found

    def _volume_slope(self, here: Evaluation, drift: Array) -> float:
        """How the log-determinant changes as the mode moves by `drift`."""
        change = self.log_likelihood.line(here.point, here.point.theta + drift).score_change
        if not self.log_likelihood.likelihood.self_concordant:  # a stand-in may not change at all
            errors = abs(drift @ here.hessian.times(drift)) / exp(here.place[-1])
            change = max(change, float(errors**0.5))
        nudge = NUDGE / (change or 1.0)
        volumes = []
        for sign in 1, -1:
            point = self.log_likelihood.at(here.point.theta + sign * nudge * drift)
            factor = _factor(
                self.log_likelihood.information(point, self.unidentified), here.penalty
            )
            volumes.append(self._volume(factor)[0])
        return (volumes[0] - volumes[1]) / (2 * nudge)


def _factor(hessian: Hessian, penalty: Penalty) -> Factor:
    return hessian.plus(penalty.coupling).factor(penalty.precision)
