"""Keep and check an estimator's parameters."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

OPTION_TYPES = str, bool, np.bool_, type(None)
WEIGHT_TYPES = "auto", "frequency", "precision"
HANDLE_UNKNOWN = "auto", "ignore", "error"


def store_parameters(estimator: object, arguments: dict[str, Any]) -> None:
    """Keep a constructor's arguments under their names, given its `locals()`.

    Dataclass fields would not do: Dask knows a dataclass by its fields alone, and so would take
    two models with the same parameters for one, however they were fitted.
    """
    for name, value in arguments.items():
        if name != "self":
            setattr(estimator, name, value)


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


def alphas_for(alpha: Any, n_targets: int) -> list[float]:
    """Keep and check an alpha that is one number, or one for each target."""
    values = np.ravel(alpha).tolist()
    if len(values) not in (1, n_targets):
        raise ValueError(f"alpha has {len(values)} values, but y has {n_targets} targets.")
    return [number(value, "alpha", zero=True) for value in values] * (n_targets // len(values))


def checked_times(times: Any) -> Any:
    """One time or several, as a vector."""
    values = np.atleast_1d(times)
    if not (values.ndim == 1 and values.dtype.kind in "fiu" and (values >= 0).all()):
        raise ValueError(f"times must be a number or a list of them, none negative; got {times!r}.")
    return values.astype(float)


def checked_level(level: Any) -> float:
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise ValueError(f"level must be between 0 and 1, such as 0.95; got {level!r}.")
    return float(level)


def checked_output(output: Any, count: int) -> int:
    if (output is None and count > 1) or (output or 0) not in range(count):
        raise ValueError(f"output must pick a row of coef_, from 0 to {count - 1}; got {output!r}.")
    return int(output or 0)
