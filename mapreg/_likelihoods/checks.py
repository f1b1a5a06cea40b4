"""Errors that name the likelihood: for a y outside its support, and for faults in its methods."""

from typing import Any, NoReturn

import numpy as np

from mapreg._likelihoods import BY_NAME
from mapreg._likelihoods.base import STEP, Likelihood
from mapreg._typing import Array


def checked_likelihood(given: Any) -> Likelihood:
    """The likelihood that an estimator's argument stands for."""
    if isinstance(given, str) and given in BY_NAME:
        return BY_NAME[given]()
    if not isinstance(given, Likelihood):
        hint = ""
        if isinstance(given, type) and issubclass(given, Likelihood):
            hint = f" That is a class: write {given.__name__}()."
        elif hasattr(given, "kink") or str(given) in ("gaussian", "laplace", "flat"):
            hint = " That is a prior: give it as prior."
            if type(given).__name__ == "StudentT":
                hint += " The likelihood of that name is mapreg.likelihoods.StudentT."
        raise ValueError(
            f"likelihood must be one of {', '.join(map(repr, BY_NAME))}, or an instance of a "
            f"subclass of mapreg.likelihoods.Likelihood; got {given!r}.{hint}"
        )
    given._check()
    return given


def require_support(likelihood: Likelihood, y: Array) -> None:
    if not (possible := likelihood._call("in_support", y)).all():
        row = possible.argmin()
        hint = " For k successes in n trials, give y=k / n and sample_weight=n."
        raise ValueError(
            f"y is outside the support of {type(likelihood).__name__}: row {row} holds {y[row]:g}."
            + hint * bool(likelihood._logit_link and y[row] > 1)
        )


def require_sound(likelihood: Likelihood, y: Array, score: Array) -> None:
    """Try the four methods where an ascent is about to start."""
    names = "log_density", "gradient", "curvature"
    value, slope, curvature = found = [likelihood._call(name, y, score) for name in names]
    for name, values in zip(names, found, strict=True):
        require_finite_rows(likelihood, name, values, y, score)
    require_finite_rows(likelihood, "mean", likelihood._call("mean", score), y, score)
    step = STEP * likelihood._score_unit(y, score)
    below, above = (likelihood._call("log_density", y, score + way * step) for way in (-1, 1))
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
    far = [score + way * likelihood._score_unit(y, score) for way in (-10, 0, 10)]
    information = np.concatenate([likelihood._call("information", y, place) for place in [*far, y]])
    if (information < 0).any() and not (information > 0).any():
        raise ValueError(
            f"The information of {type(likelihood).__name__} is negative for every y. Its "
            "log_density must be greatest where the fit is best, so it is minus a loss; and its "
            "information is minus the second derivative of that."
        )


def require_finite_rows(
    likelihood: Likelihood, method: str, values: Array, y: Array | None, score: Array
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


def refuse_nan(likelihood: Likelihood) -> NoReturn:
    raise ValueError(
        f"{type(likelihood).__name__}.log_density or its gradient returned NaN or infinity at "
        "scores that the fit has to pass. They must be finite for every score; if y has values "
        "that are not possible, write in_support to have them named."
    )


def refuse_start(likelihood: Likelihood) -> None:
    """The log-likelihood is not finite where an ascent would start. The products check X itself."""
    if not likelihood._nonpositive:
        refuse_nan(likelihood)
    if likelihood._positive:
        raise ValueError(
            f"The mean of {type(likelihood).__name__}, exp(score), overflows at the coefficients "
            "that the prior fixes or bounds. An offset must be the logarithm of the exposure."
        )
