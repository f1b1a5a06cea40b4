"""The conditional modes of the random effects, and the factor of their precision there."""

from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mapreg._linalg.block_schur import BlockSchur
from mapreg._objective.mixed.panel import GroupedRows, Panel, Sums
from mapreg._objective.mixed.parameters import Parameters, curvatures, log_densities
from mapreg._typing import Array

MAX_STEPS = 200
STRIDE = 2.0  # the most that an undamped step moves a score, under a log or a logit link
ROUNDING = 1e-13
CONCAVE = 0.9  # the most of a level's prior precision that its rows may cancel
ROUGHEST = 0.1  # twice the increase that may be left when the steps give out


class Modes(NamedTuple):
    v: Array
    value: float  # log p(y | v) - v @ v / 2
    gradient: Array
    step: Array  # Newton's, from here
    factor: BlockSchur  # of minus the Hessian


def conditional_modes(panel: Panel, at: Parameters, start: Array, tol: float) -> Modes | None:
    """Newton's method, until twice the increase that is left is under `tol`. None if it fails."""
    by_term = np.zeros(len(at.design.scores))
    for scale, _, term, _ in at.design.links:
        by_term[term] += abs(at.scales[scale]) * at.likelihood.self_concordant
    reach = at.design.repeated(by_term, panel.n_levels)
    best = _expanded(panel, at, start) or _expanded(panel, at, 0 * start)
    if best is None:
        return None
    step = None
    for _ in range(MAX_STEPS):
        if best.gradient @ best.step < tol:
            return best
        if step is None:
            # Far from a row's peak its curvature is a poor guide, and a step could overflow.
            is_far = (abs(best.step) * reach).max() > STRIDE
            step = ((is_far and _expanded(panel, at, best.v, damped=True)) or best).step
        trial = _expanded(panel, at, best.v + step)
        if trial and trial.value >= best.value - ROUNDING * (abs(best.value) + len(start)):
            if (
                trial.value <= best.value
                and trial.gradient @ trial.step >= best.gradient @ best.step
            ):
                break  # rounding hides the rest
            best, step = trial, None
        else:
            step = step / 4
    return best if best.gradient @ best.step < ROUGHEST else None


def rescaled(v: Array, prior_shares: Array, ratios: Array | float) -> Array:
    """Each level's mode once its scale is `ratios` times as large, were its likelihood normal."""
    moved = v * ratios / (ratios**2 * (1 - prior_shares) + prior_shares)
    return np.asarray(np.nan_to_num(moved, posinf=0, neginf=0))


def _expanded(panel: Panel, at: Parameters, v: Array, damped: bool = False) -> Modes | None:
    value, gradient, *parts = panel.sum(partial(_sums, at, panel.n_levels, v, damped))
    if not np.isfinite(value):
        return None
    with suppress(np.linalg.LinAlgError):  # where it is not concave, or after a wild trial step
        if not at.likelihood.self_concordant:
            np.linalg.cholesky(parts[0] + CONCAVE * np.eye(parts[0].shape[1]))
        factor = BlockSchur(*parts)
        return Modes(v, value - v @ v / 2, gradient - v, factor.solve(gradient - v), factor)
    return None if damped or at.likelihood.self_concordant else _expanded(panel, at, v, True)


def _sums(at: Parameters, n_levels: int, v: Array, damped: bool, rows: GroupedRows) -> Sums:
    """The log-likelihood, its gradient in v, and the parts of a `BlockSchur` for its Hessian."""
    terms = at.design.scores
    scores = at.scores(rows, v[rows.places, None])
    weights = rows.response.mass
    values, slopes = log_densities(at.likelihood, rows.response, scores)
    curvature = curvatures(at.likelihood, rows.response, scores, damped)[..., 0] * weights
    loadings = at.loadings(rows)
    pulls = loadings * slopes[terms, :, 0] * weights
    gradient = np.bincount(rows.places.ravel(), pulls.ravel(), len(v))

    width = at.design.effects[0].width
    n_first = n_levels * width
    n_rest = len(v) - n_first
    blocks = np.zeros((n_levels, width, width))
    border: list[Any] = []
    corner = np.zeros(n_rest**2)
    for one, other in product(range(len(terms)), repeat=2):
        entries = loadings[one] * loadings[other] * curvature[terms[one], terms[other]]
        left, right = rows.places[one], rows.places[other]
        if max(one, other) < width:
            blocks[:, one, other] = np.bincount(left // width, entries, n_levels)
        elif one < width:
            border.append(sparse.csr_array((entries, (left, right - n_first)), (n_first, n_rest)))
        elif other >= width:
            np.add.at(corner, (left - n_first) * n_rest + right - n_first, entries)
    between = sum(border[1:], border[0]) if border else np.zeros((n_first, 0))
    return values[:, 0] @ weights, gradient, blocks, between, corner.reshape(n_rest, n_rest)
