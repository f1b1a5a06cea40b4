"""The posterior and its intervals, as the estimators offer them."""

from functools import cached_property
from typing import Any

from sklearn.utils.validation import check_is_fitted

from mapreg._estimators.base import LinearModel
from mapreg._estimators.classifier import Classifier
from mapreg._estimators.regressor import Regressor
from mapreg._inference.linear import LinearMode
from mapreg._inference.linear_data import LinearData
from mapreg._inference.marginals import record_of
from mapreg._inference.mode import Mode
from mapreg._inference.posterior import Posterior
from mapreg._linalg import cost

AUTO_LIMIT = 1000  # coefficients; their curvature takes 8 MB


class Uncertainty(LinearModel):
    """What regressions and classifiers share."""

    store_posterior: Any

    @cached_property
    def posterior_(self) -> Posterior:
        """The distribution of the coefficients."""
        # A stored posterior hides this method, which is left to say why there is none.
        check_is_fitted(self, "coef_")
        raise AttributeError(
            "This model has no posterior_, and so no intervals: store_posterior='auto' keeps it "
            f"for up to {AUTO_LIMIT:,} coefficients, and False never does. Fit again with "
            "store_posterior=True."
        )

    def _keeps_posterior(self, n_coefficients: int) -> bool:
        """Whether a fit of this size stores its posterior. It refuses one that cannot."""
        if isinstance(self.store_posterior, str):
            return n_coefficients <= AUTO_LIMIT
        if self.store_posterior and n_coefficients > cost.MAX_MATRIX_SIDE:
            raise ValueError(
                f"store_posterior=True is limited to {cost.MAX_MATRIX_SIDE:,} coefficients, and "
                f"this model has {n_coefficients:,}: their covariance would take "
                f"{8e-9 * n_coefficients**2:,.1f} GB. Use store_posterior='auto', or fewer columns."
            )
        return bool(self.store_posterior)

    def _store(self, modes: list[Any], groups: list[Any], weight: float = float("inf")) -> None:
        vars(self).pop("posterior_", None)
        if self._keeps_posterior(len(modes) * len(modes[0].raw) * self.n_features_in_):
            records = [record_of(mode, weight) for mode in modes]
            columns = getattr(self, "feature_names_in_", None)
            self.posterior_ = Posterior(records, columns, groups if len(groups) > 1 else [])


class LinearUncertainty(Uncertainty, Regressor):
    """A regression with a posterior."""

    def _publish(self, data: LinearData, modes: list[LinearMode], *rest: Any, **named: Any) -> None:
        super()._publish(data, modes, *rest, **named)
        self._store(modes, [f"y{k}" for k in range(len(modes))], data.weight)


class LogisticUncertainty(Uncertainty, Classifier):
    """A classifier with a posterior."""

    def _publish(self, mode: Mode, *rest: Any, **named: Any) -> None:
        super()._publish(mode, *rest, **named)
        self._store([mode], [str(label) for label in self.classes_] if len(mode.raw) > 1 else [])
