"""Errors for faults in the methods of a user's likelihood."""

import numpy as np

from mapreg._likelihoods.base import STEP, Likelihood, called, score_unit
from mapreg._typing import Array


def require_sound(likelihood: Likelihood, y: Array, score: Array) -> None:
    """Try the four methods where an ascent is about to start."""
    names = "log_density", "gradient", "curvature"
    value, slope, curvature = found = [called(likelihood, name, y, score) for name in names]
    for name, values in zip(names, found, strict=True):
        require_finite_rows(likelihood, name, values, y, score)
    require_finite_rows(likelihood, "mean", called(likelihood, "mean", score), y, score)
    step = STEP * score_unit(likelihood, y, score)
    below, above = (called(likelihood, "log_density", y, score + way * step) for way in (-1, 1))
    differenced = (above - below) / (2 * step)
    rounding = 1e-13 * (abs(value) + abs(slope * score) + curvature * score**2) / step
    # Most rows must disagree, since a few may lie on a corner of the density.
    wrong = abs(differenced - slope) > 0.01 * abs(slope) + rounding + curvature * step
    if 2 * np.count_nonzero(wrong) > len(y) or np.count_nonzero(wrong) > 8:
        row = wrong.argmax()
        raise ValueError(
            f"{type(likelihood).__name__}.gradient is not the derivative of its log_density in "
            f"the score: at y={y[row]:g} and score={score[row]:g} it gives {slope[row]:g}, and "
            f"differences give {differenced[row]:g}."
        )
    # Away from a maximum a few rows may curve upwards, but not every one, far off or near.
    far = [score + way * score_unit(likelihood, y, score) for way in (-10, 0, 10)]
    information = np.concatenate(
        [called(likelihood, "information", y, place) for place in [*far, y]]
    )
    if (information < 0).any() and not (information > 0).any():
        raise ValueError(
            f"The information of {type(likelihood).__name__} is negative for every y. Its "
            "log_density must be greatest where the fit is best, so it is minus a loss; and its "
            "information is minus the second derivative of that."
        )


def require_finite_rows(
    likelihood: object, method: str, values: Array, y: Array | None, score: Array
) -> None:
    """Refuse what a method returned if it is not finite, or is a negative curvature."""
    negative = values < 0 if method == "curvature" else False
    if (bad := ~np.isfinite(values) | negative).any():
        row = bad.argmax()
        where = "" if y is None else f"y={y[row]:g} and "
        advice = "It must be finite wherever y is possible."
        if np.isfinite(values[row]):
            advice = (
                "Is its sign right? If minus the second derivative is negative, use a stand-in."
            )
        raise ValueError(
            f"{type(likelihood).__name__}.{method} returned {values[row]:g} at {where}"
            f"score={score[row]:g}. {advice}"
        )
