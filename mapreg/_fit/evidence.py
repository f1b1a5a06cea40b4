"""Learn the scales of Gaussian priors, and the noise, by maximising the evidence (MacKay 1992)."""

from dataclasses import replace
from math import exp, log
from typing import NamedTuple

import numpy as np

from mapreg._fit.covariances import is_singular, learned_covariance
from mapreg._fit.evidence_surface import (
    STRIDE,
    Evaluation,
    EvidenceSurface,
    centred_diagonal,
    precisions_of,
)
from mapreg._fit.mode import Regression
from mapreg._fit.result import Hyperparameters, Learned
from mapreg._fit.ridge_evidence import FAINT, SPENT, least_noise, ridge_peak
from mapreg._fit.unknowns import ADVICE, Unknowns
from mapreg._linalg.factors import inverse_root
from mapreg._objective.log_likelihood import Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._planner.costs import (
    MAX_MATRIX_SIDE,
    MAX_SPECTRUM_SIDE,
    require_few_tied,
    require_memory,
)
from mapreg._planner.plan import Inexactness
from mapreg._priors.penalty import FIXED_PRECISION, Penalty
from mapreg._priors.prior_blocks import PriorBlocks
from mapreg._priors.strength import Strength
from mapreg._progress import Meter
from mapreg._solvers import Settings, Status, maximise
from mapreg._solvers.convergence import may_diverge
from mapreg._typing import Array

MAX_STEPS = 100
LEVEL = 1e-8  # a slope of the log-evidence at which a shrinking variance counts as zero
# Separated classes can raise the evidence for ever, so a prior's variance stops at WIDEST times the
# null loss over a column's curvature. If the classes overlap, the limit is FURTHER times that.
WIDEST = 1e2
FURTHER = 1e4
STIFFEST = 1e20  # a walk's precision over the data's, past which its steps are lost in rounding
# A smooth counts as a straight line when its first bend keeps STRAIGHT of a degree of freedom. With
# k coefficients that bend's squared differences sum to (SMOOTHEST / k)**4. At the other end, its
# precision stops at UNPENALISED times the data's. Beyond these its equations only lose digits.
STRAIGHT, SMOOTHEST, UNPENALISED = 1e-3, 4.73, 1e-6
UNEVEN = 10.0  # the log of a ratio of columns' variances at which the evidence has several peaks
MAX_TURNS = 5  # of the bases of singular covariances
WEAK = 100.0  # times the variance that counts as zero, under which a basis is worth turning
FADED = 12.0  # a log-variance this far under its first guess is as good as zero
MAX_ROUNDS = 30  # of bounds that are met, and of stand-ins for priors that are not Gaussian
SATURATED = 15.0  # a score's distance from the null model's
SETTLED = 1e-8  # a rise of the log-evidence that is not worth a further round


class Noise(NamedTuple):
    """A likelihood's noise variance. The defaults suit a likelihood that has no noise."""

    variance: float = 1.0  # where a search starts, if it is `free`
    free: bool = False
    weight: float = 0.0


class Bounds(NamedTuple):
    """On a place of the evidence. Those that are `relative` bound a variance over the noise's."""

    low: Array
    high: Array
    relative: Array

    def clip(self, place: Array) -> Array:
        shift = self.relative * place[-1]
        return np.asarray(np.clip(place, self.low + shift, self.high + shift))

    def blocks(self, place: Array, gradient: Array) -> Array:
        """Whether each is at its bound, or was before the noise last moved a little."""
        place, slack = place - self.relative * place[-1], 0.01 * self.relative
        at_low, at_high = place <= self.low + slack, place >= self.high - slack
        return np.asarray(np.where(gradient < 0, at_low, at_high))


def maximise_evidence(
    regression: Regression, stated: PriorBlocks, strength: Strength
) -> Hyperparameters:
    """The scales that ask to be learned, and the noise unless it is given."""
    data = regression.data
    log_likelihood = regression.log_likelihood
    given = data.likelihood.parameter.dispersion
    total = data.total_variance(regression.target) if log_likelihood.quadratic else 1.0
    unknowns = Unknowns(stated, strength, data.weight, given or total)
    penalty = unknowns.unit.penalty(log_likelihood.layout)
    if not log_likelihood.quadratic:
        return by_newton(regression, unknowns, penalty, Noise(given or 1.0))
    if (
        len(unknowns.members) == 1
        and penalty.smooth
        and penalty.separable
        and not unknowns.approximated
    ):
        alone = not penalty.precision[~unknowns.mask(unknowns.members[0], log_likelihood)].any()
        # A few factors of a large square matrix cost less than its eigenvectors.
        few_rows = data.wide and log_likelihood.size.n_rows <= MAX_SPECTRUM_SIDE
        if alone and (log_likelihood.plan.spectrum or few_rows):
            peak, regression = ridge_peak(
                regression, penalty, lambda ridge: ridge.over_scale(given)
            )
            scale, variance, known, value, information = peak
            prior_blocks = unknowns.filled(np.array([scale]), [])
            learned = Learned(unknowns.members, unknowns.relative, information)
            return Hyperparameters(
                regression, prior_blocks, variance, known, log_evidence=value, learned=learned
            )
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
    held there, and the scales are learned again. So they are once each prior that is not Gaussian
    has become the Gaussian with its gradient at the mode (Fan and Li 2001).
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
    relative = unknowns.mask(unknowns.relative + unknowns.correlated, log_likelihood)
    approximated = unknowns.mask(unknowns.approximated, log_likelihood)[: len(bounded.mean)]
    given = (precisions_of(bounded) > 0) & ~np.any([*masks, relative], axis=0)
    endless = np.full(len(bounded.mean), np.inf)
    inactive = bounded.fixed
    unbounded = replace(bounded, lower=-endless, upper=endless)
    penalty = _holding(unbounded, inactive, bounded.mean)
    last: Evaluation | None = None
    for _ in range(MAX_ROUNDS if unknowns.approximated else 5):
        held = np.pad(inactive, (0, len(given) - len(inactive)))
        groups = np.array([*masks, *[given & ~held] * bool(given.any())], dtype=float)
        groups = groups.reshape(-1, len(given))
        surface = EvidenceSurface(log_likelihood, penalty, groups, noise.weight, unknowns)
        start = last.place if last and unknowns.approximated else None
        here, status, known, information = _search(surface, n_free, noise, settings, start)
        variance = exp(here.place[-1]) if noise.free else noise.variance
        pairs = zip(surface.covariances, surface.spans, strict=True)
        roots = [each.root(here.place[span]) * variance**0.5 for each, span in pairs]
        prior_blocks = unknowns.filled(np.exp(here.place[:n_free] / 2), roots)
        if bounded.smooth and not unknowns.approximated:
            break
        applied = unknowns.strength.applied(prior_blocks, variance, unknowns.weight)
        exact = applied.penalty(log_likelihood.layout).times(variance)
        theta = maximise(
            LogPosterior(log_likelihood, exact), here.point.theta, Settings()
        ).point.theta
        change = here.place - last.place if last else None
        is_settled = change is not None and abs(change @ information @ change) < SETTLED
        if np.array_equal(exact.inactive(theta), inactive) and (
            is_settled or not unknowns.approximated
        ):
            break
        last = here
        inactive = exact.inactive(theta)
        stand_ins = np.where(approximated, exact.secant(theta) / variance, bounded.precision)
        penalty = _holding(replace(unbounded, precision=stand_ins), inactive, theta)
    start = _start_at(LogPosterior(log_likelihood, bounded), here.point)
    value = np.nan if unknowns.approximated else here.value  # that of the stand-ins is no use
    learned = _learned(surface, unknowns, here, information, noise, variance)
    return Hyperparameters(
        regression, prior_blocks, variance, known, start, status, value, learned=learned
    )


def _start_at(objective: LogPosterior, point: Point) -> Array | None:
    """The last ascent's start. From saturated rows it could not see that it has no end."""
    log_likelihood = objective.log_likelihood
    if log_likelihood.quadratic:
        return None
    if may_diverge(objective) is not None and (
        log_likelihood.line(point, log_likelihood.start()).score_change > SATURATED
    ):
        return None
    return log_likelihood.origin.to_raw(point.theta)


def _learned(
    surface: EvidenceSurface,
    unknowns: Unknowns,
    here: Evaluation,
    information: Array,
    noise: Noise,
    variance: float,
) -> Learned:
    free = ~surface.is_log
    free[: len(unknowns.members)] = True
    free[-1] = noise.free
    units = np.ones(len(free))
    covariances = []
    if surface.covariances:
        information = surface.observed_information(here, information, free)
    for each, span in zip(surface.covariances, surface.spans, strict=True):
        found, units[span] = learned_covariance(
            each.block, here.place[span], information.diagonal()[span], each.root
        )
        covariances.append(found._replace(nudged=found.nudged * variance**0.5))
    information = (information * units * units[:, None])[np.ix_(free, free)]
    relative = unknowns.relative + unknowns.correlated
    return Learned(unknowns.members, relative, information, None, covariances or None)


def _holding(penalty: Penalty, inactive: Array, theta: Array) -> Penalty:
    mean = np.where(inactive, theta, penalty.mean)
    mean = mean if penalty.coupling is None else np.where(penalty.precision > 0, mean, penalty.mean)
    return replace(
        penalty, mean=mean, precision=np.where(inactive, FIXED_PRECISION, penalty.precision)
    )


def _search(
    surface: EvidenceSurface, n_free: int, noise: Noise, settings: Settings, start: Array | None
) -> tuple[Evaluation, Status, bool, Array]:
    """Climb over the first `n_free` variances, any covariances and a free noise.

    Also say if the noise can be told, and give the information about them all.
    """
    log_likelihood = surface.log_likelihood
    groups = surface.groups[:n_free]
    held = surface.held
    count = noise.weight - (len(surface.unit.mean) - np.count_nonzero(held))
    size = len(surface.is_log)
    free = (np.arange(size) < n_free) | ~surface.is_log
    free[-1] = noise.free and count > SPENT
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
    bounds = Bounds(low, high, np.zeros(size, dtype=bool))
    for k, n_coefficients in surface.splines.items():
        if seen[k]:
            level = -log(ratios[groups[k] > 0].mean())
            low[k] = level + log(STRAIGHT * (SMOOTHEST / n_coefficients) ** 4)
            high[k], bounds.relative[k] = level - log(UNPENALISED), True
    free[:n_free] &= seen
    for each, entries in zip(surface.covariances, surface.spans, strict=True):
        place[entries] = each.start(surface.centre.gradient, noise.variance)
    logs = free & surface.is_log
    if start is not None:  # a variance that had faded must be able to return
        place = np.where(logs & (np.arange(size) < n_free), np.maximum(start, place - FADED), start)
    elif surface.covariances or (
        seen.any() and log_likelihood.plan.matrix_at is Inexactness.SLIGHT
    ):
        span = np.log((groups @ ratios)[seen] / least[seen]).max(initial=0)
        # The levels of a category share their units, so a scale for them has one peak.
        one_peak = (log_likelihood.size.by_levels and n_free > 1) or not seen.any()
        shifts = np.outer([0] if one_peak else np.arange(-6, span + 7, 2), np.append(logs[:-1], 0))
        if log_likelihood.quadratic or span < UNEVEN + log(len(held)):
            rough = np.array(
                [surface.rough(bounds.clip(place + s), count * free[-1]) for s in shifts]
            )
        else:  # peaks far apart are too much for one quadratic model to rank
            rough = np.array([(surface.at(bounds.clip(place + s)).value, 0) for s in shifts])
        best = rough[:, 0].argmax()
        place = bounds.clip(place + shifts[best]) + rough[best, 1] * logs
        place = (
            _with_less_noise(surface, place, count, logs, low)
            if surface.covariances and free[-1]
            else place
        )
    here, status, information = _newton(surface, bounds.clip(place), free, bounds, settings)
    for _ in range(MAX_TURNS):
        if not any(is_singular(here.place[span], WEAK) for span in surface.spans):
            break
        before = here.value
        here, status, information = _newton(surface, surface.turn(here), free, bounds, settings)
        if here.value - before < 1e-6:
            break
    separated = log_likelihood.loss(here.point.value) <= log(2) * noise.variance
    if ((here.place >= high) & ~bounds.relative).any() and not separated:
        # A user's own likelihood has scores in unknown units.
        further = log(FURTHER) * (1 if log_likelihood.likelihood.nonpositive else 4)
        high += further * ~bounds.relative
        here, status, information = _newton(surface, here.place, free, bounds, settings)
    known = not noise.free or (
        bool(free[-1]) and noise.weight - here.factor.rank + surface.shrinkage(here).sum() > SPENT
    )
    return here, status, known, information


def _with_less_noise(
    surface: EvidenceSurface, place: Array, count: float, logs: Array, low: Array
) -> Array:
    """Widen the covariances fourfold while that pays. Newton's steps would take far longer."""
    value = surface.rough(place, count)[0]
    while place[-1] > low[-1]:
        wider = np.where(surface.is_log, place, 4 * place)
        found, move = surface.rough(wider, count)
        if not found > value:
            break
        place, value = wider + move * logs, found
    return place


def _newton(
    surface: EvidenceSurface, place: Array, free: Array, bounds: Bounds, settings: Settings
) -> tuple[Evaluation, Status, Array]:
    here = surface.at(place)
    exact = surface.log_likelihood.quadratic and not surface.covariances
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
        fading &= surface.is_log
        stuck = bounds.blocks(place, gradient)
        moving = free & ~stuck & ((abs(gradient) > LEVEL) | (bends > 10 * LEVEL))
        if not exact and last is not None and last_length < 0.5:
            hessian = _with_secant(hessian, place - last[0], gradient - last[1])
        step = np.where(moving & fading, -STRIDE, 0)
        moving &= ~fading
        strides = surface.strides(place)
        step[moving] = _uphill(gradient[moving], hessian[np.ix_(moving, moving)], strides[moving])
        length = float(abs(step * STRIDE / strides).max())
        last = (place, gradient)
        increase = float(gradient @ step)
        meter(f"unnormalised log-evidence {value:.12g}, log-variances move by {length:.1e}")
        if length < 1e-10 or (length > last_length and increase < 1e-12):  # the rest is rounding
            return here, Status.CONVERGED, information
        # The average information gains digits slowly, and hardly at all near a singular F.
        if surface.covariances and increase < (1e-7 if length > last_length else 1e-11):
            return here, Status.CONVERGED, information
        rounding = 1e-12 * (abs(value) + surface.weight + 1)
        for halving in range(12):
            del here  # it holds a factor
            here = surface.at(bounds.clip(place + step / 2**halving))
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


def _uphill(gradient: Array, hessian: Array, strides: Array) -> Array:
    """Newton's step, turned uphill where the surface is not concave, and at most a stride."""
    units = np.maximum(np.maximum(abs(hessian.diagonal()), abs(gradient) / strides), 1e-300) ** -0.5
    values, vectors = np.linalg.eigh(hessian * units * units[:, None])
    along = (gradient * units) @ vectors
    # A direction without curvature or slope, such as two groups with equal columns, is left alone.
    along[(abs(values) < 1e-7) & (abs(along) < 1e-7)] = 0
    step: Array = units * (vectors @ (along / np.maximum(abs(values), 1e-7)))
    return step / max(abs(step / strides).max(initial=0), 1)
