"""A model, and its fit to some data. This is where the pipeline begins."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mapreg._caching import cached_property
from mapreg._fit.mixed.effects import obstacle
from mapreg._fit.mode import Regression
from mapreg._fit.pipeline import fit_regression, with_totals
from mapreg._fit.posterior_prior import PosteriorPrior
from mapreg._fit.result import Fit
from mapreg._inputs.alerts import changed, warn
from mapreg._likelihoods import Family
from mapreg._objective.data import Data
from mapreg._priors.prior_blocks import PriorBlocks
from mapreg._priors.strength import Strength
from mapreg._solvers import Settings
from mapreg._typing import Array


@dataclass(frozen=True)
class Model:
    """A likelihood and priors, and how the ascent is to run."""

    likelihood: Family
    intercept: bool
    # Matching priors to columns costs their number, which a wide stream's chunk cannot afford.
    match_priors: Callable[[], PriorBlocks]
    strengths: list[Strength]  # for each target, that of the priors which have no scale
    settings: Settings
    earlier: list[PosteriorPrior] | None = (
        None  # for each target, a posterior that serves as the prior
    )

    @cached_property
    def stated(self) -> PriorBlocks:
        """The priors as the user stated them, before any scale is filled in."""
        return self.match_priors()


def fit(model: Model, data: Data, start: Array | None = None, revisits: bool = True) -> list[Fit]:
    """Fit each target, perhaps from the raw coefficients `start`, which have a row for each score.

    A fit may hold the data in a more exact form than it got, so each hands its data on to the next.
    """
    model.stated.require_effect(model.likelihood.shift_invariant)
    stated = with_totals(model.stated, data)
    if stated.autoscaled:
        stated = stated.with_variance(_column_variances(data))
    first = data.log_likelihoods[0]
    if stated.jeffreys:
        first.likelihood.expected_information(np.zeros(1))  # which refuses if it has none
    # A partial likelihood is integrated by the evidence (Ripatti and Palmgren 2000).
    needs_integral = revisits and stated.random_effects and not first.quadratic
    needs_integral = needs_integral and first.likelihood.sum_over_rows
    if needs_integral and (reason := obstacle(first, stated)):
        warn(
            "The random effects are taken at their joint mode, which biases the fit if their "
            f"groups are small. They cannot be integrated out, because {reason}."
        )
    n_targets = len(model.strengths)
    starts = [None] * n_targets if start is None else np.split(start, n_targets)
    fits = []
    for target, strength in enumerate(model.strengths):
        earlier = model.earlier[target] if model.earlier else None
        regression = Regression(data, target, model.settings, earlier, revisits)
        fits.append(fit_regression(regression, stated, strength, starts[target]))
        data = fits[-1].mode.regression.data
    return fits


def _column_variances(data: Data) -> Array:
    if data.column_spread is not None:
        return data.column_spread.variance
    if data.moments is None:
        raise ValueError(changed("The prior's autoscale"))
    warn(
        "autoscale needs the columns' means, which this stream has not kept, so it is using their "
        "spread about zero. Start afresh, with fit or a clone, to use their standard deviations."
    )
    return data.moments.spread().variance
