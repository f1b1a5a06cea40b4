"""The posterior of one target, or of a classifier, worked out from what its fit left."""

from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from scipy.special import ndtri, stdtrit

from mapreg._ascent import Status
from mapreg._inference.linear import LinearMode
from mapreg._inference.mode import Mode
from mapreg._inference.propagation import (
    LocalLikelihood,
    Propagated,
    covariance_root,
    propagate,
)
from mapreg._inference.tilted import Factors
from mapreg._linalg import cost
from mapreg._linalg.curvature import MatrixCurvature
from mapreg._linalg.factors import inverse_root
from mapreg._objective.term import Origin
from mapreg._priors.beliefs import Belief, Beliefs
from mapreg._typing import Array

Record: TypeAlias = dict[str, Any]

SEPARATED = (
    "There is no posterior: the classes are separated, and under a flat prior some coefficients "
    "grow without end. Give them a prior, such as MAPLogisticRegression(prior_scale=2.5), or "
    "ask for one-sided intervals with summary(X, y, method='profile')."
)
NO_NOISE = (
    "There are no intervals, because the fit leaves no degrees of freedom from which to estimate "
    "the noise. Give MAPLinearRegression a noise_scale, or use more rows, fewer columns or a "
    "stronger prior. Sample weights count as copies of rows, so they must not be scaled to sum to 1."
)


def record_of(mode: Mode, weight: float = np.inf) -> Record:
    """What the posterior needs of a fit, as plain data. Arrays are referred to, not copied."""
    (term, prior), point = mode.objective, mode.point
    curvature = term.curvature(point, exact=True)
    rooted = curvature.wide or curvature.root_seconds <= cost.NEGLIGIBLE
    record = {
        "origin": list(term.origin),
        "raw": mode.raw,
        "theta": point.theta,
        # At a smooth mode it is the prior's gradient reversed, which saves a pass over the rows.
        "gradient": None if prior.smooth else point.gradient,
        "root": curvature.root() if rooted else None,
        "matrix": None if rooted else curvature.matrix,
        "priors": [[belief.prior, belief.columns, belief.kept] for belief in mode.beliefs.items],
        "spread": mode.beliefs.spread,
        "flaw": SEPARATED if mode.status is Status.UNBOUNDED else "",
        "variance": 1.0,
        "freedom": np.inf,
        "squares": 0.0,
        "weight": np.inf,
        "relative": False,
    }
    if isinstance(mode, LinearMode):
        record["variance"], record["freedom"] = mode.variance, mode.freedom_left
        record["squares"], record["relative"] = -2 * point.value, not mode.noise_matters
        record["flaw"] = "" if mode.noise_known else NO_NOISE
        record["weight"] = weight if mode.freedom_left < np.inf else np.inf
    return record


class Marginals:
    """One record's posterior. It keeps the fit's shifted coordinates until the last step."""

    def __init__(self, record: Record, names: list[str]) -> None:
        self.record, self.names = record, names
        self.origin, self.shape = Origin(*record["origin"]), record["raw"].shape
        self.curvature = MatrixCurvature(record["matrix"], record["root"])
        items = [Belief(None, *parts) for parts in record["priors"]]
        self.beliefs = Beliefs(items, len(self.origin.shift), spread=record["spread"])
        self.prior = prior = self.beliefs.log_prior(self.origin.intercept, self.shape[0])
        self.fixed = prior.lower == prior.upper
        # Under a softmax these columns' coefficients can all move together, so they sum to zero.
        loose = prior.flat & np.isinf(prior.lower) & np.isinf(prior.upper)
        self.unanchored = loose[: self.shape[1]] & (self.shape[0] > 1)

    @cached_property
    def factors(self) -> list[Factors]:
        """The priors that are not Gaussian."""
        prior, factors = self.prior, []
        awkward = (prior.kink > 0) | np.isfinite(prior.lower) | np.isfinite(prior.upper)
        for part in prior.curved:
            awkward[part.index] = True
        awkward &= ~self.fixed
        starts = self.origin.intercept + self.shape[1] * np.arange(self.shape[0])
        for belief in self.beliefs.items:
            index = (starts[:, None] + belief.columns).ravel()
            scale = np.tile(self.beliefs.scales(belief), self.shape[0])[awkward[index]]
            if len(index := index[awkward[index]]):
                mean, lower, upper = prior.mean[index], prior.lower[index], prior.upper[index]
                factors.append(Factors(belief.prior, index, mean, scale, lower, upper))
        return factors

    def _first_precision(self) -> Array:
        """Each prior's precision if it is Gaussian, and that of one about as wide if not."""
        precision = np.where(self.fixed, np.inf, self.prior.precision)
        for own in self.factors:
            precision[own.index] = own.scale**-2.0 + 12 / (own.upper - own.lower) ** 2
        return precision

    @cached_property
    def solution(self) -> Propagated:
        record, precision = self.record, self._first_precision()
        if record["flaw"]:
            raise ValueError(record["flaw"])
        self._require_identified(np.flatnonzero(precision == 0))
        theta, variance, freedom = record["theta"], record["variance"], record["freedom"]
        if not self.factors:
            root = covariance_root(self.curvature, precision * variance) * variance**0.5
            return Propagated(theta, root, precision, variance, freedom, [])
        gradient = record["gradient"]
        if gradient is None:
            gradient = -self.prior.gradient(theta) * variance
        likelihood = LocalLikelihood(
            theta, gradient, self.curvature, variance, record["squares"], record["weight"]
        )
        return propagate(likelihood, precision, self.factors)

    def _require_identified(self, flat: Array) -> None:
        if not len(flat):
            return
        curvature = self.curvature.restricted(flat)
        rank = curvature.factor(np.zeros(len(flat))).rank
        if rank == len(flat):
            return
        axes = np.linalg.svd(curvature.root() * inverse_root(curvature.diagonal))[2]
        involved = [repr(self.names[j]) for j in flat[(axes[rank:] ** 2).sum(axis=0) > 1e-8]]
        listed = ", ".join(involved[:8]) + (" and more" if len(involved) > 8 else "")
        raise ValueError(
            f"There is no posterior: these columns are collinear or constant, and their prior is "
            f"flat, so nothing decides their coefficients: {listed}. Drop the redundant columns "
            "(for dummies, OneHotEncoder(drop='first')), or give them a Gaussian prior."
        )

    def gaussian(self) -> tuple[Origin, Array, Array]:
        """The origin, and the mean and precision about it. The precision may be singular."""
        if self.factors or self.record["flaw"]:
            mean, _, sites, variance, *_ = self.solution
        else:
            mean, sites, variance = (
                self.record["theta"],
                self.prior.precision,
                self.record["variance"],
            )
        matrix = self.curvature.matrix / variance
        if self.shape[0] > 1:  # take out the curvature that the fit lent to the common shift
            blocks = matrix.reshape(*self.shape, *self.shape)
            blocks -= blocks.mean(axis=0, keepdims=True)
            blocks -= blocks.mean(axis=2, keepdims=True)
        firm = 1e12 * np.where(matrix.diagonal() > 0, matrix.diagonal(), 1)
        return self.origin, mean.copy(), matrix + np.diag(np.where(self.fixed, firm, sites))

    def raw_changes(self, changes: Array) -> Array:
        """Each row, a change of theta, as a change of the user's own coefficients."""
        raw = self.origin._replace(level=0.0).to_raw(changes).reshape(-1, *self.shape)
        raw[:, :, self.unanchored] -= raw[:, :, self.unanchored].mean(axis=1, keepdims=True)
        return raw.reshape(len(changes), self.fixed.size)

    def raw(self, theta: Array) -> Array:
        """Each row of `theta` in the user's own coordinates."""
        return np.asarray(
            self.record["raw"].ravel() + self.raw_changes(theta - self.record["theta"])
        )

    @cached_property
    def mean(self) -> Array:
        mean = self.solution.mean.copy()
        for tilted in self.solution.marginals:
            mean[tilted.factors.index] = tilted.centre + tilted.offset
        return np.asarray(self.raw(mean[None])[0])

    @cached_property
    def raw_root(self) -> Array:
        """The matrix whose Gram matrix is the covariance in the user's own coordinates."""
        return self.raw_changes(self.solution.root.T)

    @cached_property
    def std_error(self) -> Array:
        width: Array = np.linalg.norm(self.raw_root, axis=0)
        for tilted in self.solution.marginals:
            width[tilted.factors.index] = tilted.width
        return width

    @cached_property
    def _prior_part(self) -> Array:
        """Turns a quantity's loadings on `root` into those on the priors' own uncertainty."""
        _, root, precision, *_ = self.solution
        return np.asarray(root.T * np.sqrt(np.where(self.fixed, 0, precision)))

    def freedom(self, loadings: Array, variance: Array) -> Array:
        """Student's degrees of freedom for quantities of this variance and these rows of loadings.

        Doubt about the noise touches only the share of a variance that is due to the noise, so
        the rest earns further degrees of freedom (Satterthwaite's rule).
        """
        freedom = np.full(len(variance), self.solution.freedom)
        if self.record["relative"] or self.solution.freedom == np.inf:
            return freedom
        share = 1 - ((loadings @ self._prior_part) ** 2).sum(axis=1) * inverse_root(variance) ** 2
        return np.asarray(freedom / np.maximum(share, 1e-6) ** 2)

    def interval(self, level: float) -> Array:
        """The lower ends and the upper ends, with equal tails."""
        freedom = self.freedom(self.raw_root.T, (self.raw_root**2).sum(axis=0))
        reach = np.outer([-1, 1], student_reach(freedom, level))
        ends: Array = self.mean + reach * self.std_error
        for tilted in self.solution.marginals:
            ends[:, tilted.factors.index] = tilted.quantiles(reach[:, tilted.factors.index])
        return ends

    def draws(self, n: int, random: Any) -> Array:
        """Draws of theta, with the Gaussian's dependence and each coefficient's own marginal."""
        mean, root, _, _, freedom, marginals = self.solution
        away = random.standard_normal((n, root.shape[1])) @ root.T
        theta = mean + away
        for tilted in marginals:
            index = tilted.factors.index
            theta[:, index] = tilted.quantiles(away[:, index] / np.linalg.norm(root[index], axis=1))
        return np.asarray(theta)


def student_reach(freedom: Array, level: float) -> Array:
    """How many standard errors a central interval reaches on each side."""
    tail = (1 - level) / 2
    return np.asarray(
        -np.where(freedom < 1e12, stdtrit(np.minimum(freedom, 1e12), tail), ndtri(tail))
    )
