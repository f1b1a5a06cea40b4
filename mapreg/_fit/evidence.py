"""Learn the scales of Gaussian priors, and the noise, by maximising the evidence (MacKay 1992)."""

from dataclasses import replace
from math import exp, log
from typing import NamedTuple

import numpy as np

from mapreg._fit.evidence_surface import (
    Evaluation,
    EvidenceSurface,
    centred_diagonal,
    precisions_of,
    with_precisions,
)
from mapreg._fit.mode import Regression
from mapreg._fit.result import Hyperparameters, Learned
from mapreg._fit.ridge_evidence import FAINT, SPENT, least_noise, ridge_peak
from mapreg._linalg.factors import inverse_root
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.log_posterior import LogPosterior
from mapreg._planner.costs import (
    MAX_MATRIX_SIDE,
    MAX_SPECTRUM_SIDE,
    require_few_tied,
    require_memory,
)
from mapreg._planner.plan import Inexactness
from mapreg._priors.penalty import FIXED_PRECISION, Penalty
from mapreg._priors.prior_blocks import PriorBlock, PriorBlocks
from mapreg._priors.strength import Strength
from mapreg._progress import Meter
from mapreg._solvers import Settings, Status, maximise
from mapreg._typing import Array

MAX_STEPS = 100
STRIDE = 4.0  # the longest step in a log-variance
LEVEL = 1e-8  # a slope of the log-evidence at which a shrinking variance counts as zero
# Separated classes can raise the evidence for ever, so a prior's variance stops at WIDEST times the
# null loss over a column's curvature. If the classes overlap, the limit is FURTHER times that.
WIDEST = 1e2
FURTHER = 1e4
STIFFEST = 1e20  # a walk's precision over the data's, past which its steps are lost in rounding
UNEVEN = 10.0  # the log of a ratio of columns' variances at which the evidence has several peaks
ADVICE = (
    "Choose the scale with MAPLinearRegressionCV, MAPLogisticRegressionCV or MAPRegressionCV "
    "instead."
)


class Noise(NamedTuple):
    """A likelihood's noise variance. The defaults suit a likelihood that has no noise."""

    variance: float = 1.0  # where a search starts, if it is `free`
    free: bool = False
    weight: float = 0.0


class Unknowns:
    """The scales to be learned: one for each entry that asks, and one that the tuned ones share."""

    def __init__(self, stated: PriorBlocks, strength: Strength, weight: float) -> None:
        scale = strength.prior_scale
        self.stated = stated
        items = list(enumerate(stated.items))
        self.members = [[k] for k, block in items if block.learned]
        tuned = [k for k, block in items if block.tuned]
        if isinstance(scale, str) and tuned:
            self.members.append(tuned)
        self.relative = tuned if scale is None else []
        asking = {k for members in self.members for k in members}
        for k, block in items:
            require_gaussian(block, k in asking)
        if stated.flat:
            raise ValueError(
                "A flat prior has no scale for the evidence to choose, nor for "
                "MAPLinearRegressionCV, MAPLogisticRegressionCV or MAPRegressionCV; and Fixed is "
                "flat. Use a Gaussian prior."
            )
        self.unit = strength.applied(self.filled(np.ones(len(self.members))), 1.0, weight)

    def filled(self, scales: Array) -> PriorBlocks:
        """The priors with these scales; any other tuned ones are left to the caller."""
        pairs = zip(self.members, scales, strict=True)
        return self.stated.with_scales({k: float(scale) for group, scale in pairs for k in group})

    def learned(self, information: Array) -> Learned:
        return Learned(self.members, self.relative, information)

    def mask(self, members: list[int], log_likelihood: LogLikelihood) -> Array:
        """A mask of these priors' terms: the coefficients, and then the rows of the coupling."""
        layout = log_likelihood.layout
        mask = np.zeros(layout.size, dtype=bool)
        couplings = self.unit.couplings(layout)
        for block in (self.stated.items[k] for k in members):
            mask[layout.places(block.columns)] = block.prior._separable_scale(1.0) < np.inf
        rows = (np.full(len(coupling.weights), k in members) for k, coupling in couplings.items())
        return np.concatenate([mask, *rows])


def require_gaussian(block: PriorBlock, asking: bool) -> None:
    prior = block.prior
    where = "" if block.key is None else f" for {block.key!r}"
    if not prior._suits_evidence:
        raise ValueError(
            f"The evidence needs Gaussian or flat priors, but the prior{where} is "
            f"{type(prior).__name__}. {ADVICE}"
        )
    if asking and (prior.lower is not None or prior.upper is not None):
        raise ValueError(
            f"The evidence cannot choose the scale of the prior{where}, because it has bounds "
            f"(positive=True sets one). {ADVICE}"
        )


def maximise_evidence(
    regression: Regression, stated: PriorBlocks, strength: Strength
) -> Hyperparameters:
    """The scales that ask to be learned, and the noise unless it is given."""
    data = regression.data
    log_likelihood = regression.log_likelihood
    unknowns = Unknowns(stated, strength, regression.data.weight)
    given = data.likelihood.parameter.dispersion
    penalty = unknowns.unit.penalty(log_likelihood.layout)
    if not log_likelihood.quadratic:
        return by_newton(regression, unknowns, penalty, Noise(given or 1.0))
    if len(unknowns.members) == 1 and penalty.smooth and penalty.separable:
        alone = not penalty.precision[~unknowns.mask(unknowns.members[0], log_likelihood)].any()
        # A few factors of a large square matrix cost less than its eigenvectors.
        few_rows = data.wide and log_likelihood.size.n_rows <= MAX_SPECTRUM_SIDE
        if alone and (log_likelihood.plan.spectrum or few_rows):
            peak, regression = ridge_peak(
                regression, penalty, lambda ridge: ridge.over_scale(given)
            )
            scale, variance, known, value, information = peak
            prior_blocks = unknowns.filled(np.array([scale]))
            learned = unknowns.learned(information)
            return Hyperparameters(
                regression, prior_blocks, variance, known, log_evidence=value, learned=learned
            )
    total = data.total_variance(regression.target)
    noise = Noise(given or total, given is None, data.count)
    found = by_newton(regression, unknowns, penalty, noise)
    faint = found.dispersion < FAINT * total and data.moments
    if sharper := faint and regression.by_qr(Inexactness.SERIOUS):
        return by_newton(sharper, unknowns, penalty, noise)
    return found


def by_newton(
    regression: Regression, unknowns: Unknowns, bounded: Penalty, noise: Noise
) -> Hyperparameters:
    """Maximise the evidence by Newton's method in the log-variances.

    `bounded` is the penalty with every unknown scale at one. A coefficient that ends on a bound is
    held there, and the scales are learned again.
    """
    log_likelihood = regression.log_likelihood
    settings = regression.settings
    n_free = len(unknowns.members)
    size = LogPosterior(log_likelihood, bounded).size
    n_dense = len(bounded.mean) - size.n_levels * size.by_levels
    if not log_likelihood.size.factorable:
        raise ValueError(
            f"The evidence needs a factor of the Hessian, which is limited to {MAX_MATRIX_SIDE:,} "
            "coefficients unless the rows are few. With one score, the levels of the largest "
            "category column do not count. This model has "
            f"{n_dense:,}. {ADVICE}"
        )
    if not size.factorable:
        require_few_tied("The evidence", size.n_tied, n_dense, ADVICE)
    if not size.wide:
        require_memory("The evidence", n_dense, ADVICE)
    masks = [unknowns.mask(members, log_likelihood) for members in unknowns.members]
    relative = unknowns.mask(unknowns.relative, log_likelihood)
    given = (precisions_of(bounded) > 0) & ~np.any([*masks, relative], axis=0)
    endless = np.full(len(bounded.mean), np.inf)
    inactive = bounded.fixed
    unbounded = replace(bounded, lower=-endless, upper=endless)
    penalty = _holding(unbounded, inactive, bounded.mean)
    for _ in range(5):
        held = np.pad(inactive, (0, len(given) - len(inactive)))
        groups = np.array([*masks, *[given & ~held] * bool(given.any())], dtype=float)
        groups = groups.reshape(-1, len(given))
        surface = EvidenceSurface(log_likelihood, penalty, groups, noise.weight)
        here, status, known, information = _search(surface, n_free, noise, settings)
        if bounded.smooth:
            break
        ridge = np.where(held, precisions_of(bounded) * np.exp(here.place[-1] * given), here.ridge)
        objective = LogPosterior(log_likelihood, with_precisions(bounded, ridge))
        theta = maximise(objective, here.point.theta, Settings()).point.theta
        if np.array_equal(bounded.inactive(theta), inactive):
            break
        inactive = bounded.inactive(theta)
        penalty = _holding(unbounded, inactive, theta)
    variance = exp(here.place[-1]) if noise.free else noise.variance
    prior_blocks = unknowns.filled(np.exp(here.place[:n_free] / 2))
    start = None if log_likelihood.quadratic else log_likelihood.origin.to_raw(here.point.theta)
    free = np.append(np.arange(n_free), np.full(int(noise.free), -1))
    learned = unknowns.learned(information[np.ix_(free, free)])
    return Hyperparameters(
        regression, prior_blocks, variance, known, start, status, here.value, learned=learned
    )


def _holding(penalty: Penalty, inactive: Array, theta: Array) -> Penalty:
    mean = np.where(inactive, theta, penalty.mean)
    mean = mean if penalty.coupling is None else np.where(penalty.precision > 0, mean, penalty.mean)
    return replace(
        penalty, mean=mean, precision=np.where(inactive, FIXED_PRECISION, penalty.precision)
    )


def _search(
    surface: EvidenceSurface, n_free: int, noise: Noise, settings: Settings
) -> tuple[Evaluation, Status, bool, Array]:
    """Climb over the first `n_free` variances and a free noise.

    Also say if the noise can be told, and give the information about them all.
    """
    log_likelihood = surface.log_likelihood
    groups = surface.groups[:n_free]
    held = surface.held
    count = noise.weight - (len(surface.unit.mean) - np.count_nonzero(held))
    size = len(surface.groups) + 1
    free = np.append(np.arange(size - 1) < n_free, noise.free and count > SPENT)
    # What the data knows of each coefficient, against what its unit prior does.
    diagonal = centred_diagonal(log_likelihood, surface.first_hessian)
    pulls = surface.centre.gradient
    pulls = (pulls * inverse_root(diagonal)) ** 2
    diagonal = surface.by_term(diagonal)
    pulls = surface.by_term(pulls)
    ratios = diagonal / np.where(held, surface.precisions, np.inf)
    least = np.where(groups * ratios > 0, ratios, np.inf).min(axis=1)
    seen = least < np.inf
    place = np.zeros(size)
    low = np.full(size, -np.inf)
    high = np.full(size, np.inf)
    place[-1] = log(noise.variance)
    low[-1] = place[-1] + log(100 * least_noise(log_likelihood))  # or the ridge is lost in rounding
    # Start from what each column would explain on its own, beyond what chance does.
    chance = np.count_nonzero(groups * ratios, axis=1) * noise.variance
    explained = groups @ pulls
    excess = np.maximum(explained - chance, chance / 10)
    place[:n_free][seen] = np.log(excess[seen] / (groups @ ratios)[seen])
    if surface.unit.coupling is not None:
        most = (groups * ratios).max(axis=1)
        low[:n_free][seen] = np.log(noise.variance / STIFFEST / most[seen])
    if not log_likelihood.quadratic:
        high[:n_free][seen] = np.log(WIDEST * log_likelihood.null.loss / least[seen])
    free[:n_free] &= seen
    if seen.any() and log_likelihood.plan.matrix_at is Inexactness.SLIGHT:
        span = np.log((groups @ ratios)[seen] / least[seen]).max()
        # The levels of a category share their units, so a scale for them has one peak.
        by_levels = log_likelihood.size.by_levels and n_free > 1
        shifts = np.outer([0] if by_levels else np.arange(-6, span + 7, 2), np.append(free[:-1], 0))
        if log_likelihood.quadratic or span < UNEVEN + log(len(held)):
            rough = np.array([surface.rough(place + shift, count * free[-1]) for shift in shifts])
        else:  # peaks far apart are too much for one quadratic model to rank
            rough = np.array([(surface.at(np.minimum(place + s, high)).value, 0) for s in shifts])
        best = rough[:, 0].argmax()
        place += shifts[best] + rough[best, 1] * free
    here, status, information = _newton(surface, np.minimum(place, high), free, low, high, settings)
    separated = log_likelihood.loss(here.point.value) <= log(2) * noise.variance
    if (here.place >= high).any() and not separated:
        # A user's own likelihood has scores in unknown units.
        further = log(FURTHER) * (1 if log_likelihood.likelihood.nonpositive else 4)
        high += further
        here, status, information = _newton(surface, here.place, free, low, high, settings)
    known = not noise.free or (
        bool(free[-1]) and noise.weight - here.factor.rank + surface.shrinkage(here).sum() > SPENT
    )
    return here, status, known, information


def _newton(
    surface: EvidenceSurface, place: Array, free: Array, low: Array, high: Array, settings: Settings
) -> tuple[Evaluation, Status, Array]:
    here = surface.at(place)
    exact = surface.log_likelihood.quadratic
    last_length = np.inf
    last = None
    information = np.zeros((len(place),) * 2)
    meter = Meter(settings.verbose, "evidence step")
    for _ in range(MAX_STEPS):
        if not free.any():
            return here, Status.CONVERGED, information
        gradient, hessian = surface.derivatives(here)
        place = here.place
        value = here.value
        information = -hessian
        # Towards zero the evidence levels off as -exp(place), where Newton's steps only creep.
        bends = abs(hessian.diagonal())
        fading = abs(hessian.diagonal() - gradient) < -gradient / 50
        fading |= (bends < 1e-5) & (bends < -10 * gradient)  # too faint for a finer test
        stuck = np.where(gradient < 0, place <= low, place >= high)
        moving = free & ~stuck & ((abs(gradient) > LEVEL) | (bends > 10 * LEVEL))
        if not exact and last is not None and last_length < 0.5:
            hessian = _with_secant(hessian, place - last[0], gradient - last[1])
        step = np.where(moving & fading, -STRIDE, 0)
        moving &= ~fading
        step[moving] = _uphill(gradient[moving], hessian[np.ix_(moving, moving)])
        length = float(abs(step).max())
        last = (place, gradient)
        increase = float(gradient @ step)
        meter(f"unnormalised log-evidence {value:.12g}, log-variances move by {length:.1e}")
        if length < 1e-10 or (length > last_length and increase < 1e-12):  # the rest is rounding
            return here, Status.CONVERGED, information
        rounding = 1e-12 * (abs(value) + surface.weight + 1)
        for halving in range(12):
            del here  # it holds a factor
            here = surface.at(np.clip(place + step / 2**halving, low, high))
            if here.value >= value - rounding or length < 1e-4:
                break
        else:
            status = Status.CONVERGED if increase < 1e-5 else Status.STALLED
            return surface.at(place), status, information
        if exact and length < 1e-6:  # the next step would be about its square
            return here, Status.CONVERGED, information
        last_length = length
    return here, Status.CONVERGED if increase < 1e-7 else Status.OUT_OF_ITERATIONS, information


def _with_secant(hessian: Array, step: Array, change: Array) -> Array:
    """The nearest symmetric matrix that turns the last step into the gradient's change."""
    miss = change - hessian @ step
    unit = abs(hessian.diagonal()) * step
    unit /= unit @ step or 1
    half = np.outer(miss - (miss @ step) * unit / 2, unit)
    return np.asarray(hessian + half + half.T)


def _uphill(gradient: Array, hessian: Array) -> Array:
    """Newton's step, turned uphill where the surface is not concave, and at most a stride."""
    units = np.maximum(np.maximum(abs(hessian.diagonal()), abs(gradient) / STRIDE), 1e-300) ** -0.5
    values, vectors = np.linalg.eigh(hessian * units * units[:, None])
    along = (gradient * units) @ vectors
    # A direction without curvature or slope, such as two groups with equal columns, is left alone.
    along[(abs(values) < 1e-7) & (abs(along) < 1e-7)] = 0
    step: Array = units * (vectors @ (along / np.maximum(abs(values), 1e-7)))
    return step * min(STRIDE / abs(step).max(initial=1e-300), 1)
