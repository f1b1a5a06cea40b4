"""The mode of a logistic regression."""

from typing import Any

import numpy as np

from mapreg._inference.evidence import Noise, Unknowns, learn_scales, needs_evidence
from mapreg._inference.mode import Mode
from mapreg._likelihoods import Bernoulli, Categorical, Likelihood
from mapreg._matrix import design_matrix
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._objective.log_posterior import LogPosterior
from mapreg._objective.rows import RowsLogLikelihood
from mapreg._priors.beliefs import Beliefs
from mapreg._priors.penalty import Penalty
from mapreg._solvers import Settings, maximise
from mapreg._typing import Array


def likelihood_for(n_classes: int) -> Likelihood:
    return Bernoulli() if n_classes == 2 else Categorical(n_classes)


def logistic_term(
    X: Any, labels: Array, n_classes: int, weights: Array | None, intercept: bool
) -> RowsLogLikelihood:
    design = design_matrix(X, weights, intercept)
    if design.n_columns > design.n_rows:  # the ones must be orthogonal to the span of the rows
        design = design.centred(weights)
    return RowsLogLikelihood(design, likelihood_for(n_classes), labels, weights)


def fit_logistic(
    term: LogLikelihood,
    stated: Beliefs,
    scale: float | str,
    settings: Settings,
    start: Array | None = None,
) -> Mode:
    """Find the mode, from the raw coefficients `start` if they are given."""

    def complete(beliefs: Beliefs, variance: float = 1.0) -> Beliefs:
        return beliefs if isinstance(scale, str) else beliefs.at_scale(scale)

    if not needs_evidence(stated, scale):
        return _climb(term, complete(stated), settings, start)
    unknowns = Unknowns(stated, scale)
    _anchor(term, complete(unknowns.filled(np.ones(len(unknowns.members)))))
    learned = learn_scales(term, unknowns, complete, Noise(), settings)
    if settings.solver in ("auto", "natural") and learned.theta is not None:
        start = term.origin.to_raw(learned.theta)
    return learned.marked(_climb(term, learned.beliefs, settings, start))


def _anchor(term: LogLikelihood, beliefs: Beliefs) -> Penalty:
    """The log-prior, after telling a softmax which columns it leaves free to shift together."""
    prior = beliefs.log_prior(term.origin.intercept, term.shape[0])
    if term.shape[0] > 1:
        loose = prior.flat & np.isinf(prior.lower) & np.isinf(prior.upper)
        term.unanchored = loose[: term.shape[1]]
    return prior


def _climb(term: LogLikelihood, beliefs: Beliefs, settings: Settings, start: Array | None) -> Mode:
    n_scores, origin, prior = term.shape[0], term.origin, _anchor(term, beliefs)
    objective = LogPosterior(term, prior)
    warm = start is not None and prior.concave
    result = maximise(objective, origin.from_raw(start) if warm else None, settings)  # type: ignore[arg-type]
    if warm and not result.precise:  # the start may hold a part that no gradient can see
        result = maximise(objective, None, settings)
    raw = origin.to_raw(result.point.theta)
    if n_scores > 1:
        raw[:, term.unanchored] -= raw[:, term.unanchored].mean(axis=0)
    history = np.array(result.history) + n_scores * beliefs.normaliser()
    return Mode(raw, result.status, history, result.point.value, beliefs, objective, result.point)
