"""What the methods that predict share."""

from collections.abc import Callable
from copy import copy
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
from sklearn.utils.validation import check_is_fitted

from mapreg._estimators.attributes import columns_of
from mapreg._inputs import dask_blocks
from mapreg._inputs.encoding import one_row
from mapreg._inputs.frames import is_dask
from mapreg._matrix import scores
from mapreg._snapshot import on_snapshot
from mapreg._typing import Array

Method = TypeVar("Method", bound=Callable[..., Any])


def linear_scores(X: Any, coef: Array, intercept: Any) -> Array:
    """`X @ coef.T + intercept`, with a column for each row of a two-dimensional `coef`."""
    score = scores(X, np.atleast_2d(coef)).T + intercept
    return np.asarray(score if coef.ndim == 2 else score[:, 0])


def lazy_on_dask(method: Method) -> Method:
    """Make a method that predicts see one fit, and give a lazy array for a Dask collection."""

    @on_snapshot
    @wraps(method)
    def predict(self: Any, X: Any, *options: Any, **named: Any) -> Any:
        if not is_dask(X):
            return method(self, X, *options, **named)
        check_is_fitted(self, "intercept_")
        model = copy(self)  # so that a later fit does not change the lazy result
        vars(model).pop("_stream_", None)
        return dask_blocks.mapped(
            lambda rows: method(model, rows, *options, **named),
            X,
            one_row(X, columns_of(model).levels),
        )

    return cast(Method, predict)
