"""The priors that a user stated, matched to columns and checked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.special import gammaln

from mapreg._linalg.hessian import Coupling, joined
from mapreg._priors.base import Prior
from mapreg._priors.columns import Columns
from mapreg._priors.families import BY_NAME, Fixed, Flat, Gaussian
from mapreg._priors.groups import Groups
from mapreg._priors.joint import GroupLaplace, JointGaussian, MultivariateGaussian, RandomWalk
from mapreg._priors.keys import LEVEL, assign_columns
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
    """A belief for every coefficient.

    `spread` holds the standard deviations that `autoscale` needs. `whole_columns` gives each
    category the item that covers its levels alike. `totals` gives each random walk whose columns
    sum to a constant, which the intercept can absorb, that constant.
    """

    items: list[Belief]
    n_features: int
    by_key: bool = False
    spread: Array | None = None
    whole_columns: dict[int, int] = field(default_factory=dict)
    totals: dict[int, float] = field(default_factory=dict)

    @classmethod
    def of(cls, prior: Any, columns: Columns, positive: bool = False) -> Self:
        width = columns.width
        if not isinstance(prior, Mapping):
            every = np.arange(width)
            checked = _checked(prior, "The prior", every, columns, positive)
            return cls(
                [Belief(None, checked, every, every)],
                width,
                False,
                None,
                dict.fromkeys(columns.levels, 0),
            )
        matches, unnamed = assign_columns(list(prior), columns)
        items, whole = [], {}
        for (key, stated), (_, matched, kept) in zip(prior.items(), matches, strict=True):
            checked = _checked(stated, f"The prior for {key!r}", matched, columns, positive)
            items.append(Belief(key, checked, matched[kept], kept))
        if len(unnamed):
            rest = Gaussian(lower=0 if positive else None)
            items.append(Belief(None, rest, unnamed, np.arange(len(unnamed))))
        for column in columns.levels:
            own = columns.coefficients([column])
            covering = [
                (m.kind, k)
                for k, m in enumerate(matches)
                if m.kind != LEVEL and np.isin(own, m.places).all()
            ]
            if covering or np.isin(own, unnamed).any():
                whole[column] = min(covering)[1] if covering else len(matches)
        return cls(items, width, True, None, whole)

    def with_references(self, columns: Columns, intercept: bool, tuned_is_flat: bool) -> Self:
        """Fix at zero the first level of each category that has a flat prior, as R does.

        Without an intercept, the first such category stands in for one and keeps all its levels.
        """
        flat, walked = np.zeros((2, self.n_features), dtype=bool)
        for belief in self.items:
            scale = (
                np.nan if belief.learned else belief.values("scale", np.inf if tuned_is_flat else 1)
            )
            flat[belief.columns] = (scale == np.inf) & (
                belief.values("lower", -np.inf) < belief.values("upper", np.inf)
            )
            walked[belief.columns] = isinstance(belief.prior, RandomWalk)
        spans = [columns.coefficients([column]) for column in sorted(columns.levels)]
        spanned = intercept or any(walked[own].all() and not flat[own].all() for own in spans)
        first = np.array(
            [own[0] for own in spans if flat[own].all()][0 if spanned else 1 :], dtype=int
        )
        if not len(first):
            return self
        masks = (~np.isin(belief.columns, first) for belief in self.items)
        items = [
            b._replace(columns=b.columns[m], kept=b.kept[m])
            for b, m in zip(self.items, masks, strict=True)
        ]
        return replace(self, items=[*items, Belief(None, Fixed(0), first, np.arange(len(first)))])

    def require_effect(self, n_scores: int) -> None:
        stated = (b for b in self.items if b.key is not None or b is self.items[0])
        if n_scores > 1 and any(isinstance(belief.prior, Fixed) for belief in stated):
            raise ValueError(
                "A Fixed prior has no effect with three classes or more: it adds the same to every "
                "class's score, which cancels. Drop the column, or give it another prior."
            )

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
            return (
                None
                if isinstance(self.items[0].prior, MultivariateGaussian)
                else self.items[0].prior
            )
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
        return type(self)(
            items, self.n_features, self.by_key, self.spread, self.whole_columns, self.totals
        )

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

    def normaliser(self, n_scores: int) -> float:
        """The log-density at the means, leaving out flat priors and the mass that bounds remove."""
        total = 0.0
        for belief in self.items:
            prior = belief.prior
            scale, peak = self._scale(belief), prior.log_density(ZERO)[0]
            if isinstance(prior, JointGaussian):
                scale = scale * prior._combinations(belief.kept)[1]
            if isinstance(prior, GroupLaplace) and scale < np.inf:
                sizes = np.unique(belief.values("groups"), return_counts=True)[1]
                size = sizes * n_scores  # the volume of a ball, times the integral along its radius
                volume = size / 2 * np.log(np.pi * scale**2 / sizes) - gammaln(size / 2 + 1)
                total -= (volume + gammaln(size + 1)).sum() / n_scores
            elif scale.ndim:
                total += (peak - np.log(scale[scale < np.inf])).sum()
            elif scale < np.inf:
                total += len(belief.columns) * (peak - np.log(scale))
        return float(n_scores * total)

    def penalty(self, intercept: bool, n_scores: int = 1) -> Penalty:
        """The arrays for `n_scores` runs of coefficients, each led by a flat intercept if asked."""
        width = self.n_features + intercept
        mean, l1, precision, lower, upper = arrays = np.zeros((5, width))
        lower[:], upper[:] = -np.inf, np.inf
        curved, labels, weights = [], np.zeros(width, dtype=int), [0.0]
        for belief in self.items:
            family, scale = belief.prior, self._scale(belief)
            alone = len(self.items) == 1 and not self.by_key
            index = slice(int(intercept), None) if alone else belief.columns + intercept
            mean[index] = belief.values("mean")
            if family.lower is not None or family.upper is not None:
                lower[index] = belief.values("lower", -np.inf)
                upper[index] = belief.values("upper", np.inf)
            if isinstance(family, GroupLaplace) and scale < np.inf:
                _, own, sizes = np.unique(belief.values("groups"), False, True, True)
                labels[index] = len(weights) + own
                weights += list(np.sqrt(sizes) / scale)
            elif family.kink:
                l1[index] = family.kink / scale
            if family.quadratic and not isinstance(family, JointGaussian):
                precision[index] = family.curvature(ZERO)[0] / scale / scale
            elif not family.quadratic and (proper := self.scales(belief) < np.inf).any():
                every = belief.columns[proper] + intercept + width * np.arange(n_scores)[:, None]
                scale = np.tile(self.scales(belief)[proper], n_scores)
                curved.append(Curved(family, every.ravel(), scale))
        if n_scores > 1:
            mean, l1, precision, lower, upper = np.tile(arrays, n_scores)
        groups = Groups(np.tile(labels, n_scores), np.array(weights)) if len(weights) > 1 else None
        coupling = joined(list(self.couplings(intercept, n_scores).values()))
        return Penalty(mean, l1, precision, lower, upper, curved, 1.0, coupling, groups)

    def couplings(self, intercept: bool, n_scores: int) -> dict[int, Coupling]:
        """Those of the joint Gaussian priors, by item.

        A flat direction that no data can see gets the same prior, which puts it at zero.
        """
        found = {}
        for number, (_, prior, columns, kept) in enumerate(self.items):
            if not (isinstance(prior, JointGaussian) and len(kept) and prior.scale != np.inf):
                continue
            rows, scales = prior._combinations(kept)
            flat, unseen = prior._flat_directions(len(kept)), int(number in self.totals)
            each = sparse.vstack([rows, sparse.csr_array(flat[:unseen])])
            parts = [sparse.kron(sparse.eye_array(n_scores), each)]
            if n_scores > 1:  # a softmax ignores what all classes share
                parts.append(sparse.csr_array(np.tile(flat[unseen:], n_scores)))
            rows = sparse.coo_array(sparse.vstack(parts))
            scales = np.tile(np.append(scales, np.ones(unseen)), n_scores)
            scales = np.pad(scales, (0, rows.shape[0] - len(scales)), constant_values=1)
            width = self.n_features + intercept
            places = (columns + intercept + width * np.arange(n_scores)[:, None]).ravel()
            shape = len(scales), n_scores * width
            if len(scales):
                rows = sparse.csr_array((rows.data, (rows.row, places[rows.col])), shape)
                found[number] = Coupling(rows, (scales * self._scale(self.items[number])) ** -2.0)
        return found


def _checked(prior: Any, subject: str, columns: Array, layout: Columns, positive: bool) -> Prior:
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
    names = layout.known_names
    if isinstance(prior, MultivariateGaussian):
        prior = prior._with(covariance=_square_by_label(prior.covariance, subject, columns, names))
    if isinstance(prior, GroupLaplace) and _has_labels(prior.groups):
        own = None if names is None else names[columns]
        prior = prior._with(groups=_by_label(prior.groups, f"{subject} has a groups", own))
    prior = prior._covering(subject, layout.inputs[columns])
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
    checked: Prior = prior._with(**arrays)
    return checked


def _numbers(value: Any, name: str, subject: str, columns: Array, names: Array | None) -> Array:
    """One number, or one for each of the columns. A pandas series is matched by label."""
    if _has_labels(value):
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


def _has_labels(value: Any) -> bool:
    return hasattr(value, "loc") and value.index.tolist() != list(range(len(value)))


def _square_by_label(value: Any, subject: str, columns: Array, names: Array | None) -> Any:
    for _ in range(2 if _has_labels(value) else 0):
        value = _by_label(
            value, f"{subject} has a covariance", None if names is None else names[columns]
        ).T
    return value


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
        f"{subject} with labels, but {fault}. Label it with X's column names, or "
        "pass its .to_numpy() to go by position."
    )
