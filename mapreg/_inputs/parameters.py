"""Check an estimator's parameters."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from mapreg._solvers import SOLVERS, Settings

OPTION_TYPES = str, bool, np.bool_, type(None)
WEIGHT_TYPES = "auto", "frequency", "precision"
HANDLE_UNKNOWN = "auto", "ignore", "error"


def _is_real(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, Real) and not isinstance(value, bool))


def number(value: Any, name: str, *, zero: bool = False, infinite: bool = False) -> float:
    """A positive, finite number; the flags let in each end."""
    if not (
        _is_real(value) and (value > 0 or (zero and value == 0)) and (value < np.inf or infinite)
    ):
        kind = "a number that is not negative" if zero else "a positive number"
        raise ValueError(
            f"{name} must be {kind}{'' if infinite else ', and finite'}; got {value!r}."
        )
    return float(value)


def fraction(value: Any, name: str, *, one: bool = False) -> float:
    """A number between zero and one; the flag lets in one."""
    if not (_is_real(value) and (0 < value < 1 or (one and value == 1))):
        top = "at most" if one else "below"
        raise ValueError(f"{name} must be above 0 and {top} 1; got {value!r}.")
    return float(value)


def scale_or_evidence(value: Any) -> float | str:
    if isinstance(value, str):
        if value != "evidence":
            raise ValueError(f"prior_scale must be a positive number or 'evidence'; got {value!r}.")
        return value
    return number(value, "prior_scale", infinite=True)


def whole_number(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1; got {value!r}.")
    return int(value)


def option(value: Any, name: str, options: Collection[Any]) -> None:
    if not (isinstance(value, OPTION_TYPES) and value in options):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}.")


def ascent_settings(estimator: Any) -> Settings:
    """Check the parameters that every estimator has, and gather those of the ascent."""
    given = {"solver": "auto", "learning_rate": None, "warm_start": False} | vars(estimator)
    for name in "fit_intercept", "positive", "warm_start":
        option(given[name], name, (True, False))
    option(estimator.store_posterior, "store_posterior", estimator._posterior_options)
    option(estimator.handle_unknown, "handle_unknown", HANDLE_UNKNOWN)
    option(given.get("weight_type", "auto"), "weight_type", WEIGHT_TYPES)
    batched = hasattr(estimator, "batch_size")
    option(given["solver"], "solver", SOLVERS)
    rate, max_iter = given["learning_rate"], estimator.max_iter
    if rate is not None and estimator.solver in ("auto", "natural"):
        raise ValueError(
            f"solver={estimator.solver!r} finds its own step, so it takes no learning_rate. "
            "Use solver='gradient' for the textbook update, or leave learning_rate=None."
        )
    return Settings(
        solver=given["solver"],
        learning_rate=None if rate is None else number(rate, "learning_rate"),
        max_iter=None if max_iter is None else whole_number(max_iter, "max_iter"),
        tol=max(number(estimator.tol, "tol", zero=True), 1e-24),
        random_state=estimator.random_state,
        verbose=bool(estimator.verbose),
        **(_batch_settings(estimator) if batched else {}),
    )


def _batch_settings(estimator: Any) -> dict[str, Any]:
    size, stops = estimator.batch_size, estimator.early_stopping
    option(stops, "early_stopping", (True, False))
    share = fraction(estimator.validation_fraction, "validation_fraction")
    if estimator.solver != "sgd":
        if size is not None or stops:
            name = "early_stopping" if stops else "batch_size"
            raise ValueError(f"{name} needs solver='sgd'; got solver={estimator.solver!r}.")
        return {}
    return {
        "batch_size": None if size is None else whole_number(size, "batch_size"),
        "validation_fraction": share if stops else None,
    }


def alphas_for(alpha: Any, n_targets: int) -> list[float]:
    """Check an alpha that is one number, or one for each target."""
    values = np.ravel(alpha).tolist()
    if len(values) not in (1, n_targets):
        raise ValueError(f"alpha has {len(values)} values, but y has {n_targets} targets.")
    return [number(value, "alpha", zero=True) for value in values] * (n_targets // len(values))
