"""A likelihood's noise, dispersion, shape or scale: the value that agrees with the fit it produces.

A noise variance or a dispersion is Pearson's statistic over the residual degrees of freedom. A
shape or a scale maximises the likelihood at the mode. Each is a ratio of two sums over the rows.
"""

from math import inf

import numpy as np

from mapreg._fit.evidence import maximise_evidence
from mapreg._fit.mixed.effects import integrates
from mapreg._fit.mixed.fit import fit_mixed
from mapreg._fit.mode import Mode, Regression, find_mode
from mapreg._fit.result import Hyperparameters
from mapreg._fit.ridge_evidence import FAINT, LEAST, RidgeEvidence, ridge_peak
from mapreg._fit.variance_equation import (
    INTERPOLATING,
    consistent_variance,
    is_piecewise_linear,
    variance_on_path,
)
from mapreg._objective.data import Data
from mapreg._planner.costs import GRAM_COLUMNS
from mapreg._planner.plan import Inexactness
from mapreg._priors.prior_blocks import PriorBlocks
from mapreg._priors.strength import Strength
from mapreg._solvers import Settings, Status
from mapreg._typing import Array

FEW_ROWS = 10  # fewer say less about the parameter than an earlier fit did
TOL = 1e-8  # of the parameter's logarithm
TOL_WITH_EVIDENCE = 1e-5  # scales that are learned anew at each trial leave no more digits


def learns_scales(regression: Regression, stated: PriorBlocks, strength: Strength) -> bool:
    """Whether the evidence chooses a scale. An earlier posterior as the prior leaves it none."""
    return strength.needs_evidence(stated) and regression.earlier is None


def choose_scales(
    regression: Regression, stated: PriorBlocks, strength: Strength
) -> Hyperparameters:
    """The priors as stated, or with the scales (and any normal noise) that the evidence learns."""
    if integrates(regression, stated):
        return fit_mixed(regression, stated, strength)
    if learns_scales(regression, stated, strength):
        return maximise_evidence(regression, stated, strength)
    return Hyperparameters(
        regression, stated, regression.data.likelihood.parameter.dispersion or 1.0
    )


def mode_under(chosen: Hyperparameters, strength: Strength, start: Array | None) -> Mode:
    """The mode at these hyperparameters. Newton's method starts where their search ended."""
    if chosen.mode is not None:
        return chosen.mode
    regression = chosen.regression
    prior_blocks = strength.applied(chosen.prior_blocks, chosen.dispersion, regression.data.weight)
    if chosen.start is not None and regression.settings.newton:
        start = chosen.start
    return find_mode(regression, prior_blocks, chosen.dispersion, start)


def search_range(data: Data) -> tuple[float, float]:
    """Where the search for a family's parameter starts, and its floor."""
    first, floor = data.likelihood.search_range(*data.log_likelihoods[0].tally, data.count)
    if data.sums is not None and data.sums.numerator > 0:  # a small chunk says little
        first = data.sums.numerator / (data.sums.denominator or data.count)
    return max(first, floor), floor


class ParameterSearch:
    """Fits by Newton's method at trial values of the parameter, each from the mode before."""

    def __init__(
        self, regression: Regression, stated: PriorBlocks, strength: Strength, start: Array | None
    ) -> None:
        self.settings = regression.settings
        self.regression = regression._replace(
            settings=self.settings if self.settings.newton else Settings()
        )
        self.stated = stated
        self.strength = strength
        self.start = start

    def estimate(self, guess: float | None) -> Hyperparameters:
        """The parameter, with any scales that follow it. A family's may start from a `guess`."""
        quadratic = self.regression.data.likelihood.quadratic
        chosen = self._noise() if quadratic else self._family_parameter(guess)
        return chosen._replace(regression=chosen.regression._replace(settings=self.settings))

    def _at(self, estimate: float) -> Hyperparameters:
        """The hyperparameters at one value of the parameter, which is given as a variance."""
        regression = self.regression
        data = self.regression.data
        if data.likelihood.quadratic:
            return Hyperparameters(regression, self.stated, estimate, start=self.start)
        filled = regression._replace(data=data.under(data.likelihood.with_variance(estimate)))
        chosen = choose_scales(filled, self.stated, self.strength)
        start = self.start if chosen.start is None else chosen.start
        return chosen._replace(start=start, estimated=True)

    def _solve(self, first: float, floor: float) -> tuple[float, Hyperparameters]:
        """Solve estimate = the ratio of its fit's two sums. Return it and the hyperparameters."""
        likelihood = self.regression.data.likelihood
        first_start = self.start
        chosen: Hyperparameters

        def sums_at(estimate: float) -> tuple[float, float]:
            nonlocal chosen
            chosen = self._at(estimate)
            mode = mode_under(chosen, self.strength, None)
            self.start = first_start if mode.result.status is Status.UNBOUNDED else mode.raw
            numerator, denominator = mode.estimating_sums
            df = inf if likelihood.parameter.joint else mode.residual_df()
            numerator, df = chosen.pearson or (numerator, df)
            chosen = chosen._replace(regression=mode.regression, start=self.start)
            if likelihood.quadratic:  # the fit may have turned to a QR factor of the rows
                self.regression = mode.regression
            else:
                chosen = chosen._replace(df=df)
            if likelihood.parameter.joint:
                return numerator / denominator if denominator > 0 else 0.0, 1.0
            return numerator, df

        learns = learns_scales(self.regression, self.stated, self.strength)
        tol = TOL_WITH_EVIDENCE if learns else TOL
        estimate, known = consistent_variance(sums_at, first, floor, tol)
        return estimate, chosen._replace(known=known or likelihood.parameter.joint)

    def _family_parameter(self, guess: float | None) -> Hyperparameters:
        data = self.regression.data
        earlier = self.regression.earlier
        if earlier is not None and data.count < FEW_ROWS:
            return self._at(earlier.estimate)._replace(df=earlier.df)
        first, floor = search_range(data)
        if integrates(self.regression, self.stated):
            # At the null model's dispersion the levels may all vanish, which is a root too.
            values, mass = self.regression.log_likelihood.tally
            first = min(
                first,
                float(np.exp(np.average(np.log(values[values > 0]), weights=mass[values > 0]))),
            )
        estimate, chosen = self._solve(max(guess or first, floor), floor)
        if estimate >= 2 * floor:
            return chosen
        # Zeros, spare columns or heavy tails let rows be fitted exactly, which hides a dispersion.
        likelihood = data.likelihood
        values, mass = self.regression.log_likelihood.tally
        exact = likelihood.redescending or data.wide or mass[values == 0].any()
        if exact and likelihood.parameter.dispersion is None:
            return chosen._replace(status=Status.COLLAPSED)
        return self._at(0.0)._replace(df=inf) if likelihood.parameter.joint else chosen

    def _noise(self) -> Hyperparameters:
        """The variance of a normal likelihood. A ridge or a lasso gives it without trial fits."""
        regression = self.regression
        data = self.regression.data
        if regression.earlier is not None:
            return self._noise_after_earlier_fit()
        log_likelihood = regression.log_likelihood
        variance = total = data.total_variance(regression.target)
        floor = (INTERPOLATING if data.wide else LEAST) * total
        chosen = None
        if not self.strength.is_relative(self.stated):  # so penalty = variance * unit
            prior_blocks = self.strength.applied(self.stated, 1.0, data.weight)
            unit = prior_blocks.penalty(log_likelihood.layout)
            plan = log_likelihood.plan
            ridge = unit.smooth and unit.separable and not unit.curved
            if (
                ridge
                and plan.spectrum
                and (plan.factorises or plan.matrix_at is Inexactness.SLIGHT)
            ):
                peak, regression = ridge_peak(regression, unit, RidgeEvidence.over_noise)
                return Hyperparameters(regression, self.stated, peak.variance, peak.noise_known)
            lasso = log_likelihood.size.n_columns <= GRAM_COLUMNS + 1 and is_piecewise_linear(unit)
            if lasso and (found := variance_on_path(log_likelihood, unit, data.count, total)):
                variance, known, theta = found
                self.start = log_likelihood.origin.to_raw(theta)
                if data.wide or variance >= FAINT * total:  # a fainter one needs more digits
                    chosen = self._at(variance)._replace(known=known)
        chosen = chosen or self._solve(variance, floor)[1]
        # More columns than rows can fit anything perfectly, which says nothing of the noise.
        interpolates = data.wide and chosen.dispersion < 2 * floor
        return chosen._replace(known=chosen.known and not interpolates)

    def _noise_after_earlier_fit(self) -> Hyperparameters:
        """The new rows' noise variance if they can tell it, and otherwise the earlier fit's."""
        data = self.regression.data
        earlier = self.regression.earlier
        assert earlier is not None
        variance = earlier.dispersion
        df: float | None = earlier.df
        if data.count >= FEW_ROWS:
            # The prior's mean alone leaves the most that the noise could be.
            log_likelihood = self.regression.log_likelihood
            at_mean = log_likelihood.at(earlier.density.about(log_likelihood.origin).theta)
            most = -2 * at_mean.value / data.count or earlier.dispersion
            estimate, chosen = self._solve(most, LEAST * most)
            if chosen.known:
                variance, df = estimate, None
        # Under bounds the intervals would estimate the noise anew, taking the prior for rows.
        df = df if self.stated.smooth else inf
        return Hyperparameters(self.regression, self.stated, variance, df=df)
