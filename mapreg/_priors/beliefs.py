"""The priors that a user stated, matched to columns and checked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.special import gammaln

from mapreg._linalg.hessian import Coupling, joined
from mapreg._priors.base import Prior
from mapreg._priors.checks import checked_prior
from mapreg._priors.families import Fixed, Flat, Gaussian
from mapreg._priors.groups import Groups
from mapreg._priors.joint import GroupLaplace, JointGaussian, MultivariateGaussian, RandomWalk
from mapreg._priors.keys import LEVEL, Match, assign_columns
from mapreg._priors.penalty import Curved, Penalty
from mapreg._terms.columns import Columns
from mapreg._typing import Array

ZERO = np.zeros(1)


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
            checked = checked_prior(prior, "The prior", every, columns, positive)
            return cls(
                [Belief(None, checked, every, every)],
                width,
                False,
                None,
                dict.fromkeys(columns.levels, 0),
            )
        matches, unnamed = assign_columns(list(prior), columns)
        items = []
        whole = {}
        for (key, stated), (_, matched, kept) in zip(prior.items(), matches, strict=True):
            checked = checked_prior(stated, f"The prior for {key!r}", matched, columns, positive)
            items.append(Belief(key, checked, matched[kept], kept))
        _require_whole_walks(items, matches)
        if len(unnamed):
            rest = Gaussian(lower=0 if positive else None)
            items.append(Belief(None, rest, unnamed, np.arange(len(unnamed))))
        for column in columns.levels:
            coefficients = columns.coefficients([column])
            covering = [
                (m.kind, k)
                for k, m in enumerate(matches)
                if m.kind != LEVEL and np.isin(coefficients, m.places).all()
            ]
            if covering or np.isin(coefficients, unnamed).any():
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
        spanned = intercept or any(walked[span].all() and not flat[span].all() for span in spans)
        first = np.array(
            [span[0] for span in spans if flat[span].all()][0 if spanned else 1 :], dtype=int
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
    def lone(self) -> bool:
        """Whether one prior covers every coefficient, in their order."""
        return len(self.items) == 1 and not self.by_key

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
        """A belief's scale in its coefficients' units: one number if they share it, or an array."""
        if not belief.prior.autoscale:
            return belief.values("scale")
        assert self.spread is not None
        return belief.values("scale") / self.spread[belief.columns]

    def normaliser(self, n_scores: int) -> float:
        """The log-density at the means, leaving out flat priors and the mass that bounds remove."""
        total = 0.0
        for belief in self.items:
            prior = belief.prior
            scale = self._scale(belief)
            peak = prior.log_density(ZERO)[0]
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
        curved = []
        labels = np.zeros(width, dtype=int)
        weights = [0.0]
        for belief in self.items:
            family = belief.prior
            scale = self._scale(belief)
            index = slice(int(intercept), None) if self.lone else belief.columns + intercept
            mean[index] = belief.values("mean")
            if family.lower is not None or family.upper is not None:
                lower[index] = belief.values("lower", -np.inf)
                upper[index] = belief.values("upper", np.inf)
            if isinstance(family, GroupLaplace) and scale < np.inf:
                _, group_numbers, sizes = np.unique(belief.values("groups"), False, True, True)
                labels[index] = len(weights) + group_numbers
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
        """The coupling of each joint Gaussian prior, by its place in `items`.

        A flat direction that no data can see gets the same prior, which puts it at zero.
        """
        found = {}
        for number, (_, prior, columns, kept) in enumerate(self.items):
            if not (isinstance(prior, JointGaussian) and len(kept) and prior.scale != np.inf):
                continue
            rows, scales = prior._combinations(kept)
            flat = prior._flat_directions(len(kept))
            unseen = int(number in self.totals)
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


def _require_whole_walks(items: list[Belief], matches: list[Match]) -> None:
    """A level that another key takes is left out of a walk, which is no way to set a reference."""
    pairs = list(zip(items, matches, strict=True))
    walked = [
        match.places
        for belief, match in pairs
        if isinstance(belief.prior, RandomWalk) and len(belief.kept)
    ]
    for belief, match in pairs:
        if (
            match.kind == LEVEL
            and isinstance(belief.prior, Fixed)
            and any(match.places[0] in each for each in walked)
        ):
            raise ValueError(
                f"Fixing {belief.key!r} would cut it out of its RandomWalk. Drop that key, and "
                "compare the other levels with it by summary(contrasts=...)."
            )
