"""Wald tests of whole terms, from the posterior's covariance or from the sandwich."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import chdtrc, fdtrc

from mapreg._linalg.factors import inverse_root
from mapreg._posterior.marginals import Marginals
from mapreg._reports.hypotheses import Hypothesis
from mapreg._reports.sandwich import Sandwich
from mapreg._reports.satterthwaite import satterthwaite_df
from mapreg._typing import Array

BATCH = 256  # contrasts whose covariance is found at once
SINGULAR = 1e-10  # an eigenvalue of their correlation matrix, as with fewer clusters than contrasts

Test = tuple[float, float, float]  # the statistic, the numerator's df, and the p-value


class _Wald(NamedTuple):
    chi_squared: float
    df: float
    axes: Any  # the contrasts turned so that they are uncorrelated, as changes of theta
    widths: Array


def joint_tests(
    part: Marginals,
    hypotheses: list[Hypothesis],
    sandwich: Sandwich | None,
    drop: Callable[[Any], float] | None,
) -> dict[str, Test]:
    """With `drop`, which gives twice the fall of the profile, they are likelihood-ratio tests."""
    found: dict[str, Test] = {each.label: (np.nan, np.nan, np.nan) for each in hypotheses}
    bounded = (np.isfinite(part.penalty.lower) | np.isfinite(part.penalty.upper)) & ~part.fixed
    usable = [h for h in hypotheses if h.contrasts is not None and not bounded[h.places].any()]
    if part.separated or not usable:
        return found
    walds = [wald for batch in _batches(usable) for wald in _walds(part, batch, sandwich)]
    edges = np.cumsum([len(wald.widths) for wald in walds])
    df = np.full(edges[-1], part.df)
    if sandwich is not None and sandwich.groups is not None:
        df[:] = sandwich.n_groups - 1
    elif part.state.learned and not (drop and part.state.integrated) and len(df):
        axes = sparse.vstack([wald.axes for wald in walds], format="csr")
        df = satterthwaite_df(part, axes, np.concatenate([wald.widths for wald in walds]))
    for hypothesis, wald, own_df in zip(usable, walds, np.split(df, edges[:-1]), strict=True):
        chi_squared = drop(hypothesis.weights(part.layout.size)) if drop else wald.chi_squared
        if len(own_df):
            found[hypothesis.label] = test_of(part, chi_squared, wald.df, _denominator(own_df))
    return found


def test_of(part: Marginals, chi_squared: float, df: float, denominator: float) -> Test:
    ratio = chi_squared / df
    p_value = fdtrc(df, denominator, ratio) if denominator < np.inf else chdtrc(df, chi_squared)
    return float(ratio if part.df < np.inf else chi_squared), float(df), float(p_value)


def _denominator(df: Array) -> float:
    """The df of the F that has the mean of the contrasts' squared t's (Fai and Cornelius 1996)."""
    if df.min() <= 2 or df.min() == df.max():
        return float(df.min())
    excess = np.mean(2 / (df - 2))
    return float(2 + 2 / excess)


def _batches(hypotheses: list[Hypothesis]) -> Iterator[list[Hypothesis]]:
    batch: list[Hypothesis] = []
    size = 0
    for hypothesis in hypotheses:
        if batch and size + len(hypothesis.places) > BATCH:
            yield batch
            batch, size = [], 0
        batch.append(hypothesis)
        size += len(hypothesis.places)
    yield batch


def _walds(part: Marginals, batch: list[Hypothesis], sandwich: Sandwich | None) -> Iterator[_Wald]:
    by_term = [hypothesis.weights(part.layout.size) for hypothesis in batch]
    weights = sparse.vstack(by_term, format="csr")
    axes = sparse.csr_array(weights @ sparse.diags_array(1.0 * ~part.fixed) @ part.axes)
    means = weights @ part.mean
    posterior = part.solution.covariance.of_rows(axes)
    covariance = posterior if sandwich is None else sandwich.covariance(axes)
    stop = 0
    for hypothesis, weights in zip(batch, by_term, strict=True):
        rows = slice(stop, stop := stop + weights.shape[0])
        # A level that a prior fixes may leave fewer free contrasts than there are.
        variances, turn = np.linalg.eigh(posterior[rows, rows])
        is_free = variances > 1e-14 * variances.max()
        variances, turn = variances[is_free], turn[:, is_free]
        whitening = turn * inverse_root(variances)
        ratios, vectors = np.linalg.eigh(whitening.T @ covariance[rows, rows] @ whitening)
        chi_squared = np.nan
        if (ratios > SINGULAR).all():
            chi_squared = float(((means[rows] @ whitening @ vectors) ** 2 / ratios).sum())
        df = float(len(variances))
        if hypothesis.is_smooth and (coupling := part.penalty.coupling):
            root = coupling.rows @ weights.T @ turn * np.sqrt(coupling.weights[:, None] * variances)
            df = max(float((1 - np.linalg.eigvalsh(root.T @ root).clip(0, 1) ** 2).sum()), 1)
        yield _Wald(chi_squared, df, sparse.csr_array(turn.T) @ axes[rows], np.sqrt(variances))
