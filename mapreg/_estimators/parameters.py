"""Check the parameters of mapreg's own estimators, and gather those of the ascent."""

from dataclasses import replace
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

BOOLEAN = True, False
MIN_TOL = 1e-24  # tol=0 means this, so that the stopping rule can still be met


def common_settings(estimator: Any, weight_type: str, posteriors: tuple[Any, ...]) -> Settings:
    """Check the parameters that all of mapreg's own estimators have."""
    option(estimator.fit_intercept, "fit_intercept", BOOLEAN)
    option(estimator.positive, "positive", BOOLEAN)
    option(estimator.store_posterior, "store_posterior", posteriors)
    option(estimator.handle_unknown, "handle_unknown", HANDLE_UNKNOWN)
    option(weight_type, "weight_type", WEIGHT_TYPES)
    max_iter = estimator.max_iter
    return Settings(
        max_iter=None if max_iter is None else whole_number(max_iter, "max_iter"),
        tol=max(number(estimator.tol, "tol", zero=True), MIN_TOL),
        random_state=estimator.random_state,
        verbose=bool(estimator.verbose),
    )


def with_solver(settings: Settings, estimator: Any) -> Settings:
    """Add the parameters of an estimator that offers a choice of solver."""
    solver = estimator.solver
    option(estimator.warm_start, "warm_start", BOOLEAN)
    option(solver, "solver", SOLVERS)
    if (rate := estimator.learning_rate) is not None:
        if solver in ("auto", "natural"):
            raise ValueError(
                f"solver={solver!r} finds its own step, so it takes no learning_rate. "
                "Use solver='gradient' for the textbook update, or leave learning_rate=None."
            )
        rate = number(rate, "learning_rate")
    size = estimator.batch_size
    stops = estimator.early_stopping
    option(stops, "early_stopping", BOOLEAN)
    share = fraction(estimator.validation_fraction, "validation_fraction")
    if solver != "sgd" and (size is not None or stops):
        name = "early_stopping" if stops else "batch_size"
        raise ValueError(f"{name} needs solver='sgd'; got solver={solver!r}.")
    return replace(
        settings,
        solver=solver,
        learning_rate=rate,
        batch_size=None if size is None else whole_number(size, "batch_size"),
        validation_fraction=share if stops else None,
    )


def require_prior_object(params: dict[str, Any], prior: Any) -> None:
    """Refuse the `params` of `set_params` if they reach into a prior that is no object."""
    nested = [name for name in params if name.startswith("prior__")]
    if nested and not hasattr(params.get("prior", prior), "set_params"):
        raise ValueError(
            f"{nested[0]} needs a prior object, such as prior=Gaussian(). For a string or a "
            "dict, search prior_scale, or list whole priors under prior."
        )


def penalty_of(estimator: Any) -> str | None:
    """The penalty as scikit-learn names it; "l1" tells `SelectFromModel` of exact zeros."""
    prior = estimator.prior
    priors = prior.values() if isinstance(prior, dict) else [prior]
    names = [each if isinstance(each, str) else type(each).__name__.lower() for each in priors]
    if "laplace" in names or any(getattr(each, "kink", 0) for each in priors):
        return "l1"
    return None if names == ["flat"] else "l2"
