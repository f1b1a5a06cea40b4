"""Approximate inverses of a Hessian of rows plus diag(ridge), for conjugate gradients."""

from collections.abc import Callable

import numpy as np

from mapreg._linalg.factors import Cholesky, reciprocal
from mapreg._linalg.hessian import Preconditioner
from mapreg._planner.costs import BLOCK_COLUMNS
from mapreg._priors.penalty import FIXED_PRECISION
from mapreg._typing import Array


def by_heavy_block(
    diagonal: Array,
    ridge: Array,
    intercept: bool,
    block_of: Callable[[Array], tuple[Array, float]],
    life: int,
) -> Preconditioner | None:
    """Invert the block of the columns that the prior holds least, and the rest's diagonal.

    Dependencies among those columns, such as full sets of dummies, are what slows conjugate
    gradients, and a sample of the rows has the same ones. `block_of` also gives the share of the
    block that its sample may miss.
    """
    inverse = reciprocal(diagonal + ridge)
    lightness = (
        ridge + 1e-12 * ridge.max(initial=0, where=ridge < FIXED_PRECISION) + 1e-300
    ) * inverse + (diagonal == 0)
    lightness[:intercept] = -1
    heavy = np.argsort(lightness)[:BLOCK_COLUMNS]
    if len(ridge) > BLOCK_COLUMNS:  # part of a set of like columns is worse than none of it
        heavy = heavy[lightness[heavy] < np.median(lightness) / 3]
    if len(heavy) < 2 + intercept:
        return None
    heavy.sort()
    gram, missed = block_of(heavy)
    # Where the sample misjudges a column, its own diagonal is the better guess.
    seen = abs(gram.diagonal() - diagonal[heavy]) < diagonal[heavy] / 2
    if not len(heavy := heavy[seen]):
        return None
    # Damping stands for rows that the sample missed, unless it would swamp a weak prior.
    damping = np.clip(1e3 * lightness[heavy], 1e-11, missed)
    block = Cholesky(gram[np.ix_(seen, seen)], ridge[heavy], damping)

    def precondition(vector: Array) -> Array:
        scaled: Array = vector * inverse
        scaled[heavy] = block.solve(vector[heavy])
        return scaled

    return Preconditioner(precondition, life)


def by_prior(diagonal: Array, ridge: Array, intercept: bool, n_rows: int) -> Preconditioner:
    """Scale by the prior, which keeps every iterate in the span of the few rows."""
    first = int(intercept)
    inverse = np.empty_like(ridge)
    spread = 1 / ridge[first:] if ridge[first:].all() else np.ones(len(ridge) - first)
    inverse[first:] = spread / (1 + diagonal[first:] @ spread / n_rows)
    inverse[:first] = 1 / diagonal[:first]
    return Preconditioner(lambda vector: vector * inverse)


def by_score(blocks: Array, ridge: Array, life: int) -> Preconditioner:
    """Invert each score's block of a softmax's Hessian; with no `life`, `blocks` is a diagonal."""
    if life:
        pairs = zip(blocks, ridge, strict=True)
        inverses = np.array([Cholesky(block, part, 1e-8).inverse() for block, part in pairs])
    else:
        inverses = reciprocal(blocks.reshape(ridge.shape) + ridge)
    even = bool((ridge == ridge[0]).all())
    variances = reciprocal(ridge[0])
    mean = np.full(len(ridge), 1 / len(ridge))

    def precondition(vector: Array) -> Array:
        runs = vector.reshape(ridge.shape)
        # The data says nothing of a shift common to all scores, and an even prior wants none.
        common = mean @ runs if even else 0
        runs = runs - common
        runs = (inverses @ runs[:, :, None])[:, :, 0] if life else np.multiply(runs, inverses, runs)
        if even:
            runs += common * variances - mean @ runs
        return np.ravel(runs)

    return Preconditioner(precondition, life)
