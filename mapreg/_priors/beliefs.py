"""The priors that a user stated, matched to columns and checked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from mapreg._priors.base import Prior
from mapreg._priors.families import BY_NAME, Fixed, Flat, Gaussian
from mapreg._priors.keys import assign_columns
from mapreg._priors.penalty import Curved, Penalty
from mapreg._typing import Array

ZERO = np.zeros(1)
NARROWEST = 1e-150  # the least scale whose precision is finite


class Belief(NamedTuple):
    """One prior and its columns.

    `key` is the dict's key, or None for a lone prior and for the columns that a dict leaves out.
    Arrays in the prior have an entry for each column that the key matches, and `kept` picks
    those that no stronger key took.
    """

    key: Any
    prior: Prior
    columns: Array
    kept: Array

    @property
    def tuned(self) -> bool:
        """Whether it takes its scale from the estimator."""
        return self.prior.scale is None

    @property
    def learned(self) -> bool:
        """Whether it learns a scale of its own from the evidence."""
        return isinstance(self.prior.scale, str)

    def values(self, name: str, default: float = np.nan) -> Any:
        """A parameter of the prior: one number, or one for each of `columns`."""
        value = getattr(self.prior, name)
        if isinstance(value, np.ndarray) and value.ndim:
            return value[self.kept]
        return np.float64(default if value is None else value)


@dataclass(frozen=True)
class Beliefs:
    """A belief for every column. `spread` holds the standard deviations that `autoscale` needs."""

    items: list[Belief]
    n_features: int
    by_key: bool = False
    spread: Array | None = None

    @classmethod
    def of(cls, prior: Any, names: Array | None, n_features: int, positive: bool = False) -> Self:
        if not isinstance(prior, Mapping):
            every = np.arange(n_features)
            checked = _checked(prior, "The prior", every, names, positive)
            return cls([Belief(None, checked, every, every)], n_features)
        matches, unnamed = assign_columns(list(prior), names, n_features)
        items = []
        for (key, stated), (matched, kept) in zip(prior.items(), matches, strict=True):
            checked = _checked(stated, f"The prior for {key!r}", matched, names, positive)
            items.append(Belief(key, checked, matched[kept], kept))
        if len(unnamed):
            rest = Gaussian(lower=0 if positive else None)
            items.append(Belief(None, rest, unnamed, np.arange(len(unnamed))))
        return cls(items, n_features, by_key=True)

    @property
    def autoscaled(self) -> bool:
        return any(belief.prior.autoscale for belief in self.items)

    @property
    def smooth(self) -> bool:
        """Whether no prior has an L1 term or a bound. A fixed coefficient is simply left out."""
        priors = (belief.prior for belief in self.items if not isinstance(belief.prior, Fixed))
        return not any(p.kink or p.lower is not None or p.upper is not None for p in priors)

    @property
    def flat(self) -> bool:
        return all(isinstance(belief.prior, Flat) for belief in self.items)

    def leader(self, stated: "Beliefs") -> Prior | None:
        """The prior whose scale stands for all: the only one, or the first that was tuned."""
        if not self.by_key:
            return self.items[0].prior
        pairs = zip(self.items, stated.items, strict=True)
        return next((belief.prior for belief, given in pairs if given.tuned), None)

    def with_variance(self, variance: Array) -> Self:
        """Record the columns' variances; a constant column counts as having unit spread."""
        return replace(self, spread=np.sqrt(np.where(variance > 0, variance, 1)))

    def filled(self, fill: Callable[[Prior], Prior]) -> Self:
        """Apply `fill` to each prior that takes its scale from the estimator."""
        items = [
            Belief(b.key, fill(b.prior), b.columns, b.kept) if b.tuned else b for b in self.items
        ]
        return type(self)(items, self.n_features, self.by_key, self.spread)

    def at_scale(self, scale: float) -> Self:
        return self.filled(lambda prior: prior._with(scale=scale))

    def at_alpha(self, alpha: float, variance: float, weight: float) -> Self:
        return self.filled(lambda prior: prior._at_alpha(alpha, variance, weight))

    def stated(self) -> Any:
        """The priors in the form in which they were given."""
        if self.by_key:
            return {belief.key: belief.prior for belief in self.items if belief.key is not None}
        return self.items[0].prior

    def scales(self, belief: Belief) -> Array:
        """The scale of each of a belief's coefficients, in their own units."""
        return np.full(len(belief.columns), self._scale(belief))

    def _scale(self, belief: Belief) -> Any:
        """The same, but one number if they share it."""
        if not belief.prior.autoscale:
            return belief.values("scale")
        assert self.spread is not None
        return belief.values("scale") / self.spread[belief.columns]

    def normaliser(self) -> float:
        """The log-density at the means, leaving out flat priors and the mass that bounds remove."""
        total = 0.0
        for belief in self.items:
            scale, peak = self._scale(belief), belief.prior.log_density(ZERO)[0]
            if scale.ndim:
                total += (peak - np.log(scale[scale < np.inf])).sum()
            elif scale < np.inf:
                total += len(belief.columns) * (peak - np.log(scale))
        return float(total)

    def penalty(self, intercept: bool, n_scores: int = 1) -> Penalty:
        """The arrays for `n_scores` runs of coefficients, each led by a flat intercept if asked."""
        width = self.n_features + intercept
        mean, l1, precision, lower, upper = arrays = np.zeros((5, width))
        lower[:], upper[:] = -np.inf, np.inf
        curved = []
        for belief in self.items:
            family, scale = belief.prior, self._scale(belief)
            if n_scores > 1 and type(family) is Fixed:
                raise ValueError(
                    "A Fixed prior has no effect with three classes or more: it adds the same to "
                    "every class's score, which cancels. Drop the column, or give it another prior."
                )
            index = belief.columns + intercept if self.by_key else slice(int(intercept), None)
            mean[index] = belief.values("mean")
            if family.lower is not None or family.upper is not None:
                lower[index] = belief.values("lower", -np.inf)
                upper[index] = belief.values("upper", np.inf)
            if family.kink:
                l1[index] = family.kink / scale
            if family.quadratic:
                precision[index] = family.curvature(ZERO)[0] / scale / scale
            elif (proper := self.scales(belief) < np.inf).any():
                every = belief.columns[proper] + intercept + width * np.arange(n_scores)[:, None]
                scale = np.tile(self.scales(belief)[proper], n_scores)
                curved.append(Curved(family, every.ravel(), scale))
        if n_scores > 1:
            mean, l1, precision, lower, upper = np.tile(arrays, n_scores)
        return Penalty(mean, l1, precision, lower, upper, curved)


def _checked(
    prior: Any, subject: str, columns: Array, names: Array | None, positive: bool
) -> Prior:
    """A copy of the prior with arrays of its own, after refusing what makes no sense."""
    if isinstance(prior, str) and prior in BY_NAME:
        return BY_NAME[prior](lower=0 if positive else None)
    if hasattr(prior, "in_support"):
        twin = " The prior of that name is mapreg.priors.StudentT." * hasattr(prior, "df")
        raise ValueError(
            f"{subject} is a likelihood, {prior!r}. Give it to MAPRegression as that.{twin}"
        )
    if not isinstance(prior, Prior):
        raise ValueError(
            f"{subject} must be 'gaussian', 'laplace', 'flat' (L2, L1 and no penalty), an instance "
            "of a class from mapreg.priors such as Cauchy(), a dict of these by column, or a "
            f"fitted model's posterior_; got {prior!r}."
        )
    prior._check()
    if isinstance(prior, Fixed):
        known = _numbers(prior.value, "value", subject, columns, names)
        if not np.isfinite(known).all():
            raise ValueError(f"{subject} needs a finite value; got {prior.value!r}.")
        return prior._with(value=known if known.ndim else prior.value)
    if not isinstance(prior.autoscale, bool | np.bool_):
        raise ValueError(f"{subject} needs autoscale to be True or False; got {prior.autoscale!r}.")
    found, arrays = [], {}
    for name, default in [("mean", np.nan), ("scale", 1), ("lower", -np.inf), ("upper", np.inf)]:
        value = getattr(prior, name)
        if value is None or (name == "scale" and isinstance(value, str) and value == "evidence"):
            value = default
        found.append(_numbers(value, name, subject, columns, names))
        if found[-1].ndim:
            arrays[name] = found[-1]
    mean, scale, lower, upper = found
    if not np.isfinite(mean).all():
        raise ValueError(f"{subject} needs a finite mean; got {prior.mean!r}.")
    if not (scale > NARROWEST).all():
        raise ValueError(
            f"{subject} needs a positive scale; got {prior.scale!r}. To fix a coefficient, use "
            "Fixed(value), or set lower and upper to its value."
        )
    if np.isnan(lower).any() or np.isnan(upper).any():
        raise ValueError(f"{subject} has NaN as a bound. For no bound, use None or infinity.")
    if positive:
        lower = np.maximum(lower, 0)
        arrays["lower"] = lower if lower.ndim else lower.item()
    if not ((lower <= upper) & (lower < np.inf) & (upper > -np.inf)).all():
        raise ValueError(
            f"{subject} has crossed bounds: lower={lower} must not exceed upper={upper}"
            + (" (positive=True sets lower to 0)." if positive else ".")
        )
    return prior._with(**arrays)


def _numbers(value: Any, name: str, subject: str, columns: Array, names: Array | None) -> Array:
    """One number, or one for each of the columns. A pandas series is matched by label."""
    if hasattr(value, "loc") and value.index.tolist() != list(range(len(value))):
        value = _by_label(
            value, f"{subject} has a {name}", None if names is None else names[columns]
        )
    if np.ma.is_masked(value):
        raise ValueError(f"{subject} has a {name} with masked entries. Fill them in.")
    try:
        if np.asarray(value).dtype.kind not in "fiubO":
            raise TypeError
        values = np.array(value, dtype=float)
    except (TypeError, ValueError):
        options = "a number, an array, 'evidence' or None" if name == "scale" else "numeric"
        raise ValueError(f"{subject} has {name}={value!r}, which must be {options}.") from None
    if values.shape not in ((), columns.shape):
        raise ValueError(
            f"{subject} has a {name} of shape {values.shape}, but covers {len(columns)} columns. "
            f"Give one number, or an array of length {len(columns)}."
        )
    return values


def _by_label(series: Any, subject: str, names: Array | None) -> Any:
    if names is None:
        fault = "X has no column names of text to match them with"
    elif lacking := [name for name in names if name not in series.index]:
        fault = f"it lacks the column {lacking[0]!r}"
    elif len(matched := series.loc[names]) > len(names):
        fault = "some are repeated"
    else:
        return matched
    raise ValueError(
        f"{subject} that is a series with labels, but {fault}. Label it with X's column names, or "
        "pass its .to_numpy() to go by position."
    )
