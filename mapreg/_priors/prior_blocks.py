"""The priors that a user stated, matched to columns and checked."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from mapreg._linalg.block_diagonal import within_levels
from mapreg._linalg.hessian import Coupling, joined
from mapreg._priors.base import BlockPenalty, Prior
from mapreg._priors.checks import Coverage
from mapreg._priors.defaults import default_priors
from mapreg._priors.families import BY_NAME, Fixed, Flat, Gaussian
from mapreg._priors.groups import Groups
from mapreg._priors.keys import COLUMN, LEVEL, OWN_PRIOR, Match, assign_columns
from mapreg._priors.penalty import Curved, Penalty
from mapreg._priors.reference_levels import Freedom, reference_places
from mapreg._terms.columns import Columns
from mapreg._terms.layout import Layout
from mapreg._typing import Array


class PriorBlock(NamedTuple):
    """One prior and its columns.

    `key` is the dict's key, or None for a lone prior and for the columns that a dict leaves out.
    Arrays in the prior have an entry for each column that the key matches, and `kept` picks
    those that no stronger key took.
    """

    key: Any
    prior: Prior
    columns: Array
    kept: Array
    grouping: int | None = None  # the first column with its categories, if it is a random effect

    @property
    def tuned(self) -> bool:
        """Whether it takes its scale from the estimator."""
        return self.prior.scale is None

    @property
    def learned(self) -> bool:
        """Whether it learns a scale of its own from the evidence."""
        return isinstance(self.prior.scale, str)

    @property
    def known(self) -> bool:
        """Whether it gives its coefficients outright, as a normal prior of no width."""
        return bool(self.prior._normal_scale(1.0) == 0)

    @property
    def smooth(self) -> bool:
        """Whether it has no L1 term and no bound. A known coefficient is simply left out."""
        prior = self.prior
        return self.known or (not prior.kink and prior.lower is None and prior.upper is None)

    @property
    def by_effect(self) -> Array:
        """A random effect's `columns`, with a row for each of a level's effects."""
        root = self.prior._with_scale(1.0)._level_root()
        return self.columns.reshape(1 if root is None else len(root), -1)

    def without(self, columns: Array) -> Self:
        left = ~np.isin(self.columns, columns)
        return self._replace(columns=self.columns[left], kept=self.kept[left])

    def values(self, name: str, default: float = np.nan) -> Any:
        """A parameter of the prior: one number, or one for each of `columns`."""
        value = getattr(self.prior, name)
        if isinstance(value, np.ndarray) and value.ndim:
            return value[self.kept]
        return np.float64(default if value is None else value)


@dataclass(frozen=True)
class PriorBlocks:
    """A prior for every coefficient.

    `spread` holds the standard deviations that `autoscale` needs. `whole_columns` gives each
    category the item that covers its levels alike. `totals` gives each random walk whose columns
    sum to a constant, which the intercept can absorb, that constant. `splines` are the items that
    cover a formula's smooths.
    """

    items: list[PriorBlock]
    n_features: int
    by_key: bool = False
    spread: Array | None = None
    whole_columns: dict[int, int] = field(default_factory=dict)
    totals: dict[int, float] = field(default_factory=dict)
    splines: tuple[int, ...] = ()

    @classmethod
    def of(cls, prior: Any, columns: Columns, positive: bool = False) -> Self:
        if not (isinstance(prior, Mapping) or columns.with_role(*OWN_PRIOR)):
            every = np.arange(columns.width)
            checked = _checked(prior, "The prior", every, columns, positive)
            items = [PriorBlock(None, checked, every, every)]
            return cls(items, columns.width, whole_columns=dict.fromkeys(columns.levels, 0))
        by_key = prior if isinstance(prior, Mapping) else {"*": prior}
        matches, unnamed = assign_columns(list(by_key), columns)
        items = []
        for (key, stated), (kind, matched, kept) in zip(by_key.items(), matches, strict=True):
            subject = f"The prior for {key!r}" if by_key is prior else "The prior"
            checked = _checked(stated, subject, matched, columns, positive)
            is_own = kind == COLUMN and len(kept) and not np.ptp(columns.inputs[matched])
            grouping = _grouping_column(checked, columns, matched[0]) if is_own else None
            items.append(PriorBlock(key, checked, matched[kept], kept, grouping))
        _require_whole_walks(items, matches)
        whole = {}
        for column in columns.levels:
            span = columns.coefficients([column])
            if covering := [(m.kind, k) for k, m in enumerate(matches) if m.covers(span)]:
                whole[column] = min(covering)[1]
        left = set(columns.inputs[unnamed].tolist())
        special = [j for j in columns.with_role(*OWN_PRIOR) if j in left]
        for key, default, members in default_priors(columns, special):
            places = columns.coefficients(members)
            is_random = columns.definition(members[0]).role == "random"
            grouping = columns.grouping(members[0]) if is_random else None
            whole |= dict.fromkeys(columns.levels.keys() & members, len(items))
            items.append(PriorBlock(key, default, places, np.arange(len(places)), grouping))
        if len(unnamed := unnamed[~np.isin(columns.inputs[unnamed], special)]):
            whole = dict.fromkeys(columns.levels.keys() & left, len(items)) | whole
            rest = Gaussian(lower=0 if positive else None)
            items.append(PriorBlock(None, rest, unnamed, np.arange(len(unnamed))))
        of_smooths = np.isin(columns.inputs, columns.with_role("smooth"))
        splines = tuple(k for k, item in enumerate(items) if of_smooths[item.columns].any())
        walks = (k for k in splines if items[k].prior._n_flat_directions(len(items[k].columns)))
        return cls(items, columns.width, True, None, whole, dict.fromkeys(walks, 0.0), splines)

    @classmethod
    def of_flat(cls, columns: Columns, positive: bool) -> Self:
        """A flat prior on every coefficient, a formula's smooths and random effects included."""
        every = np.arange(columns.width)
        flat = PriorBlock(None, Flat(lower=0 if positive else None), every, every)
        return cls([flat], columns.width, whole_columns=dict.fromkeys(columns.levels, 0))

    def with_references(self, columns: Columns, intercept: bool, tuned_is_flat: bool) -> Self:
        """Fix at zero the levels that R's treatment coding drops, where the priors are flat.

        Without an intercept, the first such category stands in for one and keeps all its levels.
        """
        flat, known = np.zeros((2, self.n_features), dtype=bool)
        degrees = np.zeros(self.n_features, dtype=int)
        for block in self.items:
            default = np.inf if tuned_is_flat else 1
            scale = np.nan if block.learned else block.values("scale", default)
            has_room = block.values("lower", -np.inf) < block.values("upper", np.inf)
            flat[block.columns] = (scale == np.inf) & has_room
            known[block.columns] = np.logical_not(has_room)
            degrees[block.columns] = block.prior._n_flat_directions(len(block.columns))
        if not len(first := reference_places(columns, intercept, Freedom(flat, known, degrees))):
            return self
        items = [prior_block.without(first) for prior_block in self.items]
        return replace(
            self, items=[*items, PriorBlock(None, Fixed(0), first, np.arange(len(first)))]
        )

    def require_effect(self, shift_invariant: bool) -> None:
        stated = (b for b in self.items if b.key is not None or b is self.items[0])
        if shift_invariant and any(prior_block.known for prior_block in stated):
            raise ValueError(
                "A Fixed prior has no effect with three classes or more, nor has an offset: it "
                "adds the same to every class's score, which cancels. Drop the column, or give it "
                "another prior."
            )

    @property
    def jeffreys(self) -> bool:
        """Whether the prior is Jeffreys', which is over all the coefficients that are not known."""
        kinds = {b.prior._from_information for b in self.items if len(b.columns) and not b.known}
        if len(kinds) > 1:
            raise ValueError(
                "Jeffreys' prior is over all the coefficients, so only Fixed ones can be beside "
                "it, and no smooth or random effect. Give it alone, or under '*'."
            )
        return any(b.prior._from_information for b in self.items) and kinds != {False}

    @property
    def random_effects(self) -> list[int]:
        """The places in `items` of the random effects."""
        return [k for k, item in enumerate(self.items) if item.grouping is not None]

    @property
    def lone(self) -> bool:
        """Whether one prior covers every coefficient, in their order."""
        return len(self.items) == 1 and not self.by_key

    @property
    def autoscaled(self) -> bool:
        return any(prior_block.prior.autoscale for prior_block in self.items)

    @property
    def smooth(self) -> bool:
        return all(prior_block.smooth for prior_block in self.items)

    @property
    def flat(self) -> bool:
        """Whether every prior is flat by its family, and not just by an infinite scale."""
        return all(not b.prior._takes_scale and b.prior.scale == np.inf for b in self.items)

    def leader(self, stated: "PriorBlocks") -> Prior | None:
        """The prior whose scale stands for all: the only one, or the first that was tuned."""
        if not self.by_key:
            prior = self.items[0].prior
            return prior if prior._takes_scale or prior.scale == np.inf else None
        pairs = zip(self.items, stated.items, strict=True)
        return next((prior_block.prior for prior_block, given in pairs if given.tuned), None)

    def with_variance(self, variance: Array) -> Self:
        """Record the columns' variances; a constant column counts as having unit spread."""
        return replace(self, spread=np.sqrt(np.where(variance > 0, variance, 1)))

    def filled(self, fill: Callable[[Prior], Prior]) -> Self:
        """Apply `fill` to each prior that takes its scale from the estimator."""
        items = [b._replace(prior=fill(b.prior)) if b.tuned else b for b in self.items]
        return replace(self, items=items)

    def of_columns(self, columns: Array) -> Self:
        """The priors of these sorted columns, in the same places. Other blocks are left empty."""
        items = []
        for item in self.items:
            if np.isin(item.columns, columns).all() and item.grouping is None:
                items.append(item._replace(columns=columns.searchsorted(item.columns)))
            else:
                items.append(PriorBlock(item.key, Flat(), item.columns[:0], item.kept[:0]))
        spread = None if self.spread is None else self.spread[columns]
        return replace(self, items=items, n_features=len(columns), spread=spread, whole_columns={})

    def with_scales(self, scales: Mapping[int, Any]) -> Self:
        """With these scales for the priors at these places in `items`."""
        items = list(self.items)
        for k, scale in scales.items():
            items[k] = items[k]._replace(prior=items[k].prior._with_scale(scale))
        return replace(self, items=items)

    def at_scale(self, scale: float) -> Self:
        return self.filled(lambda prior: prior._with(scale=scale))

    def stated(self) -> Any:
        """The priors in the form in which they were given."""
        if self.by_key:
            return {
                prior_block.key: prior_block.prior
                for prior_block in self.items
                if prior_block.key is not None
            }
        return self.items[0].prior

    def scales(self, prior_block: PriorBlock) -> Array:
        """The scale of each of a block's coefficients, in their own units."""
        return np.full(len(prior_block.columns), self._scale(prior_block))

    def level_covariance(self, block: PriorBlock) -> Array:
        """That of one level's random effects. Under `autoscale` it is the mean over the levels."""
        root = block.prior._level_root()
        return np.mean(self.scales(block) ** 2).reshape(1, 1) if root is None else root @ root.T

    def covariance_root(self, levels: Mapping[int, Array]) -> Any:
        """A sparse root of the prior covariance of some random effects' levels, and zero elsewhere.

        By their places in `items`, `levels` has their columns, with a row for each effect.
        """
        parts = []
        for k, columns in levels.items():
            root = self.items[k].prior._level_root()
            root = np.sqrt(self.level_covariance(self.items[k])) if root is None else root
            parts.append(within_levels(root.T, columns, self.n_features))
        return sparse.vstack(parts).T

    def _scale(self, prior_block: PriorBlock) -> Any:
        """A block's scale in its coefficients' units: one number if they share it, or an array."""
        if not prior_block.prior.autoscale:
            return prior_block.values("scale")
        assert self.spread is not None
        return prior_block.values("scale") / self.spread[prior_block.columns]

    def tuned_mask(self, layout: Layout) -> Array:
        """A mask of the coefficients whose prior takes its scale from the estimator."""
        tuned = np.zeros(layout.shape[1], dtype=bool)
        for prior_block in self.items:
            tuned[prior_block.columns + layout.intercept] = prior_block.tuned
        return layout.by_column(tuned)

    def normaliser(self, layout: Layout) -> float:
        """The log-density at the means, leaving out flat priors and the mass that bounds remove."""
        total = 0.0
        for prior_block in self.items:
            scale = self._scale(prior_block)
            for mask, n_scores in layout.patterns(prior_block.columns):
                scales = scale[mask] if scale.ndim else scale
                total += n_scores * prior_block.prior._log_peak(
                    scales, prior_block.kept[mask], n_scores
                )
        return total

    def penalty(self, layout: Layout) -> Penalty:
        """A column's prior covers its coefficient in every score. Intercepts have none."""
        intercept, width = layout.intercept, layout.shape[1]
        mean, l1, precision, lower, upper = arrays = np.zeros((5, width))
        lower[:], upper[:] = -np.inf, np.inf
        curved = []
        labels = np.zeros(width, dtype=int)
        weights = [0.0]
        couplings = []
        for prior_block, block in zip(self.items, self._blocks(layout), strict=True):
            index = slice(int(intercept), None) if self.lone else prior_block.columns + intercept
            mean[index] = prior_block.values("mean")
            lower[index] = prior_block.values("lower", -np.inf)
            upper[index] = prior_block.values("upper", np.inf)
            l1[index] = block.l1
            precision[index] = block.precision
            couplings += [block.coupling] if block.coupling else []
            if block.groups:
                labels[index] = len(weights) + block.groups.labels
                weights += list(block.groups.weights)
            if (
                not prior_block.prior.quadratic
                and (proper := self.scales(prior_block) < np.inf).any()
            ):
                scales = np.zeros(width)
                scales[index] = self.scales(prior_block)
                places = layout.places(prior_block.columns[proper])
                curved.append(Curved(prior_block.prior, places, scales[layout.columns_of(places)]))
        if not layout.is_glm:
            mean, l1, precision, lower, upper = map(layout.by_column, arrays)
        groups = Groups(layout.by_column(labels), np.array(weights)) if len(weights) > 1 else None
        return Penalty(mean, l1, precision, lower, upper, curved, 1.0, joined(couplings), groups)

    def couplings(self, layout: Layout) -> dict[int, Coupling]:
        """The coupling of each prior that has one, by its place in `items`."""
        blocks = enumerate(self._blocks(layout))
        return {k: block.coupling for k, block in blocks if block.coupling}

    def _blocks(self, layout: Layout) -> Iterator[BlockPenalty]:
        """Each prior's part of the penalty, with its coupling's rows laid over all of theta."""
        for k, prior_block in enumerate(self.items):
            scale = self._scale(prior_block)
            block = prior_block.prior._block_penalty(
                scale, prior_block.kept, layout.n_shared, k in self.totals
            )
            is_joint = block.coupling or block.groups
            if is_joint and not all(mask.all() for mask, _ in layout.patterns(prior_block.columns)):
                raise ValueError(
                    f"{type(prior_block.prior).__name__} is a prior on its columns together, but "
                    "one of the likelihood's predictors has only some. Give it all, or none."
                )
            if block.coupling:
                places = layout.places(prior_block.columns)
                block = block._replace(coupling=_laid_over(block.coupling, places, layout.size))
            yield block


def _laid_over(coupling: Coupling, places: Array, size: int) -> Coupling | None:
    """A block's coupling at these `places` of theta, which may hold several copies of the block."""
    if not (n_copies := len(places) // coupling.rows.shape[1]):
        return None
    rows = coupling.rows.tocsr()
    indices = places.reshape(n_copies, -1)[:, rows.indices].ravel()
    starts = np.append(0, np.tile(np.diff(rows.indptr), n_copies).cumsum())
    laid = np.tile(rows.data, n_copies), indices, starts
    rows = sparse.csr_array(laid, (len(starts) - 1, size))
    return Coupling(rows, np.tile(coupling.weights, n_copies))


def _grouping_column(prior: Prior, columns: Columns, place: int) -> int | None:
    """A random effect is a category whose own key has `Gaussian(scale="evidence")`."""
    column = int(columns.inputs[place])
    is_random = isinstance(prior.scale, str) and prior._normal_scale(1.0) is not None
    return columns.grouping(column) if is_random and column in columns.levels else None


def _checked(prior: Any, subject: str, places: Array, columns: Columns, positive: bool) -> Prior:
    """What the user gave for the coefficients at `places`, as a checked copy of a prior."""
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
    names = None if columns.known_names is None else columns.known_names[places]
    return prior._covering(Coverage(subject, columns.inputs[places], names, positive))


def _require_whole_walks(items: list[PriorBlock], matches: list[Match]) -> None:
    """A level that another key takes is left out of a walk, which is no way to set a reference."""
    pairs = list(zip(items, matches, strict=True))
    fixed = [(b.key, match.places[0]) for b, match in pairs if match.kind == LEVEL and b.known]
    walks = [(b.prior, m.places) for b, m in pairs if b.prior._orders_levels and len(b.kept)]
    for (key, place), (walk, places) in product(fixed, walks):
        if place in places:
            raise ValueError(
                f"Fixing {key!r} would cut it out of its {type(walk).__name__}. Drop "
                "that key, and compare the other levels with it by summary(contrasts=...)."
            )
