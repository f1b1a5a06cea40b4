"""Refuse a prior that makes no sense, and match its arrays to the coefficients that it covers."""

from typing import Any

import numpy as np

from mapreg._priors.base import Prior
from mapreg._priors.families import BY_NAME, Fixed
from mapreg._priors.joint import GroupLaplace, MultivariateGaussian
from mapreg._terms.columns import Columns
from mapreg._typing import Array

NARROWEST = 1e-150  # the least scale whose precision is finite


def checked_prior(
    prior: Any, subject: str, columns: Array, layout: Columns, positive: bool
) -> Prior:
    """A copy of the prior with arrays of its own, after refusing what makes no sense."""
    if isinstance(prior, str) and prior in BY_NAME:
        return BY_NAME[prior](lower=0 if positive else None)
    if hasattr(prior, "in_support"):
        twin = " The prior of that name is mapreg.priors.StudentT." * hasattr(prior, "df")
        raise ValueError(
            f"{subject} is a likelihood, {prior!r}. Give it to MAPRegression as that.{twin}"
        )
    if not isinstance(prior, Prior):
        raise ValueError(
            f"{subject} must be 'gaussian', 'laplace', 'flat' (L2, L1 and no penalty), an instance "
            "of a class from mapreg.priors such as Cauchy(), a dict of these by column, or a "
            f"fitted model's posterior_; got {prior!r}."
        )
    prior._check()
    names = layout.known_names
    if isinstance(prior, MultivariateGaussian):
        prior = prior._with(covariance=_square_by_label(prior.covariance, subject, columns, names))
    if isinstance(prior, GroupLaplace) and _has_labels(prior.groups):
        covered_names = None if names is None else names[columns]
        prior = prior._with(
            groups=_by_label(prior.groups, f"{subject} has a groups", covered_names)
        )
    prior = prior._covering(subject, layout.inputs[columns])
    if isinstance(prior, Fixed):
        known = _numbers(prior.value, "value", subject, columns, names)
        if not np.isfinite(known).all():
            raise ValueError(f"{subject} needs a finite value; got {prior.value!r}.")
        return prior._with(value=known if known.ndim else prior.value)
    if not isinstance(prior.autoscale, bool | np.bool_):
        raise ValueError(f"{subject} needs autoscale to be True or False; got {prior.autoscale!r}.")
    found = []
    arrays = {}
    for name, default in [("mean", np.nan), ("scale", 1), ("lower", -np.inf), ("upper", np.inf)]:
        value = getattr(prior, name)
        if value is None or (name == "scale" and isinstance(value, str) and value == "evidence"):
            value = default
        found.append(_numbers(value, name, subject, columns, names))
        if found[-1].ndim:
            arrays[name] = found[-1]
    mean, scale, lower, upper = found
    if not np.isfinite(mean).all():
        raise ValueError(f"{subject} needs a finite mean; got {prior.mean!r}.")
    if not (scale > NARROWEST).all():
        raise ValueError(
            f"{subject} needs a positive scale; got {prior.scale!r}. To fix a coefficient, use "
            "Fixed(value), or set lower and upper to its value."
        )
    if np.isnan(lower).any() or np.isnan(upper).any():
        raise ValueError(f"{subject} has NaN as a bound. For no bound, use None or infinity.")
    if positive:
        lower = np.maximum(lower, 0)
        arrays["lower"] = lower if lower.ndim else lower.item()
    if not ((lower <= upper) & (lower < np.inf) & (upper > -np.inf)).all():
        raise ValueError(
            f"{subject} has crossed bounds: lower={lower} must not exceed upper={upper}"
            + (" (positive=True sets lower to 0)." if positive else ".")
        )
    checked: Prior = prior._with(**arrays)
    return checked


def _numbers(value: Any, name: str, subject: str, columns: Array, names: Array | None) -> Array:
    """One number, or one for each of the columns. A pandas series is matched by label."""
    if _has_labels(value):
        value = _by_label(
            value, f"{subject} has a {name}", None if names is None else names[columns]
        )
    if np.ma.is_masked(value):
        raise ValueError(f"{subject} has a {name} with masked entries. Fill them in.")
    try:
        if np.asarray(value).dtype.kind not in "fiubO":
            raise TypeError
        values = np.array(value, dtype=float)
    except (TypeError, ValueError):
        options = "a number, an array, 'evidence' or None" if name == "scale" else "numeric"
        raise ValueError(f"{subject} has {name}={value!r}, which must be {options}.") from None
    if values.shape not in ((), columns.shape):
        raise ValueError(
            f"{subject} has a {name} of shape {values.shape}, but covers {len(columns)} columns. "
            f"Give one number, or an array of length {len(columns)}."
        )
    return values


def _has_labels(value: Any) -> bool:
    return hasattr(value, "loc") and value.index.tolist() != list(range(len(value)))


def _square_by_label(value: Any, subject: str, columns: Array, names: Array | None) -> Any:
    for _ in range(2 if _has_labels(value) else 0):
        value = _by_label(
            value, f"{subject} has a covariance", None if names is None else names[columns]
        ).T
    return value


def _by_label(series: Any, subject: str, names: Array | None) -> Any:
    if names is None:
        fault = "X has no column names of text to match them with"
    elif lacking := [name for name in names if name not in series.index]:
        fault = f"it lacks the column {lacking[0]!r}"
    elif len(matched := series.loc[names]) > len(names):
        fault = "some are repeated"
    else:
        return matched
    raise ValueError(
        f"{subject} with labels, but {fault}. Label it with X's column names, or "
        "pass its .to_numpy() to go by position."
    )
