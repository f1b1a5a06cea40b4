"""Whether one fitted model is a special case of another, as a likelihood-ratio test needs."""

from typing import Any, NamedTuple

import numpy as np

from mapreg._fit.mode import Regression, find_mode
from mapreg._likelihoods import Family, Normal
from mapreg._objective.data import Data
from mapreg._posterior.marginals import Marginals
from mapreg._priors.families import Fixed, Flat
from mapreg._priors.prior_blocks import PriorBlock, PriorBlocks
from mapreg._reports.mixed import level_mask
from mapreg._solvers import Settings
from mapreg._terms.columns import Columns
from mapreg._typing import Array

SEED = 0xBE57ED


class Candidate(NamedTuple):
    """One target's fit, with its design."""

    part: Marginals
    likelihood: Family  # as it was stated
    columns: Columns
    X: Any

    @property
    def has_given_prior(self) -> bool:
        """Whether a prior that the data did not choose shrinks or bounds a coefficient."""
        part, learned = self.part, self.part.state.learned
        is_free = part.penalty.unconstrained | part.fixed | level_mask(part)
        chosen = [k for members in (learned.members if learned else []) for k in members]
        for k in *chosen, *part.state.learned_smooths:
            is_free[part.layout.places(part.prior_blocks.items[k].columns)] = True
        return part.prior_blocks.jeffreys or not is_free.all()

    @property
    def random_effects(self) -> list[set[tuple[frozenset[str], str]]]:
        """For each set of correlated ones: each one's grouping, and what it multiplies."""
        blocks = (self.part.prior_blocks.items[k] for k in self.part.prior_blocks.random_effects)
        terms = (
            map(self.columns.definition, self.columns.inputs[b.by_effect[:, 0]]) for b in blocks
        )
        return [{(frozenset(term.categories), term.effect) for term in each} for each in terms]

    def tables(self) -> tuple[Array, Array]:
        """By score, and led by the intercept: which coefficients are free, and the known values."""
        part, layout = self.part, self.part.layout
        pad = [(0, 0), (int(not layout.intercept), 0)]
        free = layout.table(~(part.fixed | level_mask(part))).copy()
        free[:, 0] |= layout.intercept  # a score without one shares that of the others
        return np.pad(free, pad), np.pad(layout.table(part.penalty.mean * part.fixed), pad)


def is_nested(small: Candidate, large: Candidate) -> bool:
    """Whether `large` can give every distribution that `small` can. Neither may be shrunk."""
    if small.has_given_prior or large.has_given_prior:
        return False
    if not large.likelihood.contains(small.likelihood):
        return False
    if not all(any(one <= other for other in large.random_effects) for one in small.random_effects):
        return False
    # A random combination of one design's columns lies in the other's span only if they all do.
    moments = small.part.state.column_moments
    sizes = np.ones(small.columns.width) if moments is None else np.sqrt(moments.variance)
    probe = np.random.default_rng(SEED).uniform(1, 2, 1 + len(sizes))
    probe /= np.append(1, np.where(sizes > 0, sizes, 1))
    # Any further score of the large model is a parameter that `contains` has allowed for.
    for free, known, spanning, offsets in zip(*small.tables(), *large.tables(), strict=False):
        target = _scores(small.X, probe * free + known) - _scores(large.X, offsets)
        if not _is_spanned(target, large.X, spanning):
            return False
    return True


def _scores(X: Any, coefficients: Array) -> Array:
    return np.asarray(coefficients[0] + X @ coefficients[1:])


def _is_spanned(target: Array, X: Any, mask: Array) -> bool:
    chosen, others = np.flatnonzero(mask[1:]), np.flatnonzero(~mask[1:])
    pairs = (Flat(), chosen), (Fixed(0), others)
    blocks = [PriorBlock(None, prior, columns, np.arange(len(columns))) for prior, columns in pairs]
    data = Data.of(Normal(1.0), X, target, None, bool(mask[0]), flat=True)
    raw = find_mode(Regression(data, 0, Settings()), PriorBlocks(blocks, X.shape[1], True), 1.0).raw
    residuals = target - _scores(X, np.pad(raw[0], (int(not mask[0]), 0)))
    return bool(np.sqrt(np.mean(residuals**2)) <= 1e-6 * target.std() + 1e-10 * abs(target).max())
