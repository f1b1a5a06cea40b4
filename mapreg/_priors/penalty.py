"""The penalty: every prior laid over theta, as arrays with an entry for each coefficient."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from mapreg._caching import cached_property
from mapreg._linalg.hessian import Coupling, joined
from mapreg._priors.base import Prior
from mapreg._priors.groups import Groups
from mapreg._typing import Array

FIXED_PRECISION = (
    1e250  # the curvature that holds a fixed coefficient: beyond any data's, and yet finite
)


class Curved(NamedTuple):
    """Coefficients under a family whose curvature varies, and so must be asked each time."""

    family: Prior
    places: Array
    scale: Array


@dataclass(frozen=True)
class Penalty:
    """The log-prior -l1 * abs(d) - precision * d**2 / 2 + the `curved` parts; d is theta - mean.

    Priors over several coefficients add a quadratic `coupling` of d, and the norms of `groups`.
    It is zero at the mean. Every field but `curved` has already been multiplied by `strength`.
    """

    mean: Array
    l1: Array
    precision: Array
    lower: Array
    upper: Array
    curved: list[Curved] = field(default_factory=list)
    strength: float = 1.0
    coupling: Coupling | None = None
    groups: Groups | None = None

    @property
    def separable(self) -> bool:
        """Whether it is a sum over the coefficients."""
        return self.coupling is None and self.groups is None

    @cached_property
    def has_l1(self) -> bool:
        return bool(np.count_nonzero(self.l1))

    @cached_property
    def bounded(self) -> bool:
        return bool(np.count_nonzero(np.isfinite(self.lower) | np.isfinite(self.upper)))

    @cached_property
    def off_centre(self) -> bool:
        return bool(np.count_nonzero(self.mean))

    @cached_property
    def only_l1(self) -> bool:
        """Whether it has no gradient but that of the L1 terms."""
        return self.separable and not (self.curved or np.count_nonzero(self.precision))

    @cached_property
    def fixed(self) -> Array:
        """The coefficients that their bounds hold at their means."""
        return np.asarray((self.lower == self.mean) & (self.mean == self.upper))

    @cached_property
    def smooth(self) -> bool:
        """Whether Newton's equations find its mode: it has no L1 term, and only fixing bounds."""
        if self.has_l1 or self.groups or not self.bounded:
            return not (self.has_l1 or self.groups)
        return bool((self.fixed | (np.isinf(self.lower) & np.isinf(self.upper))).all())

    @property
    def concave(self) -> bool:
        return all(part.family.concave for part in self.curved)

    @cached_property
    def flat(self) -> Array:
        """The coefficients that are in no term of the log-prior. They may have bounds."""
        flat: Array = (self.l1 == 0) & (self.precision == 0)
        for part in self.curved:
            flat[part.places] = False
        if self.coupling:
            flat[self.coupling.rows.indices] = False
        if self.groups:
            flat[self.groups.labels > 0] = False
        return flat

    @cached_property
    def unconstrained(self) -> Array:
        """The flat coefficients that have no bound either."""
        return np.asarray(self.flat & np.isinf(self.lower) & np.isinf(self.upper))

    def away(self, theta: Array) -> Array:
        """The deviations theta - mean."""
        return theta - self.mean if self.off_centre else theta

    def value(self, theta: Array) -> float:
        away = self.away(theta)
        value = 0.0 if self.only_l1 else -0.5 * float((self.precision * away) @ away)
        value -= self.norms(theta)
        if self.coupling:
            value -= float(self.coupling.weights @ (self.coupling.rows @ away) ** 2) / 2
        for family, index, scale in self.curved:
            z = away[index] / scale
            smooth = family.log_density(z) + family.kink * abs(z) - family.log_density(0 * z)
            value += self.strength * float(smooth.sum())
        return value

    def norms(self, theta: Array) -> float:
        """The part of minus the value that is not smooth: l1 @ abs(d) + weights @ group norms."""
        total = float(self.l1 @ abs(self.away(theta))) if self.has_l1 else 0.0
        return total + float(self.groups.weights @ self.groups.norms(theta) if self.groups else 0)

    def norm_growth(self, start: Array, end: Array) -> float:
        """Norms(end) - norms(start), computed without cancellation."""
        growth = float(self.l1 @ (abs(self.away(end)) - abs(self.away(start))))
        return growth + (self.groups.growth(start, end) if self.groups else 0)

    def gradient(self, theta: Array) -> Array:
        """The gradient without the `norms`."""
        away = theta - self.mean
        gradient: Array = -self.precision * away
        if self.coupling:
            gradient -= self.coupling.times(away)
        for family, index, scale in self.curved:
            gradient[index] = self.strength * family.gradient(away[index] / scale) / scale
        return gradient

    def hessian(self, theta: Array) -> Array:
        """Minus the second derivatives, or positive stand-ins: the diagonal called `ridge`."""
        curvature = self.precision.copy() if self.curved else self.precision
        for family, index, scale in self.curved:
            z = (theta[index] - self.mean[index]) / scale
            curvature[index] = self.strength * family.curvature(z) / scale**2
        return (
            np.where(self.fixed, FIXED_PRECISION, curvature)
            if self.bounded and self.smooth
            else curvature
        )

    def secant(self, theta: Array) -> Array:
        """The precision of the Gaussian with the same gradient, for a coefficient off its mean."""
        away = theta - self.mean
        pulls = self.l1 * np.sign(away) - self.gradient(theta)
        found = np.divide(pulls, away, out=self.hessian(theta).copy(), where=away != 0)
        return np.asarray(found + (self.groups.stiffness(theta) if self.groups else 0))

    def hessian_bound(self, theta: Array) -> Array:
        """A diagonal that is no less than diag(`hessian`) + the coupling (Gershgorin 1931)."""
        if self.coupling is None:
            return self.hessian(theta)
        sizes = self.coupling._replace(rows=abs(self.coupling.rows))
        return np.asarray(self.hessian(theta) + sizes.times(np.ones(len(theta))))

    def whole_hessian(self, theta: Array) -> tuple[Array, Coupling | None]:
        """The diagonal and the coupling at a mode, with those of the groups that are active."""
        if self.groups is None:
            return self.hessian(theta), self.coupling
        coupling = joined([self.groups.coupling(theta), *filter(None, [self.coupling])])
        return self.hessian(theta) + self.groups.stiffness(theta), coupling

    def even(self, steps: Array) -> Array:
        """These step sizes, made equal within each group, as `proximal` needs."""
        return steps if self.groups is None else self.groups.least(steps)

    def clip(self, theta: Array) -> Array:
        return np.minimum(np.maximum(theta, self.lower), self.upper) if self.bounded else theta

    def proximal(self, theta: Array, step: Array | float) -> Array:
        """Soft-threshold towards the means by `step` times the L1 weights, and keep the bounds."""
        if self.has_l1:
            away = self.away(theta)
            threshold = step * self.l1
            theta = away - np.minimum(np.maximum(away, -threshold), threshold)
            if self.off_centre:
                theta += self.mean
        theta = self.clip(theta)
        return theta if self.groups is None else self.groups.shrunk(theta, step)

    def inactive(self, theta: Array) -> Array:
        """The coefficients that sit on a bound, or on their mean under an L1 weight."""
        inactive: Array = theta == self.kinks
        if self.bounded:
            inactive |= (theta == self.lower) | (theta == self.upper)
        return inactive if self.groups is None else inactive | self.groups.inactive(theta)

    @cached_property
    def kinks(self) -> Array:
        """The mean under an L1 weight, and elsewhere NaN, which equals nothing."""
        return np.where(self.l1, self.mean, np.nan)

    @cached_property
    def zeros(self) -> Array:
        """The minimum of the L1 terms within the bounds: the clipped mean."""
        return self.clip(self.mean)

    def face(self, theta: Array, slope: Array) -> tuple[Array, Array]:
        """The limits within which the L1 terms are linear; at a zero, on the `slope`'s side."""
        away = self.away(theta)
        side = np.where(away, away, slope) * self.l1
        low = np.where(side > 0, self.zeros, self.lower)
        return low, np.where(side < 0, self.zeros, self.upper)

    def subgradient(self, theta: Array, gradient: Array) -> Array:
        """The subgradient of least norm, given the `gradient` of all that is smooth.

        It is zero throughout at a maximum, and only there.
        """
        if self.groups:
            gradient = gradient - self.groups.stiffness(theta) * theta
        side = np.sign(self.away(theta))
        held = np.minimum(np.maximum(gradient, -self.l1), self.l1)
        slope: Array = gradient - np.where(side, side * self.l1, held)
        if self.bounded:
            slope[np.where(slope > 0, theta == self.upper, theta == self.lower)] = 0
        return self.groups.shrunk(slope, self.groups.inactive(theta)) if self.groups else slope

    def excess(self, theta: Array, gradient: Array) -> Array:
        """|gradient| - l1 for an inactive coefficient; under bounds, its least |subgradient|."""
        if self.bounded:
            return np.asarray(abs(self.subgradient(theta, gradient)))
        return np.asarray(abs(gradient) - self.l1)

    def violations(self, theta: Array, gradient: Array) -> Array:
        """(|gradient| - l1) / l1, within the bounds. The nearest to entering have the largest."""
        excess = self.excess(theta, gradient)
        if self.bounded:
            blocked = np.where(gradient > 0, theta == self.upper, theta == self.lower)
            short = np.where(blocked, -np.inf, np.minimum(abs(gradient) - self.l1, 0))
            excess = np.where(excess != 0, excess, short)
        return np.asarray(excess / np.where(self.l1 > 0, self.l1, 1))

    def restricted(self, index: Array) -> Self:
        """The penalty of the coefficients at these sorted places."""
        assert self.separable
        curved = []
        for family, places, scale in self.curved:
            kept = np.isin(places, index)
            curved.append(Curved(family, np.searchsorted(index, places[kept]), scale[kept]))
        arrays = self.mean, self.l1, self.precision, self.lower, self.upper
        mean, l1, precision, lower, upper = (array[index] for array in arrays)
        return type(self)(mean, l1, precision, lower, upper, curved, self.strength)

    def times(self, factor: float) -> Self:
        if factor == 1:
            return self
        l1 = self.l1 * factor
        precision = self.precision if self.only_l1 else self.precision * factor
        arrays = self.mean, l1, precision, self.lower, self.upper
        coupling = self.coupling and self.coupling.scaled(factor)
        groups = self.groups and self.groups._replace(weights=self.groups.weights * factor)
        scaled = type(self)(*arrays, self.curved, self.strength * factor, coupling, groups)
        if factor:  # what does not depend on the strength need not be worked out again
            vars(scaled).update({name: getattr(self, name) for name in SCALE_FREE})
        return scaled

    def concave_stand_in(self) -> Self:
        """The penalty, with a Gaussian of equal scale for each prior that is not concave."""
        precision = self.precision.copy()
        for family, index, scale in self.curved:
            if not family.concave:
                precision[index] = self.strength / scale**2
        curved = [part for part in self.curved if part.family.concave]
        return replace(self, precision=precision, curved=curved)


# No cached property depends on the strength, but for `flat`: a tiny precision can underflow.
SCALE_FREE = {k for k, v in vars(Penalty).items() if isinstance(v, cached_property)} - {"flat"}
