"""The posterior of one target, or of a classifier, worked out from what its fit left."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import ndtri, stdtrit

from mapreg._caching import cached_property
from mapreg._fit.posterior_prior import PosteriorPrior, gaussian
from mapreg._linalg.covariance import Covariance
from mapreg._linalg.factors import inverse_root
from mapreg._linalg.hessian import DenseHessian, Hessian
from mapreg._linalg.schur import FEWER_TIES, LevelsGram
from mapreg._objective.jeffreys import WithJeffreys
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.log_posterior import LogPosterior
from mapreg._planner.costs import require_few_tied, require_memory
from mapreg._posterior.propagation import (
    LocalLikelihood,
    Propagated,
    Sites,
    propagate,
)
from mapreg._posterior.state import (
    FLAWS,
    NO_WEIGHT_TYPE,
    PosteriorState,
)
from mapreg._posterior.tilted import Factors, Tilted
from mapreg._priors.groups import Groups
from mapreg._priors.prior_blocks import PriorBlock, PriorBlocks
from mapreg._typing import Array


class Marginals:
    """One state's posterior. It keeps the fit's shifted coordinates until the last step.

    The sites of the `rows` take the place of the Laplace approximation.
    """

    def __init__(self, state: PosteriorState, names: list[str], rows: Sites | None = None) -> None:
        self.state = state
        self.names, self.rows = names, rows
        self.origin = state.origin
        self.layout = layout = state.origin.layout
        self.shape = layout.shape
        items = [PriorBlock(None, *parts) for parts in state.priors]
        self.prior_blocks = PriorBlocks(
            items, len(self.origin.shift), True, state.column_scales, {}, state.walk_totals
        )
        self.penalty = penalty = self.prior_blocks.penalty(layout)
        self.separated = state.flaw == "separated"
        self.fixed = penalty.lower == penalty.upper
        # Under a softmax these columns' coefficients can all move together, so they sum to zero.
        self.unidentified = layout.table(penalty.unconstrained)[0] & layout.shift_invariant

    @cached_property
    def information(self) -> Hessian:
        """The Hessian of minus the log-likelihood, at unit dispersion."""
        state = self.state
        if not state.levels:
            return DenseHessian(state.matrix, state.root)
        *arrays, start, stop = state.levels
        raw = sparse.csr_array(tuple(arrays), shape=(self.fixed.size,) * 2)
        return LevelsGram(raw, np.zeros(self.fixed.size), slice(start, stop))

    @cached_property
    def hessian(self) -> Hessian:
        """The information, plus the dispersion times the coupling of any joint Gaussian prior."""
        coupling = self.penalty.coupling
        information = self.information
        by_levels = isinstance(information, LevelsGram)
        n_dense = (
            len(information.others) if isinstance(information, LevelsGram) else self.fixed.size
        )
        if coupling:
            n_tied = coupling.n_spread if by_levels else len(coupling.tied)
            require_few_tied("The posterior", n_tied, n_dense, FEWER_TIES)
        if not information.wide:
            require_memory("The posterior", n_dense, "Use fewer columns or levels.")
        return information.plus(coupling and coupling.scaled(self.state.dispersion))

    @cached_property
    def groups(self) -> Groups | None:
        """The groups of a group lasso. None under a bound, where its members count separately."""
        groups = self.penalty.groups
        bounded = np.isfinite(self.penalty.lower)
        if groups is None or bounded[groups.labels > 0].all():
            return None
        return groups

    def objective(self, log_likelihood: LogLikelihood) -> LogPosterior:
        """The log-posterior of some rows under these priors, times the dispersion."""
        if self.prior_blocks.jeffreys:
            log_likelihood = WithJeffreys(log_likelihood, self.fixed)
        return LogPosterior(log_likelihood, self.penalty.times(self.state.dispersion))

    def _factors(self, chosen: Array) -> list[Factors]:
        """The priors of the chosen coefficients, family by family."""
        penalty, factors = self.penalty, []
        for block in self.prior_blocks.items:
            index = self.layout.places(block.columns)
            scales = np.zeros(self.shape[1])
            scales[block.columns + self.layout.intercept] = self.prior_blocks.scales(block)
            scale = scales[self.layout.columns_of(index[chosen[index]])]
            if len(index := index[chosen[index]]):
                mean, lower, upper = penalty.mean[index], penalty.lower[index], penalty.upper[index]
                scale = block.prior._separable_scale(scale)
                factors.append(Factors(block.prior, index, mean, scale, lower, upper))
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
        for priors in self.factors:
            precision[priors.places] = priors.scale**-2.0 + 12 / (priors.upper - priors.lower) ** 2
        if self.groups:
            sizes = np.bincount(self.groups.labels, minlength=len(self.groups.weights))
            precision += (self.groups.weights**2 / (sizes + 1))[self.groups.labels]
        return precision

    @cached_property
    def solution(self) -> Propagated:
        return self.anchored._replace(covariance=self.centred(self.anchored.covariance))

    def centred(self, covariance: Covariance) -> Covariance:
        """The covariance after each walk's level, which no data sees, moves to the intercept."""
        return covariance.centred(*self.walk_levels) if self.prior_blocks.totals else covariance

    @cached_property
    def walk_levels(self) -> Array:
        """For each walk and score: the move of theta that raises its level, and its mean."""
        layout = self.layout
        moves, means = [], []
        for number, total in self.prior_blocks.totals.items():
            columns = self.prior_blocks.items[number].columns
            for places in layout.places(columns).reshape(-1, len(columns)):
                walk = np.zeros(layout.size)
                walk[places] = 1
                raw = self.origin.table(walk)
                raw[raw.any(axis=1), 0] -= total
                moves.append(self.origin._replace(level=0.0).from_raw(raw))
                means.append(walk / len(columns))
        return np.reshape([moves, means], (2, len(moves), layout.size))

    @cached_property
    def anchored(self) -> Propagated:
        """The solution in which a walk's level has the prior of one of its steps."""
        state = self.state
        precision = self._first_precision()
        self._require_weight_type()
        if not self.separated:
            self._require_identified(np.flatnonzero(precision == 0))
        if state.flaw:
            raise ValueError(FLAWS[state.flaw])
        theta = state.theta
        variance = state.dispersion
        df = state.df
        pull = self.penalty.gradient(theta)
        if not (self.factors or self.groups or self.rows):
            covariance = Covariance.of(self.hessian, precision * variance, variance)
            return Propagated(
                theta, covariance, precision, variance, df, [], pull, self.information
            )
        gradient = -pull * variance if state.gradient is None else state.gradient
        likelihood = LocalLikelihood(
            theta, gradient, self.information, variance, state.pearson, state.n_observations
        )
        coupling = self.penalty.coupling
        return propagate(likelihood, precision, coupling, self.factors, self.groups, self.rows)

    def _require_weight_type(self) -> None:
        if self.state.weights_need_type:
            raise ValueError(NO_WEIGHT_TYPE)

    def _require_identified(self, flat: Array) -> None:
        if not len(flat):
            return
        hessian = self.hessian.restricted(flat)
        rank = hessian.factor(np.zeros(len(flat))).rank
        if rank == len(flat):
            return
        # For a random move, move - pinv(H) @ H @ move lies in the null space of H.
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
            * bool(self.state.flaw)
        )

    def as_prior(self) -> PosteriorPrior:
        """The Gaussian with this posterior's mean and precision, which may be singular."""
        self._require_weight_type()
        if self.factors or self.groups or self.state.flaw:
            mean, _, sites, variance, *_ = self.solution
        else:
            mean = self.state.theta
            sites = self.penalty.precision
            variance = self.state.dispersion
        matrix = (
            gaussian(self.origin, mean, self.hessian.matrix / variance).without_anchors().matrix
        )
        firm = 1e12 * np.where(matrix.diagonal() > 0, matrix.diagonal(), 1)
        density = gaussian(
            self.origin, mean.copy(), matrix + np.diag(np.where(self.fixed, firm, sites))
        )
        return PosteriorPrior(
            density, self.state.dispersion, self.state.df, self.state.parameter or 0.0
        )

    @cached_property
    def centring(self) -> Any:
        """The sparse matrix that makes a softmax's contrasts sum to zero."""
        n_scores = self.shape[0]
        centring = sparse.eye_array(self.fixed.size, format="csr")
        if self.layout.shift_invariant:
            common = np.full((n_scores, n_scores), 1 / n_scores)
            centring = centring - sparse.kron(common, sparse.diags_array(1.0 * self.unidentified))
        return sparse.csr_array(centring)

    @cached_property
    def axes(self) -> Any:
        """Sparse rows that turn a change of theta into those of the user's own coefficients."""
        return sparse.csr_array(self.centring @ self.origin.jacobian())

    def raw(self, theta: Array) -> Array:
        """Each row of `theta` in the user's own coordinates."""
        raw = self.state.estimates + (theta - self.state.theta) @ self.axes.T
        return self.penalty.clip(raw)

    @cached_property
    def mean(self) -> Array:
        if self.state.weights_need_type and not (self.factors or self.groups):
            return self.state.estimates.copy()  # the mode, which needs no spread
        mean = self.solution.mean.copy()
        for tilted in self.solution.marginals:
            mean[tilted.factors.places] = tilted.centre + tilted.offset
        return np.asarray(self.raw(mean[None])[0])

    @property
    def covariance(self) -> Array:
        """In the user's own coordinates."""
        root = self.axes @ self.solution.covariance.root
        return np.asarray(root @ root.T)

    @cached_property
    def std_error(self) -> Array:
        width = self.solution.covariance.widths_of(self.axes)
        for tilted in self.solution.marginals:
            width[tilted.factors.places] = tilted.width
        return width

    @cached_property
    def df(self) -> float:
        """Student's degrees of freedom: how firmly the residuals fix the noise.

        With R the identity less the hat matrix, they are tr(R)**2 / tr(R @ R), by Satterthwaite's
        rule. That is the classical count under flat priors. Unlike tr(R), it does not fall
        to nothing when a ridge has more columns than rows. Under a joint Gaussian prior, or with
        thousands of levels, they are tr(R).
        """
        _, covariance, precision, variance, df, *_ = self.solution
        held = (precision > 0) & ~self.fixed
        if self.penalty.coupling or self.state.levels:
            df = self.state.df
        elif df < np.inf and held.any():
            # The eigenvalues of R, from the rows if they are few and else from the coefficients.
            if self.hessian.wide:
                seen = covariance.whitened(self.hessian.root())
                n_flat = 0
                shares = (1 - np.linalg.eigvalsh(seen @ seen.T) / variance).clip(0)
            else:
                pulls = covariance.root[held] * np.sqrt(precision[held])[:, None]
                shares = np.linalg.eigvalsh(pulls @ pulls.T)
                n_flat = int(np.count_nonzero(precision == 0))
            shares = shares[shares < 1 - 1e-10]
            spare = self.state.n_observations - n_flat - len(shares)
            df = spare + shares.sum()
            if df > 0:
                df *= df / max(spare + shares @ shares, df**2 / self.state.n_observations)
        if not df > 0:
            raise ValueError(FLAWS["no_df"])
        return float(df)

    def prior_interval(self, level: float, chosen: Array) -> Array:
        """The lower and upper ends of the `chosen` priors. A flat prior's ends are its bounds."""
        ends = np.array([self.penalty.lower, self.penalty.upper])
        quantile = t_quantile(np.inf, level)
        for priors in self._factors(chosen & ~self.penalty.flat & ~self.fixed):
            if np.isinf(priors.scale).all():  # a joint prior, which comes below
                continue
            if (
                priors.family._normal_scale(1.0) is not None
                and np.isinf([priors.lower, priors.upper]).all()
            ):
                ends[:, priors.places] = priors.mean + np.outer([-quantile, quantile], priors.scale)
                continue
            zeros = np.zeros(len(priors.places))
            alone = Tilted(
                priors, priors.mean.clip(priors.lower, priors.upper), zeros, zeros, priors.scale
            )
            ends[:, priors.places] = alone.quantiles(np.outer([-1, 1], zeros + quantile))
        for block in self.prior_blocks.items:
            variances = block.prior._joint_variances(block.kept)
            if variances is not None and np.isfinite(variances).all():
                reach = quantile * variances**0.5
                places = self.layout.places(block.columns).reshape(-1, len(reach) or 1)
                ends[:, places] = block.values("mean") + np.outer([-1, 1], reach)[:, None]
        return ends

    def draws(self, n: int, random: Any) -> Array:
        """Draws of theta, with the Gaussian's dependence and each coefficient's own marginal."""
        mean, covariance, *_ = self.solution
        away = covariance.draws(random.standard_normal((n, covariance.factor.n_normals)))
        theta = mean + away
        for tilted in self.solution.marginals:
            index = tilted.factors.places
            theta[:, index] = tilted.quantiles(away[:, index] / covariance.widths[index])
        return np.asarray(theta)


def t_quantile(df: Any, level: float) -> Any:
    """How many standard errors a central interval reaches on each side."""
    tail = (1 - level) / 2
    return -np.where(df < np.inf, stdtrit(np.minimum(df, 1e300), tail), ndtri(tail))[()]
