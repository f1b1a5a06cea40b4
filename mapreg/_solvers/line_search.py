"""Backtracking to Armijo's condition (Nocedal and Wright 2006, section 3.1)."""

from typing import NamedTuple

import numpy as np

from mapreg._likelihoods.density import refuse_nan
from mapreg._objective.log_likelihood import Line, Point
from mapreg._objective.log_posterior import LogPosterior

ARMIJO = 1e-4  # the share of its promise that a step must deliver
LONGEST = 8.0  # in Newton steps, which fall short where the curvature fades along the way
BEATEN = 1.15  # a step that gains over this many times its promise is worth lengthening
FAR = 100  # a change of score to which a far longer step is cut at once


class Accepted(NamedTuple):
    point: Point
    value: float
    length: float


def line_search(
    objective: LogPosterior, line: Line, value: float, decrement: float, may_lengthen: bool = False
) -> Accepted | None:
    """Halve the step until it gains enough, or lengthen it; None if no length does.

    `decrement` is the predicted increase, which is half the squared Newton decrement.
    """

    def at(length: float) -> Accepted:
        point = line.at(length)
        return Accepted(point, objective.value(point), length)

    found = at(1.0)
    if objective.quadratic:
        return found
    rounding, scale = objective.rounding(value), objective.loss_scale(value)
    # A step that moves a score by thousands, or promises far more than there is, needs more than
    # halving.
    excess = max(1, line.score_change, decrement / scale)  # which is never NaN
    too_long = LONGEST
    factor = 1.6
    met_nan = False
    while not found.value - value >= ARMIJO * found.length * decrement - rounding:
        too_long = found.length
        factor = 4
        met_nan = bool(np.isnan(found.value))
        if not too_long * excess >= 2e-10:
            break
        found = at(min(too_long / 2, FAR / excess))
    likelihood = objective.log_likelihood.likelihood
    if met_nan and not likelihood.nonpositive and not found.value - value > 1e-9 * scale:
        refuse_nan(likelihood)
    if found.length == too_long:
        return None
    # Grow again: gently from a full step, and in strides from one that was cut far.
    beaten = may_lengthen and found.value - value > BEATEN * decrement + rounding
    while (beaten or found.length < 1) and found.length * factor < too_long:
        if not (further := at(found.length * factor)).value > found.value:
            break
        found = further
    return found
