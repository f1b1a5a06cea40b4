"""The estimator for scores from biased, unequally reliable graders."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from itertools import repeat
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from mapreg._inputs.frames import as_frame, column_at, is_frame, require_collected
from mapreg._inputs.parameters import store_parameters
from mapreg._peer_grading.model import Hyperparameters, fit_grades
from mapreg._saving.saved import Saved
from mapreg._typing import Array


class PeerGrading(Saved, RegressorMixin, BaseEstimator):
    """Grades from the scores of biased, unequally reliable graders.

    The model follows Piech and others (2013), "Tuned Models of Peer Assessment in MOOCs"::

        score    ~ Normal(grade of the item + bias of the grader, variance of the grader)
        grade    ~ Normal(grade_mean, grade_scale**2)
        bias     ~ Normal(0, bias_scale**2)
        variance ~ InverseGamma(noise_df / 2, noise_df * noise_scale**2 / 2)

    The fit is the MAP estimate of the biases and log variances, with the grades integrated out,
    and of the grades given those. A hyperparameter left as None is learned from the scores.

    Parameters
    ----------
    grade_mean : float, optional
        The mean of the true grades.
    grade_scale : float, optional
        Their standard deviation. A large one turns off shrinkage towards the mean.
    bias_scale : float, optional
        The standard deviation of the graders' biases.
    noise_scale : float, optional
        The standard deviation of a typical grader's noise.
    noise_df : float, optional
        How many scores the belief in `noise_scale` is worth to each grader. A large number makes
        the graders equally reliable. When learned, it is between 3 and 100.
    max_iter : int, default=1000
        The most rounds of ascent.
    tol : float, default=1e-11
        The ascent stops when a round raises the log-posterior by no more than this per score.

    Attributes
    ----------
    items_ : ndarray of shape (n_items,)
        The items' labels: sorted, or in order of appearance if they cannot be compared.
    grades_ : ndarray of shape (n_items,)
        The grade of each item.
    grade_std_ : ndarray of shape (n_items,)
        The approximate posterior standard deviation of each grade; 0 for a known one.
    graders_ : ndarray of shape (n_graders,)
        The graders' labels, ordered as `items_` is.
    biases_ : ndarray of shape (n_graders,)
        What each grader adds to a grade.
    noise_scales_ : ndarray of shape (n_graders,)
        The standard deviation of each grader's noise.
    grade_mean_, grade_scale_, bias_scale_, noise_scale_, noise_df_ : float
        The hyperparameters, as given or learned.
    bias_mean_ : float
        The leniency of the whole class: learned from known grades, and 0 without them.
    history_ : ndarray of shape (n_iter_,)
        The log-posterior after each round. It never falls.
    log_posterior_ : float
        Its last value.
    n_iter_ : int
        The number of rounds.
    converged_ : bool
        Whether the ascent met `tol`.
    n_features_in_ : int
        Always 2.
    feature_names_in_ : ndarray of shape (2,)
        The column names, if `X` had any.

    Examples
    --------
    >>> X = [("essay 1", "Ann"), ("essay 1", "Bo"), ("essay 2", "Ann"), ("essay 2", "Bo")]
    >>> model = PeerGrading().fit(X, [90, 80, 70, 62])
    >>> model.graders_[model.biases_.argmax()]
    'Ann'
    """

    def __init__(
        self,
        *,
        grade_mean: float | None = None,
        grade_scale: float | None = None,
        bias_scale: float | None = None,
        noise_scale: float | None = None,
        noise_df: float | None = None,
        max_iter: int = 1000,
        tol: float = 1e-11,
    ) -> None:
        store_parameters(self, locals())

    def fit(
        self, X: ArrayLike, y: ArrayLike, *, known_grades: Mapping[Any, float] | None = None
    ) -> Self:
        """Estimate the grades, and each grader's bias and noise.

        Parameters
        ----------
        X : array-like or data frame of shape (n_scores, 2)
            The item, then the grader, of each score. Labels are of any hashable type.
        y : array-like of shape (n_scores,)
            The scores. Those of a repeated pair count as independent.
        known_grades : dict or pandas Series, optional
            True grades by item, such as the staff's. They are kept exactly, and the gap between
            them and their scores sets `bias_mean_`, which moves every other grade.

        Returns
        -------
        PeerGrading
            This estimator, fitted.
        """
        given = self._hyperparameters()
        (items, item), (graders, grader) = self._read(X, reset=True)
        scores = _scores(y, len(item))
        known = _known_by_item(known_grades, items)
        fit = fit_grades(item, grader, scores, known, given, max_iter=self.max_iter, tol=self.tol)

        self.items_ = items
        self.grades_ = fit.grades
        self.grade_std_ = fit.grade_std
        self.graders_ = graders
        self.biases_ = fit.biases
        self.noise_scales_ = fit.noise_scales
        self.grade_mean_ = fit.hyperparameters.grade_mean
        self.grade_scale_ = fit.hyperparameters.grade_scale
        self.bias_mean_ = fit.bias_mean
        self.bias_scale_ = fit.hyperparameters.bias_scale
        self.noise_scale_ = fit.hyperparameters.noise_scale
        self.noise_df_ = fit.hyperparameters.noise_df
        self.history_ = fit.history
        self.log_posterior_ = float(fit.history[-1])
        self.n_iter_ = len(fit.history)
        self.converged_ = fit.converged
        if not fit.converged:
            warnings.warn(
                f"The log-posterior was still rising after max_iter={self.max_iter} rounds. "
                "Raise max_iter.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def predict(self, X: ArrayLike) -> Array:
        """Predict the score that each grader would give each item.

        Parameters
        ----------
        X : array-like or data frame of shape (n_scores, 2)
            Items and graders. An unseen item has the grade `grade_mean_`, and an unseen grader
            the bias `bias_mean_`.

        Returns
        -------
        ndarray of shape (n_scores,)
            The grade plus the bias. For the grades alone, read `grades_`.
        """
        check_is_fitted(self, "grades_")
        (items, item), (graders, grader) = self._read(X, reset=False)
        # An unseen label has position -1, which picks the appended prior mean.
        grades = np.append(self.grades_, np.array(self.grade_mean_))[_find(items, self.items_)]
        biases = np.append(self.biases_, self.bias_mean_)[_find(graders, self.graders_)]
        return np.asarray(grades[item] + biases[grader])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = tags.input_tags.string = True
        return tags

    def _hyperparameters(self) -> Hyperparameters:
        if not (isinstance(self.max_iter, Integral) and int(self.max_iter) >= 1):
            raise ValueError(f"max_iter must be a positive integer; got {self.max_iter!r}.")
        if not (_is_number(self.tol) and self.tol >= 0):
            raise ValueError(f"tol must be zero or more; got {self.tol!r}.")
        if not (self.grade_mean is None or _is_number(self.grade_mean)):
            raise ValueError(f"grade_mean must be None or finite; got {self.grade_mean!r}.")
        for name in ("grade_scale", "bias_scale", "noise_scale", "noise_df"):
            value = getattr(self, name)
            if not (value is None or (_is_number(value) and value > 0)):
                raise ValueError(f"{name} must be None or positive and finite; got {value!r}.")
        values = self.grade_mean, self.grade_scale, self.bias_scale, self.noise_scale, self.noise_df
        return Hyperparameters(*(None if value is None else float(value) for value in values))

    def _read(self, X: Any, *, reset: bool) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        """Return the labels and the codes of the items, then of the graders."""
        # A frame is read by column, and a list as objects: one dtype would turn 1 into "1" or 1.0.
        require_collected(X)
        if is_frame(X):
            X = as_frame(X).to_native()
        else:
            X = np.asarray(X, dtype=None if isinstance(X, np.ndarray) else object)
        if len(X.shape) != 2 or X.shape[1] != 2 or X.shape[0] == 0:
            raise ValueError(
                "X must have two columns, item then grader, and at least one row; "
                f"got shape {X.shape}."
            )
        validate_data(self, X, reset=reset, skip_check_array=True)
        if list(getattr(self, "feature_names_in_", [])) == ["grader", "item"]:
            raise ValueError("X has the grader before the item. Pass X[['item', 'grader']].")
        return _encode(_column(X, 0), "item"), _encode(_column(X, 1), "grader")


def _column(X: Any, position: int) -> Array:
    return np.asarray(
        column_at(as_frame(X), position).to_native() if is_frame(X) else X[:, position]
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and bool(np.isfinite(float(value)))


def _is_missing(label: Any) -> bool:
    try:
        return label is None or bool(label != label)
    except TypeError:  # pandas.NA is neither true nor false
        return True


def _encode(column: Array, role: str) -> tuple[Array, Array]:
    """Return the distinct labels, and each row's position among them."""
    if column.dtype.kind in "OT":
        column = column.astype(object, copy=False)
        try:
            distinct = list(dict.fromkeys(column))
        except TypeError as error:
            raise ValueError(f"Each {role} label must be hashable: {error}.") from error
        with suppress(TypeError):  # mixed types have no order
            distinct = sorted(distinct)
        labels = np.fromiter(distinct, dtype=object)
        codes = _find(column, labels)
        missing = np.fromiter(map(_is_missing, distinct), dtype=bool)
    else:
        labels, codes = np.unique(column, return_inverse=True)
        missing = labels != labels
    _refuse_rows(missing[codes], f"The {role} is missing")
    return labels, codes


def _find(wanted: Array, labels: Array) -> Array:
    """Return the position of each wanted label, or -1."""
    positions = dict(zip(_keys(labels), range(len(labels)), strict=True))
    return np.fromiter(map(positions.get, _keys(wanted), repeat(-1)), dtype=np.intp)


def _keys(labels: Array) -> Any:
    # In nanoseconds, dates would come out as integers and match no other spelling of them.
    return (labels.astype("datetime64[us]") if labels.dtype.kind == "M" else labels).tolist()


def _refuse_rows(bad: Array, problem: str) -> None:
    rows = np.flatnonzero(bad)
    if len(rows):
        others = f" and in {len(rows) - 1} more" if len(rows) > 1 else ""
        raise ValueError(f"{problem} in row {rows[0]} (counting from 0){others}.")


def _float_or_nan(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return np.nan


def _scores(y: Any, n_rows: int) -> Array:
    if y is None:
        raise ValueError("PeerGrading requires y to be passed, but the target y is None.")
    scores = np.asarray(y)
    if scores.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(f"y must have one score for each of {n_rows} rows; got {scores.shape}.")
    if scores.dtype.kind in "cmM":
        raise ValueError(f"Scores must be real numbers; got dtype {scores.dtype}.")
    try:
        scores = scores.ravel().astype(np.float64)
    except (TypeError, ValueError):
        scores = np.fromiter(map(_float_or_nan, scores.ravel()), dtype=np.float64)
    _refuse_rows(
        ~np.isfinite(scores) | np.ravel(np.ma.getmask(y)),
        "The score is missing or not a finite number",
    )
    return scores


def _known_by_item(known_grades: Any, items: Array) -> Array:
    """Return each item's known grade, or NaN."""
    known = np.full(len(items), np.nan)
    if known_grades is None:
        return known
    if not hasattr(known_grades, "items"):
        raise ValueError("known_grades must be a dict or a pandas Series from item to grade.")
    by_label = dict(known_grades.items())
    if len(by_label) < len(known_grades):
        raise ValueError("known_grades lists an item twice. Give one grade for each item.")
    labels = np.fromiter(by_label, dtype=object)
    grades = np.fromiter(map(_float_or_nan, by_label.values()), dtype=np.float64)
    if len(bad := labels[~np.isfinite(grades)]):
        raise ValueError(f"The known grade of {bad[0]!r} is missing or not a finite number.")
    positions = _find(labels, items)
    scored = positions >= 0
    if not scored.all():
        first = labels[~scored][0]
        if not scored.any():
            raise ValueError(
                f"No item in known_grades has a score: it has labels such as {first!r}, "
                f"and X such as {_keys(items)[0]!r}."
            )
        # Not an error, since a cross-validation fold can lack an item.
        warnings.warn(
            f"Ignoring {np.sum(~scored)} of known_grades with no score, such as {first!r}.",
            stacklevel=3,
        )
    known[positions[scored]] = grades[scored]
    return known
