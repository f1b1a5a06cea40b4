"""The posterior and its intervals, as the estimators offer them."""


class LinearUncertainty:
    """Mixed into a `Regressor`."""


class LogisticUncertainty:
    """Mixed into a `Classifier`."""
