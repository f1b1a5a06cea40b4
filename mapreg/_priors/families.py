"""The families of priors that come with the package."""

from math import hypot
from numbers import Real
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaln

from mapreg._priors.base import Prior
from mapreg._priors.checks import Coverage
from mapreg._typing import Array

LOG_ROOT_TWO_PI = 0.5 * float(np.log(2 * np.pi))
LOG_TWO = float(np.log(2))


class Gaussian(Prior):
    """A normal prior whose standard deviation is `scale`: the L2 penalty.

    Parameters
    ----------
    mean, scale, lower, upper, autoscale
        As for `Prior`.
    """

    quadratic = True
    _suits_evidence = True

    def log_density(self, z: Array) -> Array:
        return np.asarray(-0.5 * z**2 - LOG_ROOT_TWO_PI)

    def gradient(self, z: Array) -> Array:
        return -z

    def curvature(self, z: Array) -> Array:
        return np.ones_like(z)

    def _normal_scale(self, scale: Any) -> Any:
        return scale if type(self) is Gaussian else None  # a subclass may have another density


class Laplace(Prior):
    """A prior proportional to ``exp(-abs(coefficient - mean) / scale)``: the L1 penalty.

    Parameters
    ----------
    mean, scale, lower, upper, autoscale
        As for `Prior`.
    """

    quadratic = True

    @property
    def kink(self) -> float:
        return 1.0

    def log_density(self, z: Array) -> Array:
        return -abs(z) - LOG_TWO

    def gradient(self, z: Array) -> Array:
        return np.zeros_like(z)

    def curvature(self, z: Array) -> Array:
        return np.zeros_like(z)


class GaussianLaplace(Prior):
    """The elastic net: `l1_ratio` times Laplace's log-density plus the rest times Gaussian's.

    Given the estimator's `alpha` it fits as ``ElasticNet(alpha, l1_ratio=l1_ratio)``, and
    `prior_` shows the ratio and the scale that say the same.

    Parameters
    ----------
    l1_ratio : float, default=0.5
        Between 0 and 1.
    mean, scale, lower, upper, autoscale
        As for `Prior`.
    """

    quadratic = True

    def __init__(
        self,
        l1_ratio: float = 0.5,
        mean: ArrayLike = 0,
        scale: ArrayLike | Literal["evidence"] | None = None,
        *,
        lower: ArrayLike | None = None,
        upper: ArrayLike | None = None,
        autoscale: bool = False,
    ) -> None:
        super().__init__(mean, scale, lower=lower, upper=upper, autoscale=autoscale)
        self.l1_ratio = l1_ratio

    @property
    def kink(self) -> float:
        return self.l1_ratio

    def log_density(self, z: Array) -> Array:
        laplace = -abs(z) - LOG_TWO
        gaussian = -0.5 * z**2 - LOG_ROOT_TWO_PI
        return np.asarray(self.l1_ratio * laplace + (1 - self.l1_ratio) * gaussian)

    def gradient(self, z: Array) -> Array:
        return (self.l1_ratio - 1) * z

    def curvature(self, z: Array) -> Array:
        return np.full_like(z, 1 - self.l1_ratio)

    def _check(self) -> None:
        if not (isinstance(self.l1_ratio, Real) and 0 <= self.l1_ratio <= 1):
            raise ValueError(f"l1_ratio must be between 0 and 1; got {self.l1_ratio!r}.")

    def _at_alpha(self, alpha: float, variance: float, weight: float) -> Self:
        return self._at_strength(alpha * weight / variance)

    def _at_strength(self, strength: float) -> Self:
        """The member whose log-density is `strength` times the standard one's."""
        if strength == 0:
            return self._with(scale=np.inf)
        rate = float(strength * self.l1_ratio)
        precision = strength * (1 - self.l1_ratio)
        # The root of rate * scale + precision * scale**2 = 1, which makes the shares sum to one.
        scale = 2 / (rate + hypot(rate, 2 * precision**0.5))
        return self._with(scale=scale, l1_ratio=min(rate * scale, 1.0) if precision else 1.0)

    def _alpha(self, variance: float, weight: float) -> Any:
        scale = np.asarray(self.scale, dtype=float)
        return variance / weight * (self.l1_ratio / scale + (1 - self.l1_ratio) / scale**2)


class _HeavyTailed(Prior):
    """Student's t density with `df` degrees of freedom."""

    concave = False
    df: float

    def log_density(self, z: Array) -> Array:
        peak = -0.5 * np.log(self.df) - betaln(0.5, self.df / 2)
        return np.asarray(peak - (self.df + 1) / 2 * np.log1p(z**2 / self.df))

    def gradient(self, z: Array) -> Array:
        return np.asarray(-(self.df + 1) * z / (self.df + z**2))

    def curvature(self, z: Array) -> Array:
        # In the tails the true factor is negative; a small floor keeps each step uphill.
        factor = np.maximum((self.df - z**2) / (self.df + z**2), 0.05)
        return np.asarray((self.df + 1) / (self.df + z**2) * factor)


class StudentT(_HeavyTailed):
    """Student's t prior, which shrinks small coefficients and leaves large ones nearly alone.

    It is not log-concave: the fit starts from the Gaussian one and ends at a local mode.

    Parameters
    ----------
    df : float
        Degrees of freedom; fewer give heavier tails.
    mean, scale, lower, upper, autoscale
        As for `Prior`.
    """

    def __init__(
        self,
        df: float,
        mean: ArrayLike = 0,
        scale: ArrayLike | Literal["evidence"] | None = None,
        *,
        lower: ArrayLike | None = None,
        upper: ArrayLike | None = None,
        autoscale: bool = False,
    ) -> None:
        super().__init__(mean, scale, lower=lower, upper=upper, autoscale=autoscale)
        self.df = df

    def _check(self) -> None:
        if not (isinstance(self.df, Real) and 0 < self.df < np.inf):
            raise ValueError(f"df must be a positive, finite number; got {self.df!r}.")


class Cauchy(_HeavyTailed):
    """Student's t prior with one degree of freedom.

    It is not log-concave: the fit starts from the Gaussian one and ends at a local mode.

    Parameters
    ----------
    mean, scale, lower, upper, autoscale
        As for `Prior`.
    """

    df = 1.0


class Flat(Prior):
    """No belief, except perhaps bounds: the coefficient is not shrunk.

    Parameters
    ----------
    lower, upper : float, array or None, default=None
        Bounds outside which the coefficient cannot lie.
    """

    quadratic = True
    mean, scale, autoscale = 0.0, np.inf, False
    _takes_scale = False
    _suits_evidence = True

    def __init__(self, *, lower: ArrayLike | None = None, upper: ArrayLike | None = None) -> None:
        self.lower = lower
        self.upper = upper

    def log_density(self, z: Array) -> Array:
        return np.zeros_like(z)

    def gradient(self, z: Array) -> Array:
        return np.zeros_like(z)

    def curvature(self, z: Array) -> Array:
        return np.zeros_like(z)


class Jeffreys(Flat):
    """The root of the determinant of the expected information: Firth's (1993) correction.

    It gives finite estimates under separation, and lessens their bias in small samples. It covers
    the intercept and every coefficient that is not `Fixed`, and serves two classes, `Binomial` and
    `Poisson`. It needs all the rows at once, in memory.
    """

    lower = upper = None
    _from_information = True

    def __init__(self) -> None:
        pass


class Fixed(Flat):
    """A coefficient that is known. Its column is then an offset, as an exposure's logarithm is.

    It has no error, and uses no degree of freedom. `positive=True` leaves it alone. A scaler must
    pass its column through unchanged.

    Parameters
    ----------
    value : float or array, default=1
        The coefficient.
    """

    def __init__(self, value: ArrayLike = 1) -> None:
        self.value = value

    @property
    def mean(self) -> Any:  # type: ignore[override]
        return self.value

    lower = upper = mean

    def _covering(self, covered: Coverage) -> Self:
        known = covered.numbers(self.value, "value")
        if not np.isfinite(known).all():
            raise covered.error(f"needs a finite value; got {self.value!r}.")
        return self._with(value=known if known.ndim else self.value)

    def _normal_scale(self, scale: Any) -> Any:
        return np.float64(0)


BY_NAME: dict[str, type[Prior]] = {"gaussian": Gaussian, "laplace": Laplace, "flat": Flat}
