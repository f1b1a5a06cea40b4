"""What a model keeps of a fit, from which its posterior is worked out later."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from mapreg._fit.goodness import goodness_of_fit
from mapreg._fit.result import Fit, Learned
from mapreg._linalg.schur import LevelsGram
from mapreg._objective.origin import Origin
from mapreg._priors.base import Prior
from mapreg._solvers import Status
from mapreg._typing import Array

Flaw: TypeAlias = Literal["separated", "collapsed", "no_df", "overflow"]

FLAWS: dict[Flaw, str] = {
    "separated": "There is no posterior: the classes or values of y are separated, and under a "
    "flat prior some coefficients grow without end. Give them a prior, such as prior='gaussian' "
    "with prior_scale=2.5, or ask for one-sided intervals with summary(X, y, method='profile').",
    "collapsed": "There is no posterior: the likelihood's scale or dispersion collapsed. Give it "
    "one.",
    "no_df": "There are no intervals, because the fit leaves no degrees of freedom from which to "
    "estimate the noise. Give MAPLinearRegression a noise_scale or the likelihood its scale or "
    "dispersion, or use more rows, fewer columns or a stronger prior. Under "
    "weight_type='frequency' the weights count as copies of rows, so do not make them sum to 1.",
    "overflow": "There are no intervals: Pearson's statistic overflows, because a row's mean is "
    "all but zero though its y is not. Look in X and y for a wild entry, such as a code for "
    "missing values.",
}
NO_WEIGHT_TYPE = (
    "There are no errors or intervals until weight_type says what the sample weights mean. They "
    "are whole numbers, so they could be either kind, and the estimated noise, dispersion or shape "
    "depends on which. Fit again with weight_type='frequency' if a row stands for that many "
    "identical rows, or with weight_type='precision' if its y is the mean of that many, as an "
    "average claim is."
)


class AppliedPrior(NamedTuple):
    """A prior with its scale filled in, its coefficients, and their places in its arrays."""

    prior: Prior
    columns: Array
    kept: Array
    grouping: int | None = None  # as in `PriorBlock`


class LevelsMatrix(NamedTuple):
    """The arrays of a CSR matrix whose block from `start` to `stop` is block diagonal."""

    data: Array
    indices: Array
    indptr: Array
    start: int
    stop: int


class ColumnMoments(NamedTuple):
    mean: Array
    variance: Array


@dataclass(frozen=True, kw_only=True, eq=False)
class PosteriorState:
    """One target's, or a classifier's. It is saved under these names, and holds no rows of X."""

    origin: Origin
    raw: Array  # the mode in the user's own columns, with a row for each score
    theta: Array  # the mode about the origin
    gradient: Array | None = None  # of the log-likelihood; None where it is minus the prior's
    # The information at unit dispersion, in one of three forms.
    matrix: Array | None = None
    root: Array | None = None
    levels: LevelsMatrix | None = None
    diagonal: bool = False  # whether the information has lost its correlations

    priors: list[AppliedPrior]
    column_scales: Array | None = None  # the standard deviations that `autoscale` divides by
    walk_totals: dict[int, float] = field(default_factory=dict)  # as `PriorBlocks.totals`
    learned: Learned | None = None
    learned_smooths: tuple[int, ...] = ()  # priors whose scales were learned, but count as known
    integrated: bool = False  # whether it maximises the integrated likelihood, and not the joint

    flaw: Flaw | None = None  # why there is no posterior
    weights_need_type: bool = False  # whether the dispersion rests on weights of unknown meaning
    converged: bool = True

    dispersion: float
    parameter: float | None  # the likelihood's dispersion, shape or scale, as a variance
    df: float  # of the dispersion; infinite if that was given
    misfit: float = np.nan  # minus twice the log-likelihood at unit dispersion
    pearson: float = np.nan  # the numerator of the dispersion
    n_observations: float = np.inf  # from which it was estimated; infinite if it was given
    column_moments: ColumnMoments | None = None
    goodness: dict[str, float] = field(default_factory=dict)

    @property
    def estimates(self) -> Array:
        """The `raw` coefficients in theta's order."""
        return self.origin.layout.flat(self.raw)


def state_of(fit: Fit, labels: bool) -> PosteriorState:
    """Arrays are referred to, not copied. y is `labels` if the model is a classifier."""
    mode, data = fit.mode, fit.mode.regression.data
    log_likelihood, penalty = mode.objective
    dispersion, df, _ = fit.dispersion
    origin, theta, hessian = log_likelihood.origin, mode.point.theta, mode.information
    # At a smooth mode it is the prior's gradient reversed, which saves a pass over the rows.
    gradient = None if penalty.smooth else mode.point.gradient
    root = levels = None
    if isinstance(gram := hessian.by_levels, LevelsGram):  # which is sparse until it is centred
        move = Origin(origin.layout, gram.shift[origin.intercept :])
        origin = origin._replace(shift=origin.shift - move.shift)
        theta = move.moved(theta)
        gradient = None if gradient is None else move.raw_gradient(gradient)
        arrays = gram.raw.data, gram.raw.indices, gram.raw.indptr
        levels = LevelsMatrix(*arrays, gram.levels.start, gram.levels.stop)
    else:
        root = mode.root
    if origin.layout.n_scores == 1 and origin.layout.anchor == 0:  # no shift makes a difference
        origin = origin._replace(shift=0 * origin.shift)
    misfit = -2 * (mode.point if mode.regression.earlier else mode.data_point).value
    moments = data.column_moments()
    learned_groups = fit.chosen.learned.members if fit.chosen.learned else []
    by_pearson = df < np.inf and not log_likelihood.quadratic
    return PosteriorState(
        origin=origin,
        raw=mode.raw,
        theta=theta,
        gradient=gradient,
        matrix=hessian.matrix if root is None and levels is None else None,
        root=root,
        levels=levels,
        priors=[AppliedPrior(*item[1:]) for item in fit.prior_blocks.items],
        column_scales=fit.prior_blocks.spread,
        walk_totals=fit.prior_blocks.totals,
        learned=fit.chosen.learned and fit.chosen.learned.without(fit.prior_blocks.splines),
        learned_smooths=tuple(k for k in fit.prior_blocks.splines if [k] in learned_groups),
        integrated=fit.chosen.mode is not None,
        flaw=_flaw_of(fit),
        converged=fit.status is Status.CONVERGED,
        dispersion=dispersion,
        parameter=fit.likelihood.parameter.variance,
        df=df,
        misfit=misfit,
        pearson=mode.estimating_sums[0] if by_pearson else misfit,
        n_observations=data.count if df < np.inf else np.inf,
        column_moments=ColumnMoments(*moments) if moments else None,
        goodness=goodness_of_fit(fit, labels),
    )


def _flaw_of(fit: Fit) -> Flaw | None:
    if fit.status is Status.UNBOUNDED:
        return "separated"
    if fit.status is Status.COLLAPSED:
        return "collapsed"
    if not fit.dispersion.known:
        return "no_df"
    return "overflow" if fit.dispersion.value == np.inf else None
