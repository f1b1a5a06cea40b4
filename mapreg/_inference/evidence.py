"""Learn the scales of Gaussian priors, and the noise, by maximising the evidence."""

from collections.abc import Callable
from dataclasses import replace
from math import exp, log
from typing import NamedTuple, TypeVar

import numpy as np

from mapreg._inference.evidence_surface import EvidenceSurface, Site, information
from mapreg._inference.mode import Mode
from mapreg._inference.noise import SPENT
from mapreg._linalg import cost
from mapreg._linalg.factors import inverse_root
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.log_posterior import LogPosterior
from mapreg._priors.beliefs import Belief, Beliefs
from mapreg._priors.families import Flat, Gaussian
from mapreg._priors.penalty import Penalty
from mapreg._solvers import Settings, Status, maximise
from mapreg._typing import Array

MAX_STEPS = 100
STRIDE = 4.0  # the longest step in a log-variance
LEVEL = 1e-8  # a slope of the log-evidence at which a shrinking variance counts as zero
# Separated classes can raise the evidence for ever, so a variance stops at about a hundred times
# what the labels can show of one column. Where they overlap it may go further.
WIDEST, FURTHER = 1e2, 1e4
UNEVEN = 10.0  # the log of a ratio of columns' variances at which the evidence has several peaks
LEAST_NOISE = 1e-12  # of the variance of y; below it the ridge is lost in a Gram matrix's rounding
ADVICE = "Choose the scale with MAPLinearRegressionCV or MAPLogisticRegressionCV instead."

AnyMode = TypeVar("AnyMode", bound=Mode)


class Noise(NamedTuple):
    """A likelihood's noise; the default is that of one which has none."""

    variance: float = 1.0  # where a search starts, if it is `free`
    free: bool = False
    weight: float = 0.0


class Learned(NamedTuple):
    beliefs: Beliefs
    variance: float
    noise_known: bool
    log_evidence: float
    status: Status = Status.CONVERGED
    theta: Array | None = None  # near the mode

    def marked(self, mode: AnyMode) -> AnyMode:
        """The mode at these scales, with its evidence and any shortfall of the search."""
        status = self.status if mode.status is Status.CONVERGED else mode.status
        return replace(mode, status=status, log_evidence=self.log_evidence)


def needs_evidence(stated: Beliefs, scale: float | str | None) -> bool:
    return isinstance(scale, str) or any(belief.learned for belief in stated.items)


class Unknowns:
    """The scales to be learned: one for each entry that asks, and one that the tuned ones share."""

    def __init__(self, stated: Beliefs, scale: float | str | None) -> None:
        """`scale` is the estimator's: a number, "evidence", or None if it has an alpha."""
        self.stated, items = stated, list(enumerate(stated.items))
        self.members = [[k] for k, belief in items if belief.learned]
        tuned = [k for k, belief in items if belief.tuned]
        if isinstance(scale, str) and tuned:
            self.members.append(tuned)
        self.relative = tuned if scale is None else []
        asking = {k for members in self.members for k in members}
        for k, belief in items:
            _require_gaussian(belief, k in asking)
        if stated.flat:
            raise ValueError(
                "A flat prior has no scale for the evidence to choose, nor for "
                "MAPLinearRegressionCV or MAPLogisticRegressionCV. Use a Gaussian prior."
            )

    def filled(self, scales: Array) -> Beliefs:
        """The beliefs with these scales; any other tuned ones are left to the caller."""
        items = list(self.stated.items)
        for members, scale in zip(self.members, scales, strict=True):
            for k in members:
                items[k] = items[k]._replace(prior=items[k].prior._with(scale=float(scale)))
        return replace(self.stated, items=items)

    def mask(self, members: list[int], term: LogLikelihood) -> Array:
        mask = np.zeros(term.shape, dtype=bool)
        for k in members:
            mask[:, self.stated.items[k].columns + term.origin.intercept] = True
        return mask.ravel()


def _require_gaussian(belief: Belief, asking: bool) -> None:
    prior, where = belief.prior, "" if belief.key is None else f" for {belief.key!r}"
    if not isinstance(prior, Gaussian | Flat):
        raise ValueError(
            f"The evidence needs Gaussian or flat priors, but the prior{where} is "
            f"{type(prior).__name__}. {ADVICE}"
        )
    if asking and (prior.lower is not None or prior.upper is not None):
        raise ValueError(
            f"The evidence cannot choose the scale of the prior{where}, because it has bounds "
            f"(positive=True sets one). {ADVICE}"
        )


def learn_scales(
    term: LogLikelihood,
    unknowns: Unknowns,
    complete: Callable[[Beliefs, float], Beliefs],
    noise: Noise,
    settings: Settings,
) -> Learned:
    """`complete` fills in the estimator's own strength at a noise variance.

    A coefficient that ends on a bound is held there, and the scales are learned again.
    """
    n_free = len(unknowns.members)
    unit = complete(unknowns.filled(np.ones(n_free)), 1.0)
    bounded = unit.log_prior(term.origin.intercept, term.shape[0])
    if term.curvature(term.at(term.start() + bounded.mean)).factor_seconds == np.inf:
        raise ValueError(
            f"The evidence needs a factor of the curvature, which is limited to "
            f"{cost.MAX_MATRIX_SIDE:,} coefficients unless the rows are few; this model has "
            f"{len(bounded.mean):,}. {ADVICE}"
        )
    masks = [unknowns.mask(members, term) for members in unknowns.members]
    relative = unknowns.mask(unknowns.relative, term)
    fixed = (bounded.precision > 0) & ~np.any([*masks, relative], axis=0)
    endless = np.full(len(fixed), np.inf)
    unbounded = prior = replace(bounded, lower=-endless, upper=endless)
    inactive = np.zeros_like(fixed)
    for _ in range(5):
        groups = np.array([*masks, *[fixed & ~inactive] * bool(fixed.any())], dtype=float)
        surface = EvidenceSurface(term, prior, groups.reshape(-1, len(fixed)), noise.weight)
        site, status, known = _search(surface, n_free, noise, settings)
        if not bounded.bounded:
            break
        ridge = np.where(inactive, bounded.precision * np.exp(site.place[-1] * fixed), site.ridge)
        objective = LogPosterior(term, replace(bounded, precision=ridge))
        theta = maximise(objective, site.point.theta, Settings()).point.theta
        if np.array_equal(bounded.inactive(theta), inactive):
            break
        inactive = bounded.inactive(theta)
        prior = _holding(unbounded, inactive, theta, surface.first_curvature.diagonal)
    variance = exp(site.place[-1]) if noise.free else noise.variance
    beliefs = complete(unknowns.filled(np.exp(site.place[:n_free] / 2)), variance)
    return Learned(beliefs, variance, known, site.value, status, site.point.theta)


def _holding(prior: Penalty, inactive: Array, theta: Array, diagonal: Array) -> Penalty:
    firm = 1e12 * np.where(diagonal > 0, diagonal, 1)
    mean = np.where(inactive, theta, prior.mean)
    return replace(prior, mean=mean, precision=np.where(inactive, firm, prior.precision))


def _search(
    surface: EvidenceSurface, n_free: int, noise: Noise, settings: Settings
) -> tuple[Site, Status, bool]:
    """Climb over the first `n_free` variances and a free noise; also say if that can be told."""
    term, groups, held = surface.term, surface.groups[:n_free], surface.held
    count = noise.weight - np.count_nonzero(~held)
    size = len(surface.groups) + 1
    free = np.append(np.arange(size - 1) < n_free, noise.free and count > SPENT)
    # What the data knows of each coefficient, against what its unit prior does.
    diagonal = information(term, surface.first_curvature)
    ratios = diagonal / np.where(held, surface.unit.precision, np.inf)
    least = np.where(groups * ratios > 0, ratios, np.inf).min(axis=1)
    seen = least < np.inf
    place, low, high = np.zeros(size), np.full(size, -np.inf), np.full(size, np.inf)
    place[-1] = log(noise.variance)
    low[-1] = place[-1] + log(LEAST_NOISE)
    # Start from what each column would explain on its own, beyond what chance does.
    chance = np.count_nonzero(groups * ratios, axis=1) * noise.variance
    explained = groups @ (surface.centre.gradient * inverse_root(diagonal)) ** 2
    excess = np.maximum(explained - chance, chance / 10)
    place[:n_free][seen] = np.log(excess[seen] / (groups @ ratios)[seen])
    if not term.quadratic:
        high[:n_free][seen] = np.log(WIDEST * term.null_loss / least[seen])
    free[:n_free] &= seen
    if seen.any() and surface.first_curvature.factor_seconds < cost.AFFORDABLE / 2:
        span = np.log((groups @ ratios)[seen] / least[seen]).max()
        shifts = np.arange(-6, span + 7, 2)[:, None] * np.append(free[:-1], 0)
        if term.quadratic or span < UNEVEN + log(len(held)):
            rough = np.array([surface.rough(place + shift, count * free[-1]) for shift in shifts])
        else:  # peaks far apart are too much for one quadratic model to rank
            rough = np.array([(surface.at(np.minimum(place + s, high)).value, 0) for s in shifts])
        best = rough[:, 0].argmax()
        place += shifts[best] + rough[best, 1] * free
    site, status = _newton(surface, np.minimum(place, high), free, low, high, settings)
    if (site.place >= high).any() and site.point.value < -log(2):  # wide, yet not separated
        site, status = _newton(surface, site.place, free, low, high + log(FURTHER), settings)
    known = not noise.free or (
        bool(free[-1]) and noise.weight - site.factor.degrees_of_freedom() > SPENT
    )
    return site, status, known


def _newton(
    surface: EvidenceSurface, place: Array, free: Array, low: Array, high: Array, settings: Settings
) -> tuple[Site, Status]:
    site, exact = surface.at(place), surface.term.quadratic
    last_length, last = np.inf, None
    for count in range(MAX_STEPS):
        if settings.report:
            settings.report(count + 1, site.value)
        if not free.any():
            return site, Status.CONVERGED
        gradient, hessian = surface.derivatives(site)
        place, value = site.place, site.value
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
        length, last = float(abs(step).max()), (place, gradient)
        gain = float(gradient @ step)
        if length < 1e-10 or (length > last_length and gain < 1e-12):  # the rest is rounding
            return site, Status.CONVERGED
        rounding = 1e-12 * (abs(value) + surface.weight + 1)
        for halving in range(12):
            del site  # it holds a factor
            site = surface.at(np.clip(place + step / 2**halving, low, high))
            if site.value >= value - rounding or length < 1e-4:
                break
        else:
            return surface.at(place), Status.CONVERGED if gain < 1e-5 else Status.STALLED
        if exact and length < 1e-6:  # the next step would be about its square
            return site, Status.CONVERGED
        last_length = length
    return site, Status.CONVERGED if gain < 1e-7 else Status.OUT_OF_ITERATIONS


def _with_secant(hessian: Array, step: Array, change: Array) -> Array:
    """The nearest symmetric matrix that turns the last step into the gradient's change."""
    miss, unit = change - hessian @ step, abs(hessian.diagonal()) * step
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
