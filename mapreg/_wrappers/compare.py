"""Compare fitted models of the same rows, through whatever wraps them."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import chdtrc

from mapreg._estimators.prediction import targets_of
from mapreg._estimators.summaries import given_rows
from mapreg._inputs.arrays import require_in_memory
from mapreg._inputs.frames import as_frame, is_frame
from mapreg._posterior.training import Training, reproduces
from mapreg._reports.comparison import Comparison
from mapreg._reports.held_out import held_out_log_densities
from mapreg._reports.maximum_likelihood import log_likelihood_and_df
from mapreg._reports.nesting import Candidate, is_nested
from mapreg._reports.smooths import smooth_terms
from mapreg._reports.statistics import statistics_of
from mapreg._snapshot import snapshot
from mapreg._terms.columns import listing
from mapreg._wrappers.intervals import through_transformers, unwrapped


class Figures(NamedTuple):
    """One model's, summed over its targets."""

    log_likelihood: float
    df: float
    n_rows: float
    loo: float
    loo_se: float
    is_discrete: bool
    converged: bool
    smooth_df: float
    candidates: list[Candidate]


def compare(
    models: Mapping[Any, Any],
    X: Any,
    y: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
) -> Comparison:
    """Set models side by side: by AIC and BIC, by likelihood ratios, and by leaving one row out.

    Mixed models are taken at their maximum likelihood, as in lme4's `anova`. The models themselves
    are not changed.

    Parameters
    ----------
    models : dict
        By name, fitted models from `mapreg`, or Pipelines and searches that end in one. Put a
        smaller model before a larger one for the test between them.
    X, y, sample_weight
        Exactly the rows that every model was fitted on. Each takes the columns that it knows by
        name. By default, y is the left side of the first model's formula.

    Returns
    -------
    Comparison
        The table, which prints as one.
    """
    if not (isinstance(models, Mapping) and models):
        raise ValueError("models must be a dict of fitted models, as in {'small': a, 'large': b}.")
    require_in_memory(X)
    y = targets_of(unwrapped(next(iter(models.values())))[1], X, y)
    found = []
    for name, model in models.items():
        try:
            found.append(_figures(model, X, y, sample_weight))
        except ValueError as error:
            raise ValueError(f"The model {name!r} cannot be compared. {error}") from None
    values, df, n_rows, loo, loo_se = np.array([each[:5] for each in found], dtype=float).T
    return Comparison(
        names=list(models),
        log_likelihood=values,
        df=df,
        aic=2 * (df - values),
        bic=np.log(n_rows) * df - 2 * values,
        p_value=np.array([np.nan, *(_p_value(*pair) for pair in pairwise(found))]),
        loo=loo,
        loo_se=loo_se,
        notes=_notes(dict(zip(models, found, strict=True))),
    )


def _figures(model: Any, X: Any, y: Any, sample_weight: Any) -> Figures:
    names = list(getattr(model, "feature_names_in_", []))
    if is_frame(X) and names and set(names) <= set(as_frame(X).columns):
        X = as_frame(X)[:, names].to_native()
    model, X = through_transformers(model, X)
    model = snapshot(model)
    parts, setup, likelihood = model._posterior()._parts, model._setup(), model._fitted_likelihood()
    likelihood = likelihood.weighted_by(setup.weight_type)
    if setup.outcome.class_weight is not None:
        raise ValueError("Its class_weight makes its likelihood that of other rows than these.")
    given = given_rows(setup, likelihood, len(parts), "auto", X, y, sample_weight, None)
    assert given.data.rows is not None
    value = df = 0.0
    densities = np.zeros(len(given.copies))
    for part, rows, targets in zip(
        parts, given.data.log_likelihoods, given.data.rows.y.T, strict=True
    ):
        if not (part.state.goodness and reproduces(part.state, rows)):
            raise ValueError(
                "It was fitted on other rows, targets or weights than these X, y and "
                "sample_weight; or it has also learned from others, by partial_fit or a posterior "
                "as its prior. Fit every model on the same rows and the same y. A step such as "
                "TargetEncoder, which gives other values in a fit, rules a Pipeline out."
            )
        part.solution  # noqa: B018  (it raises if there is no posterior)
        training = Training(part.state, given.X, rows)
        own_value, own_df = log_likelihood_and_df(part, likelihood, training, targets)
        value, df = value + own_value, df + own_df
        has_rows = likelihood.sum_over_rows and not np.isnan(own_value)
        densities += (
            held_out_log_densities(part, training, targets, given.copies) if has_rows else np.nan
        )
    copies = given.copies * (training.weights > 0)
    with np.errstate(invalid="ignore"):
        loo = float(copies @ densities)
        loo_se = float(copies @ (densities - loo / copies.sum()) ** 2) ** 0.5
    return Figures(
        value,
        df,
        likelihood.n_observations(training.response)
        or statistics_of(parts[0], likelihood)["n_rows"],
        loo,
        loo_se,
        setup.outcome.classes is not None or likelihood.support in ("counts", "shares"),
        all(part.state.converged for part in parts),
        sum(
            t["effective_df"] for part in parts for t in smooth_terms(part, setup.columns, "", None)
        ),
        [Candidate(part, setup.likelihood, setup.columns, given.X) for part in parts],
    )


def _p_value(small: Figures, large: Figures) -> float:
    """A smooth that bends less in the larger model does not offset its further parameters."""
    gain, df = large.log_likelihood - small.log_likelihood, large.df - small.df
    df += max(small.smooth_df - large.smooth_df, 0)
    pairs = zip(small.candidates, large.candidates, strict=True)
    if df < 1e-6 or np.isnan(gain) or not all(is_nested(*pair) for pair in pairs):
        return np.nan
    return float(chdtrc(max(df, 1), max(2 * gain, 0)))


def _notes(found: dict[Any, Figures]) -> list[str]:
    notes = []
    likelihoods = [each.candidates[0].likelihood for each in found.values()]
    alike = all(each.contains(likelihoods[0]) for each in likelihoods)
    if not (alike or all(each.has_constant for each in likelihoods)):
        notes.append(
            "A likelihood of your own can be set against another only if its log_density has every "
            "constant, and if both give probabilities or both densities."
        )
    elif len({each.is_discrete for each in found.values()}) > 1:
        notes.append(
            "Some of these likelihoods give probabilities and others densities, whose logarithms "
            "are not on one scale unless y moves in steps of 1 that are small beside its spread."
        )
    if len({each.candidates[0].likelihood.sum_over_rows for each in found.values()}) > 1:
        notes.append("Cox's partial likelihood is not on the scale of the others' likelihoods.")
    if names := [name for name, each in found.items() if not each.converged]:
        notes.append(f"The fit of {listing(names)} did not reach its optimum. See converged_.")
    if names := [name for name, each in found.items() if np.isnan(each.log_likelihood)]:
        notes.append(
            f"{listing(names)} has no log-likelihood: it is a quasi-likelihood or a model of "
            "rates, or its random effects could not be integrated out."
        )
    unscored = (n for n, f in found.items() if np.isnan(f.loo) and not np.isnan(f.log_likelihood))
    if names := list(unscored):
        notes.append(
            f"{listing(names)} has no loo: some row all but decides one of its coefficients, or "
            "its likelihood is not a sum over rows."
        )
    return notes
