"""Logistic regression by maximum a posteriori."""

from typing import Any, Literal

from mapreg._estimators.base import PriorArgument
from mapreg._estimators.streaming import LogisticStream
from mapreg._estimators.uncertainty import LogisticUncertainty
from mapreg._inputs.parameters import scale_or_evidence
from mapreg._solvers.driver import TOL


class MAPLogisticRegression(PriorArgument, LogisticUncertainty, LogisticStream):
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
log_evidence_, n_features_in_, feature_names_in_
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
        store_posterior: bool | Literal["auto"] = "auto",
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.prior = prior
        self.prior_scale = prior_scale
        self.class_weight = class_weight
        self.fit_intercept = fit_intercept
        self.positive = positive
        self.solver = solver
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.max_iter = max_iter
        self.tol = tol
        self.warm_start = warm_start
        self.forgetting = forgetting
        self.store_posterior = store_posterior
        self.random_state = random_state
        self.verbose = verbose

    def _prior_scale(self) -> float | str:
        return scale_or_evidence(self.prior_scale)
