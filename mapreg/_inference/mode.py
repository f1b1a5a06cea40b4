"""What a fit hands to its estimator."""

from dataclasses import dataclass, field

from mapreg._objective.log_likelihood import Point
from mapreg._objective.log_posterior import LogPosterior
from mapreg._priors.beliefs import Beliefs
from mapreg._solvers import Status
from mapreg._typing import Array


@dataclass(frozen=True)
class Mode:
    """The maximum of a log-posterior. It refers to the data, so an estimator never keeps it."""

    raw: Array  # a row for each score: the intercept if there is one, then the coefficients
    status: Status
    history: Array  # the normalised log-posterior after each iteration
    log_likelihood: float
    beliefs: Beliefs  # with every scale filled in
    objective: LogPosterior
    point: Point
    log_evidence: float | None = field(default=None, kw_only=True)  # if a scale was learned
