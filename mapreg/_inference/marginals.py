"""The posterior of one target, or of a classifier, worked out from what its fit left."""

from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from scipy.special import ndtri, stdtrit

from mapreg._inference.linear import LinearMode
from mapreg._inference.mode import Mode
from mapreg._inference.propagation import (
    LocalLikelihood,
    Propagated,
    covariance_root,
    propagate,
)
from mapreg._inference.tilted import Factors, Tilted
from mapreg._linalg import cost
from mapreg._linalg.factors import inverse_root
from mapreg._linalg.hessian import DenseHessian
from mapreg._matrix.base import triangle_of
from mapreg._objective.expansion import Expansion
from mapreg._objective.log_likelihood import Origin
from mapreg._priors.beliefs import Belief, Beliefs
from mapreg._solvers import Status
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
    "stronger prior. Sample weights count as copies of rows, so do not scale them to sum to 1."
)


def record_of(mode: Mode, weight: float = np.inf) -> Record:
    """What the posterior needs of a fit, as plain data. Arrays are referred to, not copied."""
    (term, prior), point = mode.objective, mode.point
    curvature = term.curvature(point, exact=True)
    rooted = curvature.wide or curvature.root_seconds <= cost.NEGLIGIBLE
    root = curvature.root() if rooted else None
    if root is not None and curvature.wide and curvature.root_seconds > 0:
        root = triangle_of([root])  # it was the rows themselves, which a model must not keep
    record = {
        "origin": list(term.origin),
        "raw": mode.raw,
        "theta": point.theta,
        # At a smooth mode it is the prior's gradient reversed, which saves a pass over the rows.
        "gradient": None if prior.smooth else point.gradient,
        "root": root,
        "matrix": None if rooted else curvature.matrix,
        "priors": [[belief.prior, belief.columns, belief.kept] for belief in mode.beliefs.items],
        "spread": mode.beliefs.spread,
        "flaw": SEPARATED if mode.status is Status.UNBOUNDED else "",
        "variance": 1.0,
        "freedom": np.inf,
        "squares": -2 * point.value,
        "weight": np.inf,
    }
    if isinstance(mode, LinearMode):
        record["variance"], record["freedom"] = mode.variance, mode.freedom_left
        record["flaw"] = "" if mode.noise_known else NO_NOISE
        record["weight"] = weight if mode.freedom_left < np.inf else np.inf
    return record


class Marginals:
    """One record's posterior. It keeps the fit's shifted coordinates until the last step."""

    def __init__(self, record: Record, names: list[str]) -> None:
        self.record, self.names = record, names
        self.origin, self.shape = Origin(*record["origin"]), record["raw"].shape
        self.curvature = DenseHessian(record["matrix"], record["root"])
        items = [Belief(None, *parts) for parts in record["priors"]]
        self.beliefs = Beliefs(items, len(self.origin.shift), True, record["spread"])
        self.prior = prior = self.beliefs.log_prior(self.origin.intercept, self.shape[0])
        self.separated = record["flaw"] == SEPARATED
        self.fixed = prior.lower == prior.upper
        # Under a softmax these columns' coefficients can all move together, so they sum to zero.
        self.unanchored = prior.loose[: self.shape[1]] & (self.shape[0] > 1)

    def _factors(self, chosen: Array) -> list[Factors]:
        """The priors of the chosen coefficients, family by family."""
        prior, factors = self.prior, []
        starts = self.origin.intercept + self.shape[1] * np.arange(self.shape[0])
        for belief in self.beliefs.items:
            index = (starts[:, None] + belief.columns).ravel()
            scale = np.resize(self.beliefs.scales(belief), len(index))[chosen[index]]
            if len(index := index[chosen[index]]):
                mean, lower, upper = prior.mean[index], prior.lower[index], prior.upper[index]
                factors.append(Factors(belief.prior, index, mean, scale, lower, upper))
        return factors

    @cached_property
    def factors(self) -> list[Factors]:
        """The priors that are not Gaussian."""
        prior = self.prior
        awkward = (prior.l1 > 0) | np.isfinite(prior.lower) | np.isfinite(prior.upper)
        for part in prior.curved:
            awkward[part.places] = True
        return self._factors(awkward & ~self.fixed)

    def _first_precision(self) -> Array:
        """Each prior's precision if it is Gaussian, and that of one about as wide if not."""
        precision = np.where(self.fixed, np.inf, self.prior.precision)
        for own in self.factors:
            precision[own.places] = own.scale**-2.0 + 12 / (own.upper - own.lower) ** 2
        return precision

    @cached_property
    def solution(self) -> Propagated:
        record, precision = self.record, self._first_precision()
        if not self.separated:
            self._require_identified(np.flatnonzero(precision == 0))
        if record["flaw"]:
            raise ValueError(record["flaw"])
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
            + " No degrees of freedom are left for the noise either."
            * bool(self.record["flaw"])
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
        likelihood = Expansion(self.origin, mean, 0.0, 0 * mean, self.curvature.matrix / variance)
        matrix = likelihood.without_anchors().matrix
        firm = 1e12 * np.where(matrix.diagonal() > 0, matrix.diagonal(), 1)
        return self.origin, mean.copy(), matrix + np.diag(np.where(self.fixed, firm, sites))

    def centred(self, raw: Array) -> Array:
        """Runs of raw coefficients as a row for each model, with the contrasts summing to zero."""
        raw = raw.reshape(-1, *self.shape)
        raw[:, :, self.unanchored] -= raw[:, :, self.unanchored].mean(axis=1, keepdims=True)
        return raw.reshape(-1, self.fixed.size)

    def raw_changes(self, changes: Array) -> Array:
        """Each row, a change of theta, as a change of the user's own coefficients."""
        return self.centred(self.origin._replace(level=0.0).to_raw(changes))

    def raw(self, theta: Array) -> Array:
        """Each row of `theta` in the user's own coordinates."""
        raw = self.record["raw"].ravel() + self.raw_changes(theta - self.record["theta"])
        return self.prior.clip(raw)

    @cached_property
    def mean(self) -> Array:
        mean = self.solution.mean.copy()
        for tilted in self.solution.marginals:
            mean[tilted.factors.places] = tilted.centre + tilted.offset
        return np.asarray(self.raw(mean[None])[0])

    @cached_property
    def raw_root(self) -> Array:
        """The matrix whose Gram matrix is the covariance in the user's own coordinates."""
        return self.raw_changes(self.solution.root.T)

    @cached_property
    def std_error(self) -> Array:
        width: Array = np.linalg.norm(self.raw_root, axis=0)
        for tilted in self.solution.marginals:
            width[tilted.factors.places] = tilted.width
        return width

    @cached_property
    def freedom(self) -> float:
        """Student's degrees of freedom: how firmly the residuals fix the noise.

        With R the identity less the hat matrix, they are tr(R)**2 / tr(R @ R), by Satterthwaite's
        rule. That is the classical count under flat priors. Unlike tr(R), it does not fall
        to nothing when a ridge has more columns than rows.
        """
        _, root, precision, _, freedom, _ = self.solution
        held = (precision > 0) & ~self.fixed
        if freedom < np.inf and held.any():
            pulls = root[held] * np.sqrt(precision[held])[:, None]
            shares = np.linalg.eigvalsh(
                pulls @ pulls.T
            )  # of each direction, that the prior decides
            shares = shares[shares < 1 - 1e-10]
            spare = self.record["weight"] - np.count_nonzero(precision == 0) - len(shares)
            freedom = spare + shares.sum()
            if freedom > 0:
                freedom *= freedom / max(
                    spare + shares @ shares, freedom**2 / self.record["weight"]
                )
        if not freedom > 0:
            raise ValueError(NO_NOISE)
        return float(freedom)

    @property
    def method(self) -> str:
        """How `interval` works, in words."""
        if self.factors:
            noise = "" if self.freedom == np.inf else ", with Student's t for the noise"
            return f"expectation propagation{noise}"
        if self.freedom < np.inf:
            return f"Student's t with {self.freedom:.6g} degrees of freedom"
        return "normal, from the curvature at the mode"

    def interval(self, level: float) -> Array:
        """The lower ends and the upper ends, with equal tails."""
        reach = np.outer([-1, 1], np.full(len(self.mean), student_reach(self.freedom, level)))
        ends: Array = self.mean + reach * self.std_error
        for tilted in self.solution.marginals:
            ends[:, tilted.factors.places] = tilted.quantiles(reach[:, tilted.factors.places])
        return ends

    def prior_interval(self, level: float) -> Array:
        """The same before any data. A flat prior's ends are its bounds."""
        ends, reach = np.array([self.prior.lower, self.prior.upper]), student_reach(np.inf, level)
        for own in self._factors(~self.prior.flat & ~self.fixed):
            zeros = np.zeros(len(own.places))
            alone = Tilted(own, own.mean.clip(own.lower, own.upper), zeros, zeros, own.scale)
            ends[:, own.places] = alone.quantiles(np.outer([-1, 1], zeros + reach))
        return ends

    def draws(self, n: int, random: Any) -> Array:
        """Draws of theta, with the Gaussian's dependence and each coefficient's own marginal."""
        mean, root, *_, marginals = self.solution
        away = random.standard_normal((n, root.shape[1])) @ root.T
        theta = mean + away
        for tilted in marginals:
            index = tilted.factors.places
            theta[:, index] = tilted.quantiles(away[:, index] / np.linalg.norm(root[index], axis=1))
        return np.asarray(theta)


def student_reach(freedom: float, level: float) -> float:
    """How many standard errors a central interval reaches on each side."""
    tail = (1 - level) / 2
    return -float(stdtrit(freedom, tail) if freedom < np.inf else ndtri(tail))
