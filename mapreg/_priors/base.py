"""What a family of priors provides."""

from abc import ABC, abstractmethod
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from mapreg._saving.saved import Saved
from mapreg._typing import Array


class Prior(Saved, BaseEstimator, ABC):
    """Base class of the priors: a family of densities with a mean, a scale and bounds.

    A subclass describes its standard member, in terms of ``z = (coefficient - mean) / scale``,
    by `log_density`, `gradient` and `curvature`. It then works with every solver, data layout
    and interval.

    Parameters
    ----------
    mean : float or array, default=0
        The most probable value, in the coefficient's own units.
    scale : float, array, "evidence" or None, default=None
        The spread. None takes the estimator's `prior_scale` or `alpha`. "evidence" learns this
        prior's own scale from the data.
    lower, upper : float, array or None, default=None
        Bounds outside which the coefficient cannot lie.
    autoscale : bool, default=False
        If True, `scale` is per standard deviation of the column. The mean and the bounds stay
        in the coefficient's own units.

    Attributes
    ----------
    kink : float
        The log-density has the term ``-kink * abs(z)``, which makes coefficients equal the
        mean exactly. `gradient` and `curvature` leave that term out.
    quadratic : bool
        Whether `curvature` is the same everywhere.
    concave : bool
        If False, the ascent starts from the fit under a Gaussian prior and finds a local mode.
    """

    quadratic = False
    concave = True

    def __init__(
        self,
        mean: ArrayLike = 0,
        scale: ArrayLike | Literal["evidence"] | None = None,
        *,
        lower: ArrayLike | None = None,
        upper: ArrayLike | None = None,
        autoscale: bool = False,
    ) -> None:
        self.mean = mean
        self.scale = scale
        self.lower = lower
        self.upper = upper
        self.autoscale = autoscale

    @property
    def kink(self) -> float:
        """The rate of the log-density's ``-abs(z)`` term."""
        return 0.0

    @abstractmethod
    def log_density(self, z: Array) -> Array:
        """Return the log-density of the standard member, the kink included."""

    @abstractmethod
    def gradient(self, z: Array) -> Array:
        """Return the derivative of the log-density without the kink."""

    @abstractmethod
    def curvature(self, z: Array) -> Array:
        """Return the negative second derivative, or a positive stand-in where that is negative."""

    def _check(self) -> None:
        """Refuse bad values of the family's own parameters."""
        zero = np.zeros(1)
        peak = self.log_density(zero), self.gradient(zero), self.curvature(zero)
        if not all(np.shape(value) == (1,) and np.isfinite(value) for value in peak):
            raise ValueError(
                f"The log_density, gradient and curvature of {type(self).__name__} must each "
                "return an array shaped like z, which is finite at z = 0."
            )

    def _covering(self, subject: str, inputs: Array) -> Self:
        """The prior, checked against `inputs`: the column of X of each coefficient it covers."""
        return self

    def _with(self, **changes: Any) -> Self:
        changed = object.__new__(type(self))  # copy() would take the slow road of pickling
        changed.__dict__.update(vars(self), **changes)
        return changed

    def _at_alpha(self, alpha: float, variance: float, weight: float) -> Self:
        """The member that Lasso's alpha stands for if there is a kink, and Ridge's if not."""
        if alpha == 0:
            return self._with(scale=np.inf)
        scale = variance / (alpha * weight) if self.kink else (variance / alpha) ** 0.5
        return self._with(scale=float(scale))

    def _alpha(self, variance: float, weight: float) -> Any:
        """The inverse of `_at_alpha`."""
        scale = np.asarray(self.scale, dtype=float)
        return variance / (scale * weight) if self.kink else variance / scale**2

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        ours = self.get_params(deep=False)
        theirs = other.get_params(deep=False)
        return all(np.array_equal(ours[name], theirs[name]) for name in ours)

    __hash__ = None  # type: ignore[assignment]
