"""The posterior of one target, or of a classifier, worked out from what its fit left."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import ndtri, stdtrit

from mapreg._inference.earlier import Earlier, gaussian
from mapreg._inference.posterior.propagation import (
    LocalLikelihood,
    Propagated,
    propagate,
)
from mapreg._inference.posterior.records import (
    NO_NOISE,
    Record,
)
from mapreg._inference.posterior.tilted import Factors, Tilted
from mapreg._linalg.covariance import Covariance, LevelsCovariance
from mapreg._linalg.factors import inverse_root
from mapreg._linalg.hessian import DenseHessian, Hessian
from mapreg._linalg.schur import LevelsGram
from mapreg._objective.log_likelihood import Origin
from mapreg._priors.beliefs import Belief, Beliefs
from mapreg._priors.groups import Groups
from mapreg._priors.joint import JointGaussian, MultivariateGaussian
from mapreg._typing import Array


class Marginals:
    """One record's posterior. It keeps the fit's shifted coordinates until the last step."""

    def __init__(self, record: Record, names: list[str]) -> None:
        # Formats 1 and 2 had only the normal likelihood's parameter to estimate.
        self.record = record = {
            "pearson": record["squares"],
            "estimate": record["variance"],
        } | record
        self.names = names
        self.origin, self.shape = Origin(*record["origin"]), record["raw"].shape
        items = [Belief(None, *parts) for parts in record["priors"]]
        self.beliefs = Beliefs(
            items, len(self.origin.shift), True, record["spread"], {}, record.get("totals", {})
        )
        self.penalty = penalty = self.beliefs.penalty(self.origin.intercept, self.shape[0])
        self.separated = "separated" in record["flaw"]  # saved models hold earlier wordings
        self.fixed = penalty.lower == penalty.upper
        # Under a softmax these columns' coefficients can all move together, so they sum to zero.
        self.unanchored = penalty.loose[: self.shape[1]] & (self.shape[0] > 1)

    @cached_property
    def hessian(self) -> Hessian:
        """The data's, and the coupling of any joint Gaussian prior, at unit dispersion."""
        record, coupling = self.record, self.penalty.coupling
        own: Hessian = DenseHessian(record["matrix"], record["root"])
        if record.get("levels"):
            *arrays, start, stop = record["levels"]
            raw = sparse.csr_array(tuple(arrays), shape=(self.shape[1],) * 2)
            own = LevelsGram(raw, np.zeros(self.shape[1]), slice(start, stop))
        return own.plus(coupling and coupling.scaled(record["variance"]))

    @cached_property
    def groups(self) -> Groups | None:
        """A group lasso's. Under a bound, each member is taken to have a prior of its own."""
        groups, bounded = self.penalty.groups, np.isfinite(self.penalty.lower)
        if groups is None or bounded[groups.labels > 0].all():
            return None
        return groups

    def _factors(self, chosen: Array) -> list[Factors]:
        """The priors of the chosen coefficients, family by family."""
        penalty, factors = self.penalty, []
        starts = self.origin.intercept + self.shape[1] * np.arange(self.shape[0])
        for belief in self.beliefs.items:
            index = (starts[:, None] + belief.columns).ravel()
            scale = np.resize(self.beliefs.scales(belief), len(index))[chosen[index]]
            if len(index := index[chosen[index]]):
                mean, lower, upper = penalty.mean[index], penalty.lower[index], penalty.upper[index]
                scale = scale + (np.inf if isinstance(belief.prior, JointGaussian) else 0)
                factors.append(Factors(belief.prior, index, mean, scale, lower, upper))
        return factors

    @cached_property
    def factors(self) -> list[Factors]:
        """The priors that are not Gaussian."""
        penalty = self.penalty
        awkward = (penalty.l1 > 0) | np.isfinite(penalty.lower) | np.isfinite(penalty.upper)
        for part in penalty.curved:
            awkward[part.places] = True
        return self._factors(awkward & ~self.fixed)

    def _first_precision(self) -> Array:
        """Each prior's precision if it is Gaussian, and that of one about as wide if not."""
        precision = np.where(self.fixed, np.inf, self.penalty.precision)
        for own in self.factors:
            precision[own.places] = own.scale**-2.0 + 12 / (own.upper - own.lower) ** 2
        if self.groups:
            sizes = np.bincount(self.groups.labels, minlength=len(self.groups.weights))
            precision += (self.groups.weights**2 / (sizes + 1))[self.groups.labels]
        return precision

    @cached_property
    def solution(self) -> Propagated:
        record, precision = self.record, self._first_precision()
        if not self.separated:
            self._require_identified(np.flatnonzero(precision == 0))
        if record["flaw"]:
            raise ValueError(record["flaw"])
        theta, variance, df = record["theta"], record["variance"], record["freedom"]
        if not (self.factors or self.groups):
            covariance = Covariance.of(self.hessian, precision * variance, variance)
            return Propagated(theta, covariance, precision, variance, df, [])
        gradient = record["gradient"]
        if gradient is None:
            gradient = -self.penalty.gradient(theta) * variance
        likelihood = LocalLikelihood(
            theta, gradient, self.hessian, variance, record["pearson"], record["weight"]
        )
        return propagate(likelihood, precision, self.factors, self.groups)

    def _require_identified(self, flat: Array) -> None:
        if not len(flat):
            return
        hessian = self.hessian.restricted(flat)
        rank = hessian.factor(np.zeros(len(flat))).rank
        if rank == len(flat):
            return
        # What is left of any move after its part that the data can see is one that it cannot.
        units = inverse_root(hessian.diagonal)
        move = np.random.default_rng(0).uniform(1, 2, len(flat)) * np.where(units > 0, units, 1)
        hidden = move - hessian.factor(np.zeros(len(flat))).solve(hessian.times(move))
        involved = [repr(self.names[j]) for j in flat[abs(hidden) > 1e-6 * move]]
        listed = ", ".join(involved[:8]) + (" and more" if len(involved) > 8 else "")
        raise ValueError(
            f"There is no posterior: these columns are collinear or constant, and their prior is "
            f"flat, so nothing decides their coefficients: {listed}. Drop the redundant columns "
            "(for dummies, OneHotEncoder(drop='first')), or give them a Gaussian prior."
            + " No degrees of freedom are left for the noise either."
            * bool(self.record["flaw"])
        )

    def as_prior(self) -> Earlier:
        """The Gaussian with this posterior's mean and precision, which may be singular."""
        if self.factors or self.groups or self.record["flaw"]:
            mean, _, sites, variance, *_ = self.solution
        else:
            mean, sites, variance = (
                self.record["theta"],
                self.penalty.precision,
                self.record["variance"],
            )
        matrix = (
            gaussian(self.origin, mean, self.hessian.matrix / variance).without_anchors().matrix
        )
        firm = 1e12 * np.where(matrix.diagonal() > 0, matrix.diagonal(), 1)
        density = gaussian(
            self.origin, mean.copy(), matrix + np.diag(np.where(self.fixed, firm, sites))
        )
        return Earlier(
            density, *(self.record[name] for name in ("variance", "freedom", "estimate"))
        )

    def centred(self, raw: Array) -> Array:
        """Runs of raw coefficients as a row for each model, with the contrasts summing to zero."""
        raw = raw.reshape(-1, *self.shape)
        raw[:, :, self.unanchored] -= raw[:, :, self.unanchored].mean(axis=1, keepdims=True)
        for number, total in self.beliefs.totals.items():  # the intercept takes a walk's level
            places = 1 + self.beliefs.items[number].columns
            level = raw[:, :, places].mean(axis=2, keepdims=True)
            raw[:, :, places] -= level
            raw[:, :, :1] += total * level
        return raw.reshape(-1, self.fixed.size)

    def raw_changes(self, changes: Array) -> Array:
        """Each row, a change of theta, as a change of the user's own coefficients."""
        return self.centred(self.origin._replace(level=0.0).to_raw(changes))

    def raw(self, theta: Array) -> Array:
        """Each row of `theta` in the user's own coordinates."""
        raw = self.record["raw"].ravel() + self.raw_changes(theta - self.record["theta"])
        return self.penalty.clip(raw)

    @cached_property
    def mean(self) -> Array:
        mean = self.solution.mean.copy()
        for tilted in self.solution.marginals:
            mean[tilted.factors.places] = tilted.centre + tilted.offset
        return np.asarray(self.raw(mean[None])[0])

    @cached_property
    def raw_root(self) -> Array:
        """The matrix whose Gram matrix is the covariance in the user's own coordinates."""
        return self.raw_changes(self.solution.covariance.root.T)

    @cached_property
    def std_error(self) -> Array:
        covariance, first = self.solution.covariance, int(self.origin.intercept)
        if isinstance(covariance, LevelsCovariance):
            width: Array = covariance.widths.copy()
            walks = (1 + self.beliefs.items[number].columns for number in self.beliefs.totals)
            mixed = np.concatenate([np.arange(first), *walks])
            width[mixed] = covariance.widths_of(self._axes(mixed)) if len(mixed) else []
        else:
            width = np.linalg.norm(self.raw_root, axis=0)
        for tilted in self.solution.marginals:
            width[tilted.factors.places] = tilted.width
        return width

    def _axes(self, mixed: Array) -> Any:
        """Sparse rows that turn a change of theta into those of the user's `mixed` coefficients."""
        moved = np.union1d(mixed, 1 + np.flatnonzero(self.origin.shift))
        units = np.zeros((len(moved), self.shape[1]))
        units[np.arange(len(moved)), moved] = 1
        return sparse.csr_array(self.raw_changes(units)[:, mixed].T) @ sparse.csr_array(units)

    @cached_property
    def df(self) -> float:
        """Student's degrees of freedom: how firmly the residuals fix the noise.

        With R the identity less the hat matrix, they are tr(R)**2 / tr(R @ R), by Satterthwaite's
        rule. That is the classical count under flat priors. Unlike tr(R), it does not fall
        to nothing when a ridge has more columns than rows. Under a joint Gaussian prior, or with
        thousands of levels, they are tr(R).
        """
        _, covariance, precision, _, df, _ = self.solution
        held = (precision > 0) & ~self.fixed
        if self.penalty.coupling or isinstance(covariance, LevelsCovariance):
            df = self.record["freedom"]
        elif df < np.inf and held.any():
            pulls = covariance.root[held] * np.sqrt(precision[held])[:, None]
            shares = np.linalg.eigvalsh(
                pulls @ pulls.T
            )  # of each direction, that the prior decides
            shares = shares[shares < 1 - 1e-10]
            spare = self.record["weight"] - np.count_nonzero(precision == 0) - len(shares)
            df = spare + shares.sum()
            if df > 0:
                df *= df / max(spare + shares @ shares, df**2 / self.record["weight"])
        if not df > 0:
            raise ValueError(NO_NOISE)
        return float(df)

    @property
    def method(self) -> str:
        """How `interval` works, in words."""
        if self.factors or self.groups:
            noise = "" if self.df == np.inf else ", with Student's t for the noise"
            ways = ["expectation propagation"] * bool(self.factors)
            return (
                " and ".join(ways + ["a variational Gaussian for each group"] * bool(self.groups))
                + noise
            )
        if self.df < np.inf:
            return f"Student's t with {self.df:.6g} degrees of freedom"
        return "normal, from the curvature at the mode"

    def interval(self, level: float) -> Array:
        """The lower ends and the upper ends, with equal tails."""
        quantile = np.outer([-1, 1], np.full(len(self.mean), t_quantile(self.df, level)))
        ends: Array = self.mean + quantile * self.std_error
        for tilted in self.solution.marginals:
            ends[:, tilted.factors.places] = tilted.quantiles(quantile[:, tilted.factors.places])
        return ends

    def prior_interval(self, level: float) -> Array:
        """The same before any data. A flat prior's ends are its bounds."""
        ends, quantile = (
            np.array([self.penalty.lower, self.penalty.upper]),
            t_quantile(np.inf, level),
        )
        for own in self._factors(~self.penalty.flat & ~self.fixed):
            if isinstance(own.family, JointGaussian):
                continue
            zeros = np.zeros(len(own.places))
            alone = Tilted(own, own.mean.clip(own.lower, own.upper), zeros, zeros, own.scale)
            ends[:, own.places] = alone.quantiles(np.outer([-1, 1], zeros + quantile))
        by_score = ends.reshape(2, *self.shape)[:, :, self.origin.intercept :]
        for belief in self.beliefs.items:
            if isinstance(belief.prior, MultivariateGaussian):
                reach = quantile * np.diagonal(belief.prior.covariance)[belief.kept] ** 0.5
                by_score[:, :, belief.columns] = (
                    belief.values("mean") + np.outer([-1, 1], reach)[:, None]
                )
        return ends

    def draws(self, n: int, random: Any) -> Array:
        """Draws of theta, with the Gaussian's dependence and each coefficient's own marginal."""
        mean, covariance, *_, marginals = self.solution
        away = covariance.draws(random.standard_normal((n, covariance.rank)))
        theta = mean + away
        for tilted in marginals:
            index = tilted.factors.places
            theta[:, index] = tilted.quantiles(away[:, index] / covariance.widths[index])
        return np.asarray(theta)


def t_quantile(df: float, level: float) -> float:
    """How many standard errors a central interval reaches on each side."""
    tail = (1 - level) / 2
    return -float(stdtrit(df, tail) if df < np.inf else ndtri(tail))
