"""What the pipeline hands to an estimator: a mode, and what was chosen around it."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mapreg._caching import cached_property
from mapreg._fit.mode import Mode, Regression
from mapreg._fit.null_model import null_misfit
from mapreg._likelihoods import Family
from mapreg._objective.expansion import SumPoint
from mapreg._priors.prior_blocks import PriorBlocks
from mapreg._priors.strength import Strength
from mapreg._solvers import Status
from mapreg._typing import Array

COVARIANCE_NUDGE = 0.01  # of a parameter's standard error, in a forward difference


class LearnedCovariance(NamedTuple):
    """That of correlated random effects."""

    block: int
    nudged: Array  # its Cholesky factor with each parameter in turn moved by `COVARIANCE_NUDGE`
    singular: bool


class Learned(NamedTuple):
    """The scales that the evidence chose. Priors are numbered by their place among the blocks."""

    members: list[list[int]]  # the priors that share each scale
    relative: list[int]  # those whose scale follows the noise
    # Minus the log-evidence's Hessian: in their log-variances, in the parameters of the
    # `covariances`, and last in the logarithm of a free noise.
    information: Array
    # Where they maximise the likelihood, and not REML's: the df that fixed effects take from each.
    spent: Array | None = None
    covariances: list[LearnedCovariance] | None = None

    def without(self, known: Collection[int]) -> "Learned | None":
        """As if the scales of these priors had been given. None if no other was learned."""
        dropped = [j for j, group in enumerate(self.members) if set(group) <= set(known)]
        if not dropped:
            return self
        kept = np.delete(np.arange(len(self.information)), dropped)
        found = self._replace(
            members=[group for j, group in enumerate(self.members) if j not in dropped],
            information=self.information[np.ix_(kept, kept)],
            spent=None if self.spent is None else np.delete(self.spent, dropped),
        )
        return found if found.members or found.covariances else None


class Hyperparameters(NamedTuple):
    """The scales and the dispersion that a mode is found at, and what their search leaves."""

    regression: Regression  # its data may since have become a QR factor
    prior_blocks: PriorBlocks  # with the learned scales filled in
    dispersion: float
    known: bool = True  # False if the data cannot tell the dispersion
    start: Array | None = None
    status: Status = Status.CONVERGED
    log_evidence: float | None = None
    df: float | None = None  # of the dispersion, if that is not the mode's residual count
    estimated: bool = False  # whether the likelihood's parameter was filled in by a search
    learned: Learned | None = None
    mode: Mode | None = None  # if their search found it too
    pearson: tuple[float, float] | None = None  # its statistic and df, if the mode's will not do


class Dispersion(NamedTuple):
    value: float  # the variance of y stands in for a noise that cannot be estimated
    df: float  # infinite if it was given
    known: bool


@dataclass(frozen=True)
class Fit:
    """One target's fit. Each statistic is worked out when it is first asked for."""

    mode: Mode
    chosen: Hyperparameters
    strength: Strength
    dispersion_matters: bool  # whether the coefficients depend on it

    def without_rows(self) -> "Fit":
        """The same fit of data that has `moments`, with no reference to its rows."""
        old = self.mode
        regression = old.regression._replace(data=replace(old.regression.data, rows=None))
        mode = Mode(regression, old.objective, old.result)
        vars(mode).update(raw=old.raw, misfit=old.misfit)  # which may read the rows
        chosen = self.chosen._replace(regression=regression)
        return Fit(mode, chosen, self.strength, self.dispersion_matters)

    @property
    def status(self) -> Status:
        ascent = self.mode.result.status
        chosen = self.chosen.status
        if self.mode.regression.data.likelihood.is_collapsed(self.mode.raw[:, :1].ravel()):
            return Status.COLLAPSED
        collapsed = chosen is Status.COLLAPSED and ascent is not Status.UNBOUNDED
        return chosen if ascent is Status.CONVERGED or collapsed else ascent

    @cached_property
    def dispersion(self) -> Dispersion:
        mode = self.mode
        chosen = self.chosen
        data = self.mode.regression.data
        if data.likelihood.parameter.dispersion is not None:
            df = np.inf if chosen.df is None else chosen.df
            return Dispersion(chosen.dispersion, df, chosen.known)
        by_evidence = chosen.log_evidence is not None
        needed = self.dispersion_matters and not by_evidence
        df = mode.residual_df(needed, by_evidence) if chosen.df is None else chosen.df
        if self.dispersion_matters:
            return Dispersion(chosen.dispersion, df, chosen.known)
        total = data.total_variance(mode.regression.target)
        if df <= 1e-9 * data.count:
            return Dispersion(total, df, False)
        return Dispersion(max(mode.estimating_sums[0] / df, 1e-32 * total), df, True)

    @property
    def estimated(self) -> bool:
        """Whether the likelihood's parameter was left to the fit."""
        return (
            self.chosen.estimated or self.mode.regression.data.likelihood.parameter.variance is None
        )

    @cached_property
    def likelihood(self) -> Family:
        """The likelihood, with its parameter filled in."""
        given = self.mode.regression.data.likelihood
        return (
            given.with_variance(self.dispersion.value)
            if given.parameter.variance is None
            else given
        )

    @property
    def inflated(self) -> bool:
        """Whether rows that fit badly have made the estimated parameter far too large."""
        data = self.mode.regression.data
        log_likelihood = self.mode.regression.log_likelihood
        if log_likelihood.quadratic or not (self.estimated and self.dispersion.known):
            return False
        earlier = 0.0 if data.sums is None else data.sums.numerator
        return self.likelihood.is_inflated(
            *log_likelihood.tally, data.count, earlier + self.mode.misfit
        )

    @cached_property
    def prior_blocks(self) -> PriorBlocks:
        """The priors, with every scale filled in."""
        weight = self.mode.regression.data.weight
        return self.strength.applied(self.chosen.prior_blocks, self.dispersion.value, weight)

    @cached_property
    def null_misfit(self) -> float:
        return null_misfit(self.mode)

    @cached_property
    def _peak(self) -> float:
        return self.mode.peak(self.likelihood, self.dispersion.value)

    @property
    def log_likelihood(self) -> float:
        return np.float64(self._peak - self.mode.misfit / (2 * self.dispersion.value))

    @property
    def log_evidence(self) -> float | None:
        """The search for the scales leaves out the terms in y or the weights alone."""
        data = self.mode.regression.data
        if self.chosen.log_evidence is None:
            return None
        if data.likelihood.quadratic:
            return self.chosen.log_evidence + (
                data.precision_sums.log_weights / 2 if data.precision_sums else 0
            )
        return self.chosen.log_evidence + self._peak

    @property
    def history(self) -> Array:
        """The normalised log-posterior after each iteration."""
        log_likelihood, penalty = self.mode.objective
        point = self.mode.point
        log_prior = penalty.value(point.theta) + (point.value - self.mode.data_point.value)
        normaliser = self.prior_blocks.normaliser(log_likelihood.layout)
        if (earlier := self.mode.regression.earlier) is not None:
            assert isinstance(point, SumPoint)
            log_prior = point.known_value
            normaliser = earlier.normaliser()
        history = np.array(self.mode.result.history)
        history = (history - history[-1] + log_prior) / self.dispersion.value
        return np.asarray(history + normaliser + self.log_likelihood)
