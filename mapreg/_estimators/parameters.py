"""Check the parameters that every estimator has, and gather those of the ascent."""

from typing import Any

from mapreg._inputs.parameters import (
    HANDLE_UNKNOWN,
    WEIGHT_TYPES,
    fraction,
    number,
    option,
    whole_number,
)
from mapreg._solvers import SOLVERS, Settings


def store_parameters(estimator: object, arguments: dict[str, Any]) -> None:
    """Keep a constructor's arguments under their names, given its `locals()`.

    Dataclass fields would not do: Dask knows a dataclass by its fields alone, and so would take
    two models with the same parameters for one, however they were fitted.
    """
    for name, value in arguments.items():
        if name != "self":
            setattr(estimator, name, value)


def ascent_settings(estimator: Any) -> Settings:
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
