"""What a family of priors provides.

A user's family gives `log_density`, `gradient` and `curvature`. The private members of `Prior` are
all else that the package asks of a family. Their defaults treat the coefficients as independent,
and follow from those three methods; a family over several coefficients overrides them.

A prior's arrays have an entry for each coefficient that its key matches. Where a method takes
`kept`, that picks those which no stronger key took: the prior's block. Where it takes `scale`, that
is in the coefficients' units, and is one number or one for each coefficient of the block.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from mapreg._linalg.hessian import Coupling
from mapreg._priors.checks import Coverage
from mapreg._priors.groups import Groups
from mapreg._saving.saved import Saved
from mapreg._typing import Array

ZERO = np.zeros(1)
NARROWEST = 1e-150  # the least scale whose precision is finite
DEFAULTS = {"mean": np.nan, "scale": 1.0, "lower": -np.inf, "upper": np.inf}  # what None stands for
NewLevel: TypeAlias = tuple[float, float] | None  # a mean and a variance


class BlockPenalty(NamedTuple):
    """One prior's part of a `Penalty`. All but the coupling are the same for every score."""

    l1: Array | float = 0.0
    precision: Array | float = 0.0
    groups: Groups | None = None  # numbered from zero, within the block
    coupling: Coupling | None = None  # over the block's coefficients, score after score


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
    _takes_scale = True  # if not, `scale` is a constant of the family
    _suits_evidence = False  # whether the evidence can integrate its coefficients out
    _from_information = False  # whether the likelihood gives its density, as it does Jeffreys'
    _orders_levels = False  # whether it reads a category's levels as a sequence without gaps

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

    def _covering(self, covered: Coverage) -> Self:
        """A copy whose arrays fit the `covered` coefficients, after refusing bad arguments."""
        if not isinstance(self.autoscale, bool | np.bool_):
            raise covered.error(f"needs autoscale to be True or False; got {self.autoscale!r}.")
        numbers = {}
        for name, default in DEFAULTS.items():
            value = getattr(self, name)
            is_learned = name == "scale" and isinstance(value, str) and value == "evidence"
            numbers[name] = covered.numbers(default if value is None or is_learned else value, name)
        arrays = {name: values for name, values in numbers.items() if values.ndim}
        mean, scale, lower, upper = numbers.values()
        if not np.isfinite(mean).all():
            raise covered.error(f"needs a finite mean; got {self.mean!r}.")
        if not (scale > NARROWEST).all():
            raise covered.error(
                f"needs a positive scale; got {self.scale!r}. To fix a coefficient, use "
                "Fixed(value), or set lower and upper to its value."
            )
        if np.isnan(lower).any() or np.isnan(upper).any():
            raise covered.error("has NaN as a bound. For no bound, use None or infinity.")
        if covered.positive:
            lower = np.maximum(lower, 0)
            arrays["lower"] = lower if lower.ndim else lower.item()
        if not ((lower <= upper) & (lower < np.inf) & (upper > -np.inf)).all():
            raise covered.error(
                f"has crossed bounds: lower={lower} must not exceed upper={upper}"
                + (" (positive=True sets lower to 0)." if covered.positive else ".")
            )
        return self._with(**arrays)

    def _block_penalty(self, scale: Any, kept: Array, n_scores: int, centred: bool) -> BlockPenalty:
        """The L1 and quadratic terms of minus the log-density.

        A `centred` block has columns that sum to a constant, beside an intercept. The smooth part
        of a family that is not `quadratic` is left out: the penalty calls its public methods.
        """
        precision = self.curvature(ZERO)[0] / scale / scale if self.quadratic else 0.0
        return BlockPenalty(self.kink / scale if self.kink else 0.0, precision)

    def _log_peak(self, scale: Any, kept: Array, n_scores: int) -> float:
        """The block's log-density at its mean, per score. Flat parts and bounds do not count."""
        peak = self.log_density(ZERO)[0]
        if scale.ndim:
            return float((peak - np.log(scale[scale < np.inf])).sum())
        return float(len(kept) * (peak - np.log(scale))) if scale < np.inf else 0.0

    def _new_level_moments(self, integrate: Callable[..., NewLevel]) -> NewLevel:
        """The mean and variance of a new level's coefficient, or None if the prior gives it none.

        `integrate(prior, mean, scale, lower, upper)` finds them by quadrature.
        """
        given = [getattr(self, name) for name in DEFAULTS]
        if any(map(np.ndim, given)):
            return None
        numbers = np.array(given, dtype=float)  # in which None is NaN
        mean, scale, lower, upper = np.where(np.isnan(numbers), [*DEFAULTS.values()], numbers)
        if lower == upper:
            return float(lower), 0.0
        if self._separable_scale(scale) == np.inf:
            return None
        if self._normal_scale(scale) is not None and lower == -upper == -np.inf:
            return float(mean), float(scale**2)
        return integrate(self, mean, scale, lower, upper)

    def _separable_scale(self, scale: Any) -> Any:
        """The scale of the factor that each coefficient has to itself; infinite if it has none."""
        return scale

    def _normal_scale(self, scale: Any) -> Any:
        """The standard deviation, if the coefficients are independent normals but for bounds."""
        return None

    def _joint_variances(self, kept: Array) -> Array | None:
        """The marginal variances, if the block is jointly normal and not separable."""
        return None

    def _n_flat_directions(self, size: int) -> int:
        """Those that it leaves in a block that it ties together; the first is the common level."""
        return 0

    def _level_root(self) -> Array | None:
        """A root of the covariance of one level's effects, if it gives each level several."""
        return None

    def _condition_number(self, size: int) -> float:
        """Roughly how much more firmly it holds one coefficient than its slackest direction."""
        return 1

    def _with(self, **changes: Any) -> Self:
        changed = object.__new__(type(self))  # copy() would take the slow road of pickling
        changed.__dict__.update(vars(self), **changes)
        return changed

    def _with_scale(self, scale: Any) -> Self:
        """The member with a scale that was learned."""
        return self._with(scale=scale)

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
