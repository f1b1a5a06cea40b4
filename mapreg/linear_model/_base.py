"""The conventions of scikit-learn that all its linear models share."""

from collections.abc import Collection
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn import get_config

from mapreg._estimators.base import LinearModel
from mapreg._inputs.frames import is_single_precision
from mapreg._inputs.parameters import number, option, whole_number
from mapreg._solvers import Settings
from mapreg._solvers.driver import MAX_ITER, TOL
from mapreg._typing import Array

BOOLEAN = True, False
FOLLOW_X = "coef_", "intercept_", "singular_", "dual_gap_"  # the attributes that take X's dtype


class DropIn(LinearModel):
    """Reads `tol` and `max_iter` so that scikit-learn's defaults cost nothing; keeps float32."""

    _options: ClassVar[dict[str, Collection[Any]]] = {}  # the parameters that are one of a few
    _default_max_iter: ClassVar[int] = 0
    positive = warm_start = False
    tol: float
    _default_noise_scale: float | None = 1.0  # so that none is estimated

    def _settings(self) -> Settings:
        for name in "fit_intercept", "positive", "warm_start":
            option(getattr(self, name), name, BOOLEAN)
        for name, options in self._options.items():
            option(getattr(self, name), name, options)
        given = getattr(self, "max_iter", None)
        limit = MAX_ITER if given is None else whole_number(given, "max_iter")
        return Settings(
            max_iter=limit if limit < self._default_max_iter else max(limit, MAX_ITER),
            tol=min(max(number(self.tol, "tol", zero=True), 1e-24), TOL),
            verbose=bool(getattr(self, "verbose", False)),
        )

    def _take_dtype_of(self, X: Any) -> Self:
        if is_single_precision(X):
            for name in FOLLOW_X:
                if isinstance(value := vars(self).get(name), np.ndarray | np.floating):
                    setattr(self, name, value.astype(np.float32))
        return self

    def _scores(self, X: Any) -> Array:
        score = super()._scores(X)
        return (
            score.astype(np.float32)
            if is_single_precision(self.coef_) and is_single_precision(X)
            else score
        )


class PlainDropIn(DropIn):
    """One without cross-validation."""

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Find the coefficients that minimise the objective.

        Parameters
        ----------
        X, y, sample_weight
            As for `mapreg.MAPLinearRegression.fit`.

        Returns
        -------
        self
            The fitted model. If the fit fails, the model is left as it was.
        """
        return super().fit(X, y, sample_weight)._take_dtype_of(X)


def is_default(value: Any) -> bool:
    """Whether this is one of the words that stand for a default which scikit-learn is changing."""
    return isinstance(value, str) and value in ("warn", "deprecated")


def compressed(coef: Any) -> Any:
    """Return the coefficients as CSR, in the interface that scikit-learn is set to use."""
    as_array = get_config().get("sparse_interface") == "sparray"
    layout = sparse.csr_array if as_array else sparse.csr_matrix
    return layout(coef if sparse.issparse(coef) else np.atleast_2d(coef))


def share(value: Any, name: str) -> float:
    """Check a number between 0 and 1."""
    if number(value, name, zero=True) > 1:
        raise ValueError(f"{name} must be between 0 and 1; got {value!r}.")
    return float(value)
