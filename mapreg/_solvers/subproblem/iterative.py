"""When to stop an iterative search for a model's maximum."""

from collections import deque
from collections.abc import Iterator
from itertools import islice

import numpy as np

from mapreg._solvers.subproblem.base import Direction, Subproblem
from mapreg._typing import Array

FORCING = 0.03  # the share of its gain that an inexact step may leave
ROUGH = 1e-6  # a tolerance above this asks for no exact step
SOFT = 1e-3  # a curvature, in the columns' units, along which progress comes in spurts
MAX_PRODUCTS = 3000  # in one step

# An iterate, its gain, and its squared slope as a share of the first.
Progress = Iterator[tuple[Array, float, float]]


def far_enough(
    model: Subproblem, progress: Progress, value: float, tol: float, budget: int
) -> Direction:
    """Iterate to the end if the model is the objective, and part of the way if not.

    A proposal that claims the end has an `error` below one, and is not `precise` if it came by
    way of a soft direction. One that ran out of `budget` has infinitely much left.
    """
    objective, last, gains, moves = model.objective, model.centre, [0.0], []
    marks = deque([(last, 0.0)], maxlen=2)  # the iterates at the last two powers of two
    for count, (theta, gain, share) in enumerate(islice(progress, budget), 1):
        gains.append(gain)
        moves.append(model.length(theta - last) ** 2)
        last = theta
        if count.bit_count() == 1:
            marks.append((theta, gain))
        if share > FORCING:
            continue
        # The slower the progress, the further back this looks to judge what is left.
        window = 1 + count // 8
        decay = max(share ** (window / count), 0.02)
        left = max(gain * share, abs(gain - gains[-1 - window]) * decay)
        loss = objective.loss_scale(value + gain * objective.quadratic)
        if left > tol * loss:  # Newton's method squares the share left, so finer is waste
            if not objective.quadratic and left <= gain * min(FORCING, 10 * gain / loss):
                return Direction(theta, gain, left)
        elif tol > ROUGH:
            return Direction(theta, max(gain, 0), left)
        elif count > 2:  # the end, unless the coefficients are still crossing a plateau
            soft = 2 * (gain - marks[0][1]) < SOFT * model.length(theta - marks[0][0]) ** 2
            moving = sum(moves[-3 - window :]) if soft else sum(moves[-window:]) * decay
            if 2 * moving <= tol * model.length(theta) ** 2 or count >= MAX_PRODUCTS:
                return Direction(theta, max(gain, 0), left, precise=not soft, error=tol**0.5)
    return Direction(last, max(gains[-1], 0), np.inf if len(gains) > budget else 0.0)
