"""Logistic regression by maximum a posteriori."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, Self

from numpy.typing import ArrayLike

from mapreg._estimators.outcomes import Outcome
from mapreg._estimators.prediction import Classifier
from mapreg._estimators.scaled import ScaledEstimator
from mapreg._inputs.parameters import store_parameters
from mapreg._solvers.driver import TOL
from mapreg._streams.stream import Stream


class MAPLogisticRegression(Classifier, ScaledEstimator):
    """Logistic regression with a prior on the coefficients; multinomial for several classes.

    Parameters
    ----------
    prior : str, prior, dict or Posterior, default="gaussian"
        As for `MAPLinearRegression`. It applies to each class's coefficients alike.
    prior_scale : float or "evidence", default=1.0
        The scale of each prior that has none of its own, in log-odds per unit of the column.
        scikit-learn's C is its square under a Gaussian prior, and itself under a Laplace one.
    class_weight : dict or "balanced", optional
        A factor on the weight of each class's rows. "balanced" makes the classes weigh the same.
    formula, categorical_features, handle_unknown, \
fit_intercept, positive, solver, learning_rate, batch_size, early_stopping, \
validation_fraction, max_iter, tol, warm_start, forgetting, store_posterior, random_state, verbose
        As for `MAPLinearRegression`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels.
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        The coefficients at the mode.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The intercepts at the mode; several sum to zero.
    n_iter_ : ndarray of shape (1,)
        The number of iterations.
    converged_, history_, log_likelihood_, log_posterior_, prior_, prior_scale_, posterior_, \
log_evidence_, random_covariance_, coef_names_, n_features_in_, feature_names_in_
        As for `MAPLinearRegression`.

    Examples
    --------
    >>> from mapreg import MAPLogisticRegression
    >>> MAPLogisticRegression().fit([[0], [1], [2], [3]], ["no", "no", "yes", "yes"]).predict([[4]])
    array(['yes'], dtype='<U3')
    """

    def __init__(
        self,
        prior: Any = "gaussian",
        *,
        prior_scale: float | Literal["evidence"] = 1.0,
        class_weight: dict[Any, float] | Literal["balanced"] | None = None,
        formula: str | None = None,
        categorical_features: Literal["auto"] | Sequence[str | int] = "auto",
        handle_unknown: Literal["auto", "ignore", "error"] = "auto",
        fit_intercept: bool = True,
        positive: bool = False,
        solver: str = "auto",
        learning_rate: float | None = None,
        batch_size: int | None = None,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        max_iter: int | None = None,
        tol: float = TOL,
        warm_start: bool = False,
        forgetting: float = 1.0,
        store_posterior: bool | Literal["auto", "diagonal"] = "auto",
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        store_parameters(self, locals())

    def partial_fit(  # type: ignore[override]
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Add rows to those seen so far. The result is near that of `fit` on them all.

        Earlier rows count through the gradient and curvature that their log-likelihood had at
        the time. It follows `fit` if that stored its posterior. Past 5,000 coefficients it keeps
        a diagonal posterior; see `store_posterior`.

        Parameters
        ----------
        X : array, data frame, sparse matrix or Dask collection of shape (n_samples, n_features)
            One row or more, with the columns seen so far.
        y : array of shape (n_samples,)
            The labels, which may all be the same.
        classes : array of shape (n_classes,), optional
            Every label that the stream will hold. The first call needs it.
        sample_weight : array of shape (n_samples,), optional
            A weight counts as that many copies of its row.

        Returns
        -------
        self
            The updated model. If the rows are refused or the update is interrupted, the model is
            left as it was.
        """
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            raise ValueError(
                "class_weight='balanced' needs the size of every class, which a stream does not "
                "know yet. Give a dict, for example from sklearn.utils.compute_class_weight."
            )
        return self._partial_fit(X, y, sample_weight, classes)

    def _declared(self, outcome: Outcome, stream: Stream | None, classes: Any) -> Outcome:
        return replace(outcome, classes=self._stream_classes(classes))
