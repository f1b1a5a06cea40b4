"""Logistic regression with L1 and L2 penalties."""

from typing import Any, ClassVar, Literal, Self

from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from mapreg._estimators.attributes import dense_coef
from mapreg._estimators.parameters import BOOLEAN
from mapreg._estimators.prediction import Classifier
from mapreg._inputs.alerts import warn
from mapreg._inputs.parameters import number, store_parameters
from mapreg._priors.families import GaussianLaplace
from mapreg._priors.strength import Strength
from mapreg.linear_model._base import DropIn, PlainDropIn, compressed, share


class Logistic(Classifier, DropIn):
    """What `LogisticRegression` shares with its cross-validated form."""

    _options: ClassVar = {
        "penalty": ("l1", "l2", "elasticnet", None, "deprecated"),
        "dual": (*BOOLEAN, "deprecated"),
        "solver": ("auto", "lbfgs", "liblinear", "newton-cg", "newton-cholesky", "sag", "saga"),
    }
    _default_max_iter = 100

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:  # type: ignore[override]
        """Compute the accuracy of the predictions, as `MAPLogisticRegression.score` does."""
        return super().score(X, y, sample_weight)

    def sparsify(self) -> Self:
        """Hold `coef_` as a sparse matrix, which is smaller when most of it is zero.

        Returns
        -------
        self
            The same model.
        """
        check_is_fitted(self, "coef_")
        self.coef_ = compressed(self.coef_)
        return self

    def densify(self) -> Self:
        """Hold `coef_` as an array again.

        Returns
        -------
        self
            The same model.
        """
        check_is_fitted(self, "coef_")
        self.coef_ = dense_coef(self)
        return self


class LogisticRegression(Logistic, PlainDropIn):
    """Penalised logistic regression, as scikit-learn's class of this name has it.

    It minimises ``C * log-loss + l1_ratio * ||w||_1 + (1 - l1_ratio) * ||w||^2 / 2``, with the
    multinomial loss for several classes.

    Parameters
    ----------
    penalty : {"l1", "l2", "elasticnet", None}, optional
        The older spelling, which scikit-learn has deprecated. "l1" and "l2" override
        `l1_ratio`, and None overrides `C`.
    alpha : float, default=1.0
        The penalty's strength, ``1 / C``, as scikit-learn has it from 1.10; 0 for none.
    C : float, default=1.0
        The inverse of the penalty's strength; ``np.inf`` for none. Change only one of the two.
    l1_ratio : float, default=0.0
        The L1 penalty's share, between 0 and 1.
    dual : bool, default=False
        No effect.
    tol : float, default=1e-4
        No effect, unless it is under mapreg's own 1e-10.
    fit_intercept : bool, default=True
        Whether to fit an intercept, which is never penalised.
    intercept_scaling : float, default=1
        No effect.
    class_weight : dict or "balanced", optional
        A factor on the weight of each class's rows.
    random_state : int, RandomState or None, default=None
        No effect.
    solver : str, default="lbfgs"
        Any of scikit-learn's names. No effect, and each goes with every penalty.
    max_iter : int, default=100
        Under 100, the most iterations. Otherwise at least 500 are allowed.
    verbose : int, default=0
        If positive, print the log-posterior at each iteration.
    warm_start : bool, default=False
        Whether to start from the last fit.
    n_jobs : int, optional
        No effect.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels.
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        The coefficients.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The intercepts; several sum to zero.
    n_iter_ : ndarray of shape (1,)
        The number of iterations.
    converged_ : bool
        Whether the fit reached the optimum. If not, `fit` also warns.
    n_features_in_, feature_names_in_
        The number of columns, and their names if X had any.
    """

    _cure_for_separation = "Give them a prior, with a penalty, a finite C and an alpha above 0."

    def __init__(
        self,
        penalty: str | None = "deprecated",
        *,
        alpha: float = 1.0,
        C: float = 1.0,
        l1_ratio: float | None = 0.0,
        dual: bool = False,
        tol: float = 1e-4,
        fit_intercept: bool = True,
        intercept_scaling: float = 1,
        class_weight: dict[Any, float] | Literal["balanced"] | None = None,
        random_state: Any = None,
        solver: str = "lbfgs",
        max_iter: int = 100,
        verbose: int = 0,
        warm_start: bool = False,
        n_jobs: int | None = None,
    ) -> None:
        store_parameters(self, locals())

    def _prior(self) -> Any:
        C = 1.0 if isinstance(self.C, str) and self.C == "deprecated" else self.C
        C = number(C, "C", infinite=True)
        alpha = number(self.alpha, "alpha", zero=True)
        if C != 1 != alpha:
            raise ValueError(f"alpha is 1 / C, so give only one; got alpha={alpha:g} and C={C:g}.")
        C = C / alpha if alpha else float("inf")
        if self.penalty == "elasticnet" and self.l1_ratio is None:
            raise ValueError("penalty='elasticnet' needs an l1_ratio between 0 and 1; got None.")
        given = 0.0 if self.l1_ratio is None else share(self.l1_ratio, "l1_ratio")
        l1_ratio = {"l1": 1.0, "l2": 0.0}.get(str(self.penalty), given)
        if self.penalty is None and C not in (1, float("inf")):
            warn(f"penalty=None overrides C={C:g}.")
        elif given not in (0, l1_ratio):
            warn(f"penalty={self.penalty!r} overrides l1_ratio={given:g}.")
        if self.penalty is None or float("inf") == C:
            return "flat"
        return GaussianLaplace(l1_ratio)._at_strength(1 / C)

    def _strengths(self, n_targets: int) -> list[Strength]:
        return [Strength(1.0)]  # unused, as the prior has a scale of its own
